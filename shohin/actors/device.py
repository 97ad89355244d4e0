"""The one owner of a device: one thread, one team of workers and one memory budget, for every model on it."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, copy_context
from time import perf_counter

from shohin.actors.worker import Worker
from shohin.errors import SettingsError
from shohin.kernels.resources import Resources
from shohin.kernels.turns import Value

_TURN_SECONDS = 0.03  # for which steps follow one another before a task goes on
_LINGER_SECONDS = 0.005  # for a stream's next step, which is planned only once the last has returned


class Device(Resources):
    """Hand one to several engines and image sessions, as `device=`, and they share it.

    `threads` bounds the CPU kernels of them all. It needs no closing: its thread lives while any is open.

    That thread does two kinds of work. A step is short. A task, such as a load or a render, is long, so it
    gives way to steps as it goes, for half of the time. Tasks run one at a time, in the order asked,
    except that a brief one, such as an encoder's batch, runs while a longer one gives way.
    """

    def __init__(self, threads: int | None = None) -> None:
        if threads is not None and not (isinstance(threads, int) and threads >= 1):
            raise SettingsError(f"threads: {threads!r} is not a whole number of 1 or more")
        super().__init__(threads)
        self._leasing = threading.RLock()  # the collector may end a lease at any moment
        self._leases: set[Lease] = set()
        self._worker: Worker | None = None
        self._helper: threading.Thread | None = None
        self._tasks: deque[Callable[[], None]] = deque()  # the first is running
        self._steps_began = self._task_turn_ends = 0.0

    @classmethod
    def for_model(cls, given: "Device | None", threads: int | None) -> "Device":
        """The device that a model was handed, or else one of its own."""
        if given is None:
            return cls(threads)
        if threads not in (None, given.threads):
            raise SettingsError("threads: a model on a shared device has the device's; give it to Device()")
        return given

    @property
    def is_shared(self) -> bool:
        return len(self._leases) > 1

    @property
    def is_calling(self) -> bool:
        """Whether this is a callback from the device, where to wait for it would be to wait for ever."""
        return self._own_worker() is not None or threading.current_thread() is self._helper

    def lease(self) -> "Lease":
        with self._leasing:
            if self._worker is None or not self._leases:
                self._worker = Worker("shohin-device", after=self._worker)
            self._leases.add(lease := Lease(self, self._worker))
            return lease

    @contextmanager
    def visit(self) -> Iterator[Worker]:
        """Its thread, for short jobs that are no model's. They go in among the steps."""
        lease = self.lease()
        try:
            yield lease.worker
        finally:
            lease.end()

    def give_way(self) -> None:
        began, worker = perf_counter(), self._own_worker()
        if worker is None or len(worker) == 0 or began < self._task_turn_ends:
            return
        self._steps_began = began
        # The empty context keeps a render's request id out of the steps' log lines.
        while Context().run(worker.run_next, _LINGER_SECONDS) and perf_counter() < began + _TURN_SECONDS:
            pass
        self._task_turn_ends = 2 * perf_counter() - self._steps_began

    def aside(self, work: Callable[[], Value]) -> Value:
        worker = self._own_worker()
        if worker is None or not self.is_shared:
            return work()

        def help_() -> Value:
            self._helper = threading.current_thread()
            return work()

        with ThreadPoolExecutor(1, "shohin-aside") as pool:
            future = pool.submit(copy_context().run, help_)
            future.add_done_callback(lambda _: worker.submit(lambda: None))
            while not future.done():
                Context().run(worker.run_next)
        return future.result()

    def _own_worker(self) -> Worker | None:
        return self._worker if self._worker is not None and self._worker.is_current else None

    def _run_in_turn(self, task: Callable[[], None]) -> None:
        self._tasks.append(task)
        if len(self._tasks) > 1:  # an earlier one is giving way
            return
        while self._tasks:
            self.give_way()
            self._tasks[0]()
            self._tasks.popleft()

    def _run_at_once(self, task: Callable[[], None]) -> None:
        if not self._tasks:
            self._run_in_turn(task)
            return
        task()
        self._steps_began = perf_counter() - _TURN_SECONDS  # the steps do not pay for its time

    def _end(self, lease: "Lease") -> bool:
        """Whether it was the last."""
        with self._leasing:
            self._leases.remove(lease)
            if not self._leases:
                lease.worker.stop()
            return not self._leases


class Lease:
    """One model's hold on a device. Its steps go straight to `worker`."""

    def __init__(self, device: Device, worker: Worker) -> None:
        self.worker = worker
        self._device = device
        self._was_last: bool | None = None

    def start(self, task: Callable[[], Value], *, brief: bool = False) -> Future[Value]:
        """The task runs in the caller's context, so its log lines keep the caller's ids."""
        future: Future[Value] = Future()
        context = copy_context()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(context.run(task))
                except BaseException as error:  # a panic in native code is not an Exception
                    future.set_exception(error)

        self.worker.submit(self._device._run_at_once if brief else self._device._run_in_turn, run)
        return future

    def end(self) -> None:
        """What has been asked for is still done."""
        if self._was_last is None:
            self._was_last = self._device._end(self)

    def close(self) -> None:
        """End it and, if it was the last, wait for the thread."""
        self.end()
        if self._was_last and not self._device.is_calling:
            self.worker.join()
