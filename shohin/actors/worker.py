"""A thread that belongs to one engine, and the way back from it to the event loop."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

import anyio

from shohin.actors.mailbox import Reply

Value = TypeVar("Value")


class Worker:
    """Runs jobs in order. Each actor that uses it has one job out at a time, which bounds its queue."""

    def __init__(self, name: str) -> None:
        # anyio's own way back, from_thread, would hold the thread until the loop had run the call.
        token: Any = anyio.lowlevel.current_token().native_token
        is_asyncio = isinstance(token, asyncio.AbstractEventLoop)
        self.call_on_loop: Callable[..., object] = (
            token.call_soon_threadsafe if is_asyncio else token.run_sync_soon
        )
        self._jobs: SimpleQueue[tuple[Callable[..., None], tuple[object, ...]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return self._jobs.qsize()

    def submit(self, job: Callable[..., None], *arguments: object) -> None:
        """`job` must not raise."""
        self._jobs.put((job, arguments))

    async def run(self, function: Callable[..., Value], *arguments: object) -> Value:
        """If the caller is cancelled, the function still runs and its outcome is dropped."""
        reply: Reply[Value] = Reply()
        self.submit(self._answer, reply, function, arguments)
        return await reply.wait()

    async def close(self, last_job: Callable[[], None] = lambda: None) -> None:
        """Finish the jobs, even if cancelled, and end the thread."""
        try:
            with anyio.CancelScope(shield=True):
                await self.run(last_job)
        finally:
            self._jobs.put(None)
        self._thread.join()

    def _answer(
        self, reply: Reply[Value], function: Callable[..., Value], arguments: tuple[object, ...]
    ) -> None:
        answer: Value | BaseException
        try:
            answer = function(*arguments)
        except BaseException as error:  # a panic in native code is not an Exception
            answer = error
        with suppress(RuntimeError):  # the loop is gone if a second interrupt cut the closing short
            self.call_on_loop(reply.give, answer)

    def _work(self) -> None:
        for job, arguments in iter(self._jobs.get, None):
            job(*arguments)
            del job, arguments  # an idle thread should not keep the last request alive
