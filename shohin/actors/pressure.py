"""The actor that owns the KV policy. It advises the scheduler, and never touches a page."""

from collections.abc import Callable

import anyio

from shohin.actors.mailbox import Mailbox
from shohin.runtime.kv_policy import KvCacheLevel, KvCachePolicy

_SAMPLE_SECONDS = 0.05
_SETTLED = 0.001


class Pressure:
    """Samples by the clock, which costs a step nothing. It sleeps once an idle engine's average decays."""

    def __init__(self, policy: KvCachePolicy, sample: Callable[[], float]) -> None:
        self._policy = policy
        self._sample = sample
        self._arrivals: Mailbox[None] = Mailbox(0)

    def wake(self) -> None:
        """A request has arrived."""
        self._arrivals.wake()

    async def run(self, advise: Callable[[KvCacheLevel], None]) -> None:
        policy = self._policy
        while True:
            await self._arrivals.wait()
            while (pressure := self._sample()) or policy.pressure_ewma > _SETTLED:
                before = policy.level
                if policy.observe(pressure) is not before:
                    advise(policy.level)
                await anyio.sleep(_SAMPLE_SECONDS)
