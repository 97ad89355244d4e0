"""The scheduler's two helper threads for the disk. They get copies of what they need, and share no state."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import anyio

from shohin.actors.worker import Worker
from shohin.runtime.disk.cache import DiskCache
from shohin.runtime.disk.store import Store, Value
from shohin.runtime.roster import Roster

_CLOSING_SECONDS = 1.0  # a disk may never answer


class Disk:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._workers = Worker("shohin-disk-reader"), Worker("shohin-disk-writer")

    def cache_for(self, roster: Roster, wake: Callable[[], None]) -> DiskCache:
        """`wake` is called from those threads."""

        def submit(worker: Worker, job: Callable[[], Value]) -> Future[Value]:
            future: Future[Value] = Future()
            future.add_done_callback(lambda _: wake())
            worker.submit(_fulfil, future, job)
            return future

        return DiskCache(roster, self._store, *(partial(submit, worker) for worker in self._workers))

    async def close(self) -> None:
        for worker in self._workers:
            with anyio.move_on_after(_CLOSING_SECONDS, shield=True) as waiting:
                await worker.run(lambda: None)
            worker.stop()
            if not waiting.cancelled_caught:
                worker.join()


def _fulfil(future: Future[Value], job: Callable[[], Value]) -> None:
    try:
        future.set_result(job())
    except Exception as error:
        future.set_exception(error)
