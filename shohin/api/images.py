"""An image model that is loaded once and renders many times, for synchronous and asynchronous callers."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar

import anyio

from shohin.actors.device import Device, Lease
from shohin.actors.worker import until_done
from shohin.api.portal import result_of
from shohin.errors import EngineError, RequestError
from shohin.image.outcome import RenderOutcome, StageTimings
from shohin.image.settings import ImageSettings, RenderOptions
from shohin.kernels.backend import Progress, no_progress
from shohin.runtime.fields import bad_setting, parse_fields

if TYPE_CHECKING:
    from shohin.image.pipeline import Pipeline

__all__ = ["ImageSession", "RenderOutcome", "StageTimings"]

Value = TypeVar("Value")
Job = Callable[[Progress], Value]


class ImageSession:
    """`with ImageSession(model, **settings)`, or `async with`, loads the model, and leaving releases it.

    Outside such a block, the first render loads the model, and `close` releases it. `settings` are the fields
    of `ImageSettings`. The work is done on the thread of its `device`, one render at a time in the order
    asked, so any thread or task may ask. `progress(task, done, total)` and `notify(warning)` come from there.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        device: Device | None = None,
        progress: Progress = no_progress,
        notify: Callable[[str], None] = warnings.warn,
        **settings: Any,
    ) -> None:
        values = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in {"model": model, **settings}.items()
        }
        self.settings = parse_fields(ImageSettings, values, bad_setting)
        self._progress = progress
        self._notify = notify
        self._pipeline: Pipeline | None = None
        self._device = Device.for_model(device, self.settings.threads)
        self._lease: Lease | None = None
        self._submitting = threading.Lock()
        self._closing: Future[None] | None = None

    def __enter__(self) -> Self:
        with self._closed_on_failure():
            self._run(self._load, self._progress)
        return self

    async def __aenter__(self) -> Self:
        with self._closed_on_failure():
            await self._run_async(self._load, self._progress)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    @property
    def model_name(self) -> str:
        if (pipeline := self._pipeline) is None:
            raise EngineError("the image model is not loaded")
        return pipeline.name

    def render(self, prompt: str, *, progress: Progress | None = None, **options: Any) -> RenderOutcome:
        """`options` are `seed`, `steps`, `width` and `height`; `progress` stands in for the session's.

        Raises RequestError for a bad prompt or option, and EngineError if the session is closed.
        KeyboardInterrupt cancels the render, and the session stays usable.
        """
        return self._run(self._rendering(prompt, options), progress or self._progress)

    async def render_async(
        self, prompt: str, *, progress: Progress | None = None, **options: Any
    ) -> RenderOutcome:
        """As `render`, on asyncio or trio. Cancelling is immediate; the work ends with its block."""
        return await self._run_async(self._rendering(prompt, options), progress or self._progress)

    def close(self) -> None:
        """End any render at its next block, and release the model."""
        closing = self._begin_closing()
        if not self._device.is_calling:
            closing.result()
            self._leased().close()

    async def aclose(self) -> None:
        """As `close`, even if the caller is cancelled."""
        self._begin_closing()
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self.close)

    def _leased(self) -> Lease:
        if self._lease is None:
            self._lease = self._device.lease()
            weakref.finalize(self, self._lease.close)  # for one that is never closed, or not waited for
        return self._lease

    def _rendering(self, prompt: str, values: Mapping[str, object]) -> Job[RenderOutcome]:
        if self._device.is_calling:
            raise EngineError("a render cannot be asked for from the session's own progress or notify")
        check_prompt(prompt)
        options = parse_render_options(values)
        return lambda progress: self._load(progress).render(prompt, options, progress)

    def _load(self, progress: Progress) -> "Pipeline":
        if self._pipeline is None:
            from shohin.image.pipeline import Pipeline  # slow, and bad input should not wait for it

            self._pipeline = Pipeline(self.settings, self._device, progress=progress, notify=self._notify)
        return self._pipeline

    def _unload(self) -> None:
        pipeline, self._pipeline = self._pipeline, None
        if pipeline is not None:
            pipeline.close()

    def _run(self, job: Job[Value], progress: Progress) -> Value:
        with self._submitted(job, progress) as future:
            return result_of(future)

    async def _run_async(self, job: Job[Value], progress: Progress) -> Value:
        with self._submitted(job, progress) as future:
            await until_done(future)
            return future.result()

    @contextmanager
    def _submitted(self, job: Job[Value], progress: Progress) -> Iterator[Future[Value]]:
        """Once the block is left or the session closed, the job ends at its next report of progress."""
        wanted = True

        def check() -> None:
            if self._closing or not wanted:
                raise EngineError(
                    "the image session is closed" if self._closing else "the render was cancelled"
                )

        def report(task: str, done: int, total: int) -> None:
            check()
            progress(task, done, total)
            self._device.give_way()

        def start() -> Value:
            check()
            return job(report)

        try:
            with self._submitting:
                check()
                future = self._leased().start(start)
            yield future
        finally:
            wanted = False

    @contextmanager
    def _closed_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._begin_closing()  # without waiting, since a compiler or a download may take long to stop
            raise

    def _begin_closing(self) -> Future[None]:
        with self._submitting:
            if self._closing is None:
                self._closing = self._leased().start(self._unload)
                self._leased().end()
            return self._closing


def check_prompt(prompt: object) -> None:
    if not isinstance(prompt, str) or not prompt.strip():
        raise RequestError("prompt: describe the picture in some words", param="prompt")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise RequestError("prompt: it is not valid Unicode", param="prompt") from None


def parse_render_options(values: Mapping[str, object]) -> RenderOptions:
    """None means the default."""

    def refusal(message: str, name: str | None) -> RequestError:
        return RequestError(message, param=name or message.partition(" ")[0])  # as in "width 500 is not ..."

    return parse_fields(RenderOptions, values, refusal)
