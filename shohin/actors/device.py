"""The device thread. Loading, every step and unloading all happen on it, as some back ends require."""

from collections.abc import Callable
from functools import partial
from time import perf_counter

from shohin import host
from shohin.actors.messages import Stage, Step
from shohin.actors.stages import DeviceStages
from shohin.actors.worker import Worker
from shohin.errors import EngineError
from shohin.kernels.backend import Progress
from shohin.kernels.registry import open_backend
from shohin.models import load_model
from shohin.runtime.language import Language
from shohin.runtime.logs import get_log, log_notice
from shohin.runtime.settings import EngineSettings
from shohin.runtime.sizing import Capacity, choose_capacity
from shohin.runtime.speculation.vocabulary import check_vocabulary

Notify = Callable[[str], None]

_log = get_log("shohin.engine")


class Device:
    def __init__(self) -> None:
        self.worker = Worker("shohin-device")
        self._stages: DeviceStages | None = None
        self._closing = False

    async def load(
        self, settings: EngineSettings, progress: Progress, notify: Notify | None
    ) -> tuple[Language, Capacity]:
        def report(task: str, done: int, total: int) -> None:
            if self._closing:  # so that cancelling does not wait for a whole download
                raise EngineError("the engine was closed while it was loading")
            progress(task, done, total)

        return await self.worker.run(self._load, settings, report, notify or log_notice)

    def stage(self, next_stage: Stage) -> Stage:
        """The device's part of the ring. Its actors call one another, and return to the loop only once."""
        back_on_loop = partial(self.worker.call_on_loop, next_stage)

        def compute(step: Step) -> None:
            assert self._stages is not None
            self._stages.compute(step, back_on_loop)

        return partial(self.worker.submit, compute)

    async def close(self) -> None:
        self._closing = True
        await self.worker.close(self._unload)

    def _load(
        self, settings: EngineSettings, progress: Progress, notify: Notify
    ) -> tuple[Language, Capacity]:
        started = perf_counter()
        backend = open_backend(settings.backend, settings.threads, notify)
        model = load_model(
            settings.model,
            tokenizer=settings.tokenizer,
            quantize=settings.quantize,
            progress=progress,
            notify=notify,
        )
        draft = None
        if settings.draft is not None and settings.speculation != "off":
            draft = load_model(settings.draft, quantize=settings.quantize, progress=progress, notify=notify)
            check_vocabulary(draft, model)
        capacity = choose_capacity(settings, model, backend, draft)
        if capacity.context < (settings.context_length or model.context_length):
            notify(f"The KV cache limits the context to {capacity.context} of {model.context_length} tokens.")
        self._stages = DeviceStages(model, draft, backend, capacity, settings, progress, perf_counter)
        _log.info(
            "engine ready",
            model=model.name,
            draft=draft and draft.name,
            backend=backend.name,
            device=backend.description,
            threads=settings.threads or host.usable_cores(),
            kv_bytes=capacity.kv_bytes,
            context_length=capacity.context,
            load_seconds=round(perf_counter() - started, 3),
        )
        return Language.of(model), capacity

    def _unload(self) -> None:
        stages, self._stages = self._stages, None
        if stages:
            stages.close()
