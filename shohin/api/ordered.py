"""Answering any number of inputs at once, in their order and in bounded memory."""

from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Sized,
)
from concurrent.futures import Future
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any, Generic, TypeVar

import anyio
from anyio.abc import TaskGroup
from tqdm import tqdm

from shohin.actors.worker import until_done
from shohin.api.portal import Portal, result_of
from shohin.errors import EngineError

Input = TypeVar("Input")
Output = TypeVar("Output")

_AT_ONCE = 2  # for each of the engine's places: one that runs, and one that is ready to take over
_AHEAD = 16  # likewise, inputs taken before the oldest is answered, so that a long answer idles nothing


class InOrder(Generic[Input, Output]):
    """An input whose `answer` raises gets the exception in its place.

    If the inputs themselves raise, or the engine fails, what was begun is handed over before that is raised.
    """

    def __init__(
        self,
        answer: Callable[[Input], Awaitable[Output]],
        places: int,
        is_healthy: Callable[[], bool],
        *,
        progress_bar: bool = False,
    ) -> None:
        self._answer, self._is_healthy, self._progress_bar = answer, is_healthy, progress_bar
        self._turns = anyio.Semaphore(_AT_ONCE * places)
        self._most_pending = _AHEAD * places
        self._pending: deque[Future[Output | Exception]] = deque()

    def blocking(
        self, portal: Portal[Any], inputs: Iterable[Input]
    ) -> Generator[Output | Exception, None, None]:
        """The inputs are read on the caller's thread. Closing the generator cancels what is under way."""
        failure = None
        with portal.tasks() as start, self._bar(inputs) as bar:
            try:
                for each in inputs:
                    self._pending.append(start(partial(self._outcome, each)))
                    if self._oldest_is_due():
                        yield self._take(bar)
            except Exception as error:
                failure = error
            while self._pending:
                yield self._take(bar)
        if failure:
            raise failure
        self._check_health()

    @asynccontextmanager
    async def running(
        self, inputs: Iterable[Input] | AsyncIterable[Input]
    ) -> AsyncIterator[AsyncIterator[Output | Exception]]:
        """Leaving the block cancels what is under way."""
        tasks = await anyio.create_task_group().__aenter__()
        try:
            async with aclosing(self._outcomes(tasks, inputs)) as outcomes:
                yield outcomes
        finally:
            tasks.cancel_scope.cancel()
            # The group is not shown the caller's exception, which it would wrap in an ExceptionGroup.
            await tasks.__aexit__(None, None, None)

    async def _outcomes(
        self, tasks: TaskGroup, inputs: Iterable[Input] | AsyncIterable[Input]
    ) -> AsyncGenerator[Output | Exception, None]:
        async def settle(future: Future[Output | Exception], each: Input) -> None:
            future.set_result(await self._outcome(each))

        failure = None
        with self._bar(inputs) as bar:
            try:
                async with aclosing(_each_of(inputs)) as source:
                    async for each in source:
                        self._pending.append(Future())
                        tasks.start_soon(settle, self._pending[-1], each)
                        await anyio.lowlevel.checkpoint()  # trio shuffles tasks that start together
                        if self._oldest_is_due():
                            await until_done(self._pending[0])
                            yield self._take(bar)
            except Exception as error:
                failure = error
            while self._pending:
                await until_done(self._pending[0])
                yield self._take(bar)
        if failure:
            raise failure
        self._check_health()

    async def _outcome(self, each: Input) -> Output | Exception:
        async with self._turns:
            try:
                return await self._answer(each)
            except Exception as error:
                return error

    def _oldest_is_due(self) -> bool:
        self._check_health()
        return len(self._pending) >= self._most_pending or self._pending[0].done()

    def _take(self, bar: tqdm) -> Output | Exception:
        oldest = self._pending.popleft()
        try:
            outcome = result_of(oldest)
        except EngineError as closed:
            outcome = closed
        bar.update()
        return outcome

    def _check_health(self) -> None:
        if not self._is_healthy():
            raise EngineError("the engine has failed or been closed")

    def _bar(self, inputs: object) -> tqdm:
        """Plain text, since a notebook may have no widgets."""
        total = len(inputs) if isinstance(inputs, Sized) else None
        return tqdm(total=total, unit=" answers", smoothing=0, disable=not self._progress_bar)


async def _each_of(inputs: Iterable[Input] | AsyncIterable[Input]) -> AsyncGenerator[Input, None]:
    if isinstance(inputs, AsyncIterable):
        async for each in inputs:
            yield each
    else:
        for each in inputs:
            yield each
