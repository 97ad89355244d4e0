"""An engine's models on a device. They load, step and unload on its thread, as some back ends require."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from time import perf_counter

import anyio
from structlog.contextvars import get_contextvars

from shohin import host
from shohin.actors.crew import Crew
from shohin.actors.device import Device
from shohin.actors.looker import Looker
from shohin.actors.post import Post
from shohin.actors.watchdog import Watchdog
from shohin.actors.worker import until_done
from shohin.errors import EngineError
from shohin.kernels.backend import Progress
from shohin.models import load_model
from shohin.runtime.disk.opening import Opening
from shohin.runtime.disk.store import Store
from shohin.runtime.language import Language
from shohin.runtime.logs import get_log, log_notice
from shohin.runtime.settings import EngineSettings
from shohin.runtime.sizing import Capacity, choose_backend, choose_capacity
from shohin.runtime.speculation.vocabulary import check_vocabulary

Notify = Callable[[str], None]

_log = get_log("shohin.engine")


class Tenant:
    def __init__(self, device: Device, post: Post) -> None:
        self._device, self._lease = device, device.lease()
        self.watchdog = Watchdog()  # the scheduler's, once there is one
        self.store: Store | None = None  # once it has loaded, if its pages are kept on disk
        self.looker: Looker | None = None  # once it has loaded, if it has vision
        self._post, self._worker = post, self._lease.worker
        self._loading: Future[tuple[Language, Capacity]] | None = None
        self._crew: Crew | None = None
        self._closing = False

    async def load(
        self, settings: EngineSettings, progress: Progress, notify: Notify | None
    ) -> tuple[Language, Capacity]:
        def report(task: str, done: int, total: int) -> None:
            if self._closing:  # so that cancelling does not wait for a whole download
                raise EngineError("the engine was closed while it was loading")
            progress(task, done, total)
            self._device.give_way()

        self._loading = self._lease.start(partial(self._load, settings, report, notify or log_notice))
        await until_done(self._loading)
        return self._loading.result()

    async def close(self) -> None:
        """Unloading goes in among the steps, so it does not wait for another model's render."""
        self._closing, loading, self._loading = True, self._loading, None
        if self.watchdog.has_fired:  # its thread may never come back, so nothing waits for it
            self._worker.submit(self._unload)
            self._lease.end()
            return
        try:
            with anyio.CancelScope(shield=True):
                if loading and not loading.cancel():
                    await until_done(loading)
                if self.looker:
                    await self.looker.stop()
                await self._worker.run(self._unload)
        finally:
            self._lease.end()
        self._lease.close()

    def _load(
        self, settings: EngineSettings, progress: Progress, notify: Notify
    ) -> tuple[Language, Capacity]:
        started, device = perf_counter(), self._device
        device.backend(settings.backend, notify)  # one that is missing is refused before any download
        read = partial(load_model, quantize=settings.quantize, progress=progress, notify=notify)
        model = device.aside(partial(read, settings.model, **settings.model_parts))
        draft = None
        if settings.draft is not None and settings.speculation != "off":
            draft = device.aside(partial(read, settings.draft, picture_tokens=0))
            check_vocabulary(draft, model)
        backend = choose_backend(device, settings, notify, model, draft)
        capacity = choose_capacity(settings, model, backend, draft, device.promised(backend))
        pools = [capacity, capacity.for_draft(draft)] if draft else [capacity]
        if capacity.head:
            pools.append(capacity.for_head())
        elif model.draft_head and capacity.drafted:
            reason = "there is a draft model" if draft else "memory is short; a shorter context may make room"
            notify(f"Not using the draft head, because {reason}.")
        kv_bytes = sum(each.limits.kv_bytes for each in pools)
        device.claim(self, backend, sum(capacity.footprint) + capacity.vision_bytes + kv_bytes)
        seeing = backend
        if model.vision:
            if not (capacity.vision_bytes or backend.in_main_memory):
                notify("Pictures are encoded on the CPU, because the GPU has no room for the vision tower.")
                seeing = device.backend("cpu", notify)
            self.looker = Looker(device, seeing, model.vision.tower)
        if capacity.context < (settings.context_length or model.context_length):
            notify(f"The KV cache limits the context to {capacity.context} of {model.context_length} tokens.")
        opening = (
            device.aside(partial(Opening, settings, model, progress, notify)) if settings.kv_disk else None
        )
        self._crew = Crew(self._post, model, draft, backend, capacity, settings, progress, perf_counter)
        if opening:
            self.store = device.aside(partial(opening.finish, self._crew.executor.arithmetic, seeing.name))
        self._crew.seat(self._worker)
        _log.info(
            "engine ready",
            model=get_contextvars().get("model", model.name),
            draft="mtp" if capacity.head else draft and draft.name,
            backend=backend.name,
            device=backend.description,
            threads=device.threads or host.usable_cores(),
            kv_bytes=capacity.kv_bytes,
            context_length=capacity.context,
            load_seconds=round(perf_counter() - started, 3),
        )
        return Language.of(model), capacity

    def _unload(self) -> None:
        crew, looker, self._crew, self.looker = self._crew, self.looker, None, None
        self._device.release(self)
        if looker:
            looker.close()
        if crew:
            crew.close()
