"""The one bridge from blocking code to an event loop."""

import atexit
import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, Generic, TypeVar

import anyio
from anyio.from_thread import BlockingPortal

from shohin.actors.post import Loop
from shohin.actors.worker import until_done
from shohin.errors import EngineError

Held = TypeVar("Held")
Value = TypeVar("Value")

# Any thread gives it by cancelling it, which never waits and may be done twice.
Signal = Future[None]

_CLOSED = "the engine is closed"
_INTERRUPT_SECONDS = 0.2  # on Windows, Ctrl-C cannot interrupt a wait


class Portal(Generic[Held]):
    """Keeps an `async with` block open on a loop and thread of its own, where any other thread may call.

    Making one waits until the block is entered, and `held` is what that gave. A KeyboardInterrupt cancels
    whatever its thread was waiting for, and nothing else.
    """

    def __init__(self, block: AbstractAsyncContextManager[Held]) -> None:
        self._process = os.getpid()
        self._opened: Future[tuple[BlockingPortal, Held]] = Future()
        self._closing, self._interrupted = Signal(), Signal()
        self._starting = threading.Lock()  # a call that slipped in as the loop ended would wait for ever
        self._thread = threading.Thread(target=self._run, args=(block,), name="shohin-loop", daemon=True)
        atexit.register(self.close)
        try:
            self._thread.start()
            self._portal, self.held = result_of(self._opened)
        except BaseException:
            self._interrupted.cancel()  # without waiting, since a compiler or a download may be slow to stop
            raise

    def call(self, job: Callable[[], Awaitable[Value]]) -> Value:
        with self.tasks() as start:
            return result_of(start(job))

    def read(self, look: Callable[[], Value]) -> Value:
        """Look at what the loop may be changing: between two of its turns, or directly once it has ended."""

        async def job() -> Value:
            return look()

        return self.call(job) if self._can_wait else look()

    @contextmanager
    def tasks(self) -> Iterator[Callable[[Callable[[], Awaitable[Value]]], Future[Value]]]:
        """A function that starts a job on the loop. Leaving the block cancels those that have not ended."""
        # The portal can cancel too, but only by a future, which an interrupt may keep from ever arriving.
        scopes: set[anyio.CancelScope] = set()
        has_left = False

        async def run(job: Callable[[], Awaitable[Value]]) -> Value:
            with anyio.CancelScope() as scope:
                scopes.add(scope)
                try:
                    if not has_left:
                        return await job()
                finally:
                    scopes.remove(scope)
            raise EngineError("the call was cancelled")

        def cancel() -> None:
            for scope in scopes:
                scope.cancel()

        try:
            yield lambda job: self._start(lambda: run(job))
        finally:
            has_left = True
            if scopes:
                self._loop.submit(cancel)

    @contextmanager
    def enter(self, block: AbstractAsyncContextManager[Value]) -> Iterator[Value]:
        """As `async with block`, in one task of the loop."""
        entered: Future[Value] = Future()
        left = Signal()

        async def hold() -> None:
            async with block as value:
                entered.set_result(value)
                await until_done(left)

        with self.tasks() as start:
            holding = start(hold)
            _wait_for_one(entered, holding)
            if not entered.done():
                result_of(holding)
            try:
                yield entered.result()
            finally:
                left.cancel()
                if self._can_wait:
                    _wait_for_one(holding)

    def dismiss(self) -> None:
        """Begin to close. It does not wait, so a finalizer may call it on any thread."""
        self._closing.cancel()

    def close(self) -> None:
        """Leave the block, end every call with an EngineError, and wait for the loop's end."""
        if os.getpid() == self._process:
            with self._starting:
                self.dismiss()
            self._thread.join()

    @property
    def _can_wait(self) -> bool:
        """Not on the loop's own thread, where the garbage collector may end a block."""
        return self._thread.is_alive() and not self._loop.is_current

    def _start(self, job: Callable[[], Awaitable[Value]]) -> Future[Value]:
        if os.getpid() != self._process:
            raise EngineError("the engine was opened before this process forked; open one after the fork")
        with self._starting:
            if self._closing.done():
                raise EngineError(_CLOSED)
            return self._portal.start_task_soon(job)

    def _run(self, block: AbstractAsyncContextManager[Held]) -> None:
        try:
            anyio.run(self._live, block)
        finally:
            atexit.unregister(self.close)

    async def _live(self, block: AbstractAsyncContextManager[Held]) -> None:
        self._loop = Loop()
        async with BlockingPortal() as portal:
            try:
                with anyio.CancelScope() as scope:
                    self._interrupted.add_done_callback(lambda _: self._loop.submit(scope.cancel))
                    async with block as held:
                        self._opened.set_result((portal, held))
                        await until_done(self._closing)
            except BaseException as error:
                if self._opened.done():
                    raise
                self._opened.set_exception(error)
            await portal.stop(cancel_remaining=True)


def result_of(future: Future[Value]) -> Value:
    """Wait for it in such a way that Ctrl-C is heard."""
    _wait_for_one(future)
    try:
        return future.result()
    except CancelledError:
        raise EngineError(_CLOSED) from None


def _wait_for_one(*futures: Future[Any]) -> None:
    while not any(future.done() for future in futures):
        wait(futures, _INTERRUPT_SECONDS, FIRST_COMPLETED)
