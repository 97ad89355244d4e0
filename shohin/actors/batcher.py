"""An encoder on a device. It loads, computes its batches and unloads on the device's thread."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from time import perf_counter

import anyio
import numpy as np

from shohin.actors.device import Device
from shohin.actors.worker import until_done
from shohin.errors import EngineError
from shohin.kernels.backend import Progress
from shohin.kernels.weights import Floats
from shohin.models.architectures.encoding import Input
from shohin.retrieval.backlog import Backlog, Job
from shohin.retrieval.runner import Runner
from shohin.retrieval.settings import EncoderSettings
from shohin.runtime.logs import get_log

_log = get_log("shohin.engine")


class Batcher:
    def __init__(self, device: Device) -> None:
        self._device, self._lease = device, device.lease()
        self._backlog = Backlog()
        self._runner: Runner | None = None
        self._loading: Future[Runner] | None = None
        self._idle: Future[None] | None = None  # done once the backlog has run dry
        self._closing = False

    async def load(
        self, settings: EncoderSettings, progress: Progress, notify: Callable[[str], None]
    ) -> Runner:
        def report(task: str, done: int, total: int) -> None:
            self._pause()
            progress(task, done, total)

        self._loading = self._lease.start(partial(self._load, settings, report, notify))
        await until_done(self._loading)
        return self._loading.result()

    async def compute(self, inputs: Sequence[Input]) -> list[Floats]:
        self._check_open()
        if not inputs:
            return []
        job = Job(inputs)
        if self._backlog.add(job):
            self._idle = Future()
            self._serve_soon(self._idle)
        try:
            await until_done(job.future)
        finally:
            job.future.cancel()
        return job.future.result()

    async def close(self) -> None:
        """A batch ends at its next block, and what waits is refused."""
        self._closing = True
        try:
            with anyio.CancelScope(shield=True):
                if self._loading and not self._loading.cancel():
                    await until_done(self._loading)
                if self._idle:
                    await until_done(self._idle)
                await self._lease.worker.run(self._unload)
        finally:
            self._loading = None
            self._lease.end()
        self._lease.close()

    def _load(self, settings: EncoderSettings, progress: Progress, notify: Callable[[str], None]) -> Runner:
        started = perf_counter()
        self._runner = runner = Runner(settings, self._device, progress, notify)
        runner.run([Input(np.zeros(1, np.int32))], self._pause)  # so that no request waits for the tables
        _log.info(
            "encoder ready",
            model=runner.model.name,
            backend=runner.backend.name,
            context_length=runner.context_length,
            load_seconds=round(perf_counter() - started, 3),
        )
        return runner

    def _unload(self) -> None:
        runner, self._runner = self._runner, None
        if runner:
            runner.close()

    def _serve_soon(self, idle: Future[None]) -> None:
        """A batch at a time, so that whatever else waits for the device gets its turn between them."""
        self._lease.start(partial(self._serve, idle), brief=True)

    def _serve(self, idle: Future[None]) -> None:
        assert self._runner
        if not (batch := self._backlog.deal(self._runner.batch_tokens)):
            idle.set_result(None)
            return
        try:
            self._check_open()
            outputs = self._runner.run([each for _, each in batch], self._pause)
        except BaseException as error:  # a panic in native code is not an Exception
            for job, _ in batch:
                job.fail(_failure(error))
        else:
            for (job, _), output in zip(batch, outputs, strict=True):
                if np.isfinite(output).all():
                    job.give(output)
                else:
                    job.fail(
                        EngineError("the model gave values that are not finite; its weights may be corrupt")
                    )
        self._serve_soon(idle)

    def _pause(self) -> None:
        self._check_open()
        self._device.give_way()

    def _check_open(self) -> None:
        if self._closing:
            raise EngineError("the encoder was closed")


def _failure(cause: BaseException) -> EngineError:
    """Each request gets one of its own, since raising an exception changes it."""
    error = EngineError(str(cause) if isinstance(cause, EngineError) else f"the encoder failed: {cause!r}")
    error.__cause__ = cause
    return error
