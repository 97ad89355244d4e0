"""An image model that is loaded once and renders many times, for synchronous and asynchronous callers."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

import anyio

from shohin.errors import EngineError, RequestError, SettingsError
from shohin.image.outcome import RenderOutcome, StageTimings
from shohin.image.settings import ImageSettings, RenderOptions
from shohin.kernels.backend import Progress, no_progress
from shohin.runtime.fields import parse_fields

if TYPE_CHECKING:
    from shohin.image.pipeline import Pipeline

__all__ = ["ImageSession", "RenderOutcome", "StageTimings"]

Value = TypeVar("Value")
Job = Callable[[Progress], Value]

_SIGNAL_SECONDS = 0.2  # on Windows, Ctrl-C cannot interrupt a wait


class ImageSession:
    """`with ImageSession(model, **settings)`, or `async with`, loads the model, and leaving releases it.

    Outside such a block, the first render loads the model, and `close` releases it. `settings` are the fields
    of `ImageSettings`. The work is done on the session's own thread, one render at a time in the order asked,
    so any thread or task may ask. That thread calls `progress(task, done, total)` and `notify(warning)`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        progress: Progress = no_progress,
        notify: Callable[[str], None] = warnings.warn,
        **settings: Any,
    ) -> None:
        values = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in {"model": model, **settings}.items()
        }
        self.settings = parse_fields(ImageSettings, values, lambda message, _: SettingsError(message))
        self._progress = progress
        self._notify = notify
        self._pipeline: Pipeline | None = None
        self._thread = ThreadPoolExecutor(1, "shohin-image")
        self._working: threading.Thread | None = None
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
        if not self._is_in_callback():
            closing.result()
            self._thread.shutdown()

    async def aclose(self) -> None:
        """As `close`, even if the caller is cancelled."""
        self._begin_closing()
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self.close)

    def _is_in_callback(self) -> bool:
        """There, to wait for the session's thread would be to wait for ever."""
        return threading.current_thread() is self._working

    def _rendering(self, prompt: str, values: Mapping[str, object]) -> Job[RenderOutcome]:
        if self._is_in_callback():
            raise EngineError("a render cannot be asked for from the session's own progress or notify")
        check_prompt(prompt)
        options = parse_render_options(values)
        return lambda progress: self._load(progress).render(prompt, options, progress)

    def _load(self, progress: Progress) -> "Pipeline":
        if self._pipeline is None:
            from shohin.image.pipeline import Pipeline  # slow, and bad input should not wait for it

            self._pipeline = Pipeline(self.settings, progress=progress, notify=self._notify)
        return self._pipeline

    def _unload(self) -> None:
        pipeline, self._pipeline = self._pipeline, None
        if pipeline is not None:
            pipeline.close()

    def _run(self, job: Job[Value], progress: Progress) -> Value:
        with self._submitted(job, progress) as future:
            while not wait([future], _SIGNAL_SECONDS).done:
                pass
            return future.result()

    async def _run_async(self, job: Job[Value], progress: Progress) -> Value:
        with self._submitted(job, progress) as future:
            # A limiter of its own, so that waiting renders cannot use up the host's worker threads.
            limiter = anyio.CapacityLimiter(1)
            await anyio.to_thread.run_sync(partial(wait, [future]), abandon_on_cancel=True, limiter=limiter)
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

        def start() -> Value:
            self._working = threading.current_thread()
            check()
            return job(report)

        try:
            with self._submitting:
                check()
                future = self._thread.submit(copy_context().run, start)  # log lines keep the caller's ids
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
                self._closing = self._thread.submit(self._unload)
                self._thread.shutdown(wait=False)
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
