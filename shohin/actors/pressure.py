"""The actor that owns the KV policy. It advises the scheduler, and never touches a page."""

import anyio

from shohin.actors.mailbox import Mailbox
from shohin.actors.messages import Advice, Report, Send
from shohin.runtime.kv_policy import KvCachePolicy

_SAMPLE_SECONDS = 0.05
_SETTLED = 0.001


class Pressure:
    """Samples by the clock, which costs a step nothing. It sleeps once an idle engine's average decays."""

    def __init__(self, send: Send, policy: KvCachePolicy) -> None:
        self._send, self._policy = send, policy
        self._mailbox: Mailbox[Report] = Mailbox(1)

    def __len__(self) -> int:
        return len(self._mailbox)

    def put(self, report: Report) -> None:
        """Only the latest matters."""
        self._mailbox.take_all()
        self._mailbox.put(report)

    def advise(self) -> None:
        policy = self._policy
        self._send(
            Advice(policy.level, policy.pressure_ewma, policy.samples, policy.upgrades, policy.downgrades)
        )

    async def run(self) -> None:
        pressure = 0.0
        while True:
            if not pressure and self._policy.pressure_ewma <= _SETTLED:
                await self._mailbox.wait()
            for report in self._mailbox.take_all():
                pressure = report.load.pressure
            if pressure or self._policy.pressure_ewma > _SETTLED:
                self._policy.observe(pressure)
                self.advise()
                await anyio.sleep(_SAMPLE_SECONDS)
