"""A thread that runs jobs, and the way back from it to the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import anyio

from shohin.actors.mailbox import Reply

Value = TypeVar("Value")


def way_back() -> Callable[..., object]:
    """A function with which any thread can have the present event loop make a call."""
    # anyio's own, from_thread, would hold the thread until the loop had run the call.
    token: Any = anyio.lowlevel.current_token().native_token
    is_asyncio = isinstance(token, asyncio.AbstractEventLoop)
    call_on_loop: Callable[..., object] = token.call_soon_threadsafe if is_asyncio else token.run_sync_soon
    return call_on_loop


async def until_done(future: Future[Any]) -> None:
    done, call_on_loop = anyio.Event(), way_back()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop may be gone, if the caller was cancelled
            call_on_loop(done.set)

    future.add_done_callback(wake)
    await done.wait()


class Worker:
    """Runs jobs in order. Each actor that uses it has one job out at a time, which bounds its queue."""

    def __init__(self, name: str, after: "Worker | None" = None) -> None:
        """It begins once the worker that it comes `after` has ended."""
        self._jobs: SimpleQueue[tuple[Callable[..., None], tuple[object, ...]]] = SimpleQueue()
        self._stopped = False
        if after is not None:
            self.submit(after.join)
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return self._jobs.qsize()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, job: Callable[..., None], *arguments: object) -> None:
        """`job` must not raise."""
        self._jobs.put((job, arguments))

    async def run(self, function: Callable[..., Value], *arguments: object) -> Value:
        """If the caller is cancelled, the function still runs and its outcome is dropped."""
        reply: Reply[Value] = Reply()
        self.submit(_answer, reply, way_back(), function, arguments)
        return await reply.wait()

    def run_next(self, timeout: float | None = None) -> bool:
        """On the worker's thread, which may be in the middle of another job. False if none came in time."""
        try:
            job, arguments = self._jobs.get(True, timeout)
        except Empty:
            return False
        job(*arguments)
        return True

    def stop(self) -> None:
        """End the thread once it has done the jobs so far."""
        self.submit(setattr, self, "_stopped", True)

    def join(self, timeout: float | None = None) -> None:
        self._thread.join(timeout)

    async def close(self) -> None:
        """Finish the jobs, even if cancelled, and end the thread."""
        try:
            with anyio.CancelScope(shield=True):
                await self.run(lambda: None)
        finally:
            self.stop()
        self.join()

    def _work(self) -> None:
        while not self._stopped:
            self.run_next()


async def run_apart(name: str, function: Callable[..., Value], *arguments: object) -> Value:
    """Run it in the caller's context on a thread of its own, which a cancelled caller does not wait for."""
    worker = Worker(name)
    try:
        outcome = await worker.run(partial(copy_context().run, function, *arguments))
    finally:
        worker.stop()
    worker.join()
    return outcome


def _answer(
    reply: Reply[Value],
    call_on_loop: Callable[..., object],
    function: Callable[..., Value],
    arguments: tuple[object, ...],
) -> None:
    answer: Value | BaseException
    try:
        answer = function(*arguments)
    except BaseException as error:  # a panic in native code is not an Exception
        answer = error
    with suppress(RuntimeError):  # the loop is gone if a second interrupt cut the closing short
        call_on_loop(reply.give, answer)
