"""The server's image model: its bounded queue and its metrics."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import anyio
import msgspec
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from shohin.api.images import ImageSession, RenderOutcome
from shohin.errors import BackendError, EngineError, ModelError, OverloadedError
from shohin.image.settings import RenderOptions
from shohin.kernels.backend import no_progress
from shohin.runtime.logs import get_log

log = get_log(__name__)

_STAGE_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Renderer:
    """Pictures take turns, one at a time. On the device's thread, they give way to engines' steps."""

    def __init__(self, metrics_prefix: str, most_waiting: int) -> None:
        self.metrics_registry = CollectorRegistry()
        self._most_waiting = most_waiting
        self._admitted = 0
        self._turn = anyio.Lock()
        where: dict[str, Any] = {"namespace": metrics_prefix, "registry": self.metrics_registry}
        ended = Counter("image_requests", "Image requests that have ended, by outcome.", ["outcome"], **where)
        self._ended = {name: ended.labels(name) for name in ("completed", "cancelled", "failed", "rejected")}
        Gauge("open_image_requests", "Image requests that wait or render.", **where).set_function(
            lambda: self._admitted
        )
        self._stages = Histogram(
            "image_stage_seconds",
            "Time in each stage of a picture.",
            ["stage"],
            buckets=_STAGE_BUCKETS,
            **where,
        )

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Hold a place in the queue for the length of the block."""
        if self._admitted > self._most_waiting:
            self._ended["rejected"].inc()
            raise OverloadedError(f"the queue of image requests is full, with {self._most_waiting} waiting")
        self._admitted += 1
        outcome = "cancelled"
        try:
            yield
            outcome = "completed"
        except Exception:
            outcome = "failed"
            raise
        finally:
            self._admitted -= 1
            self._ended[outcome].inc()

    async def render(self, session: ImageSession, prompt: str, options: RenderOptions) -> RenderOutcome:
        async with self._turn:
            try:
                values = msgspec.structs.asdict(options)
                outcome = await session.render_async(prompt, progress=no_progress, **values)
            except (BackendError, ModelError) as error:  # which the client would be told nothing of
                raise EngineError(str(error)) from error
        stages = msgspec.structs.asdict(outcome.timings)
        for stage, seconds in stages.items():
            self._stages.labels(stage).observe(seconds)
        seconds_in = {f"{stage}_seconds": round(seconds, 3) for stage, seconds in stages.items()}
        log.info("image rendered", **msgspec.structs.asdict(outcome.options), **seconds_in)
        return outcome
