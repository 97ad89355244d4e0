"""What the commands that run a model share."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
)
from typing import Any, TypeVar

import msgspec

from shohin.api.cli.interrupts import INTERRUPTED, ended_in_order
from shohin.api.cli.progress import show_progress
from shohin.api.cli.signals import on_signals
from shohin.api.cli.stderr import drain_stderr
from shohin.api.cli.terminal import say
from shohin.api.engine import Engine
from shohin.api.logs import configure_logging
from shohin.api.sync import SyncEngine
from shohin.kernels.backend import Progress
from shohin.runtime.settings import EngineSettings

Outcome = TypeVar("Outcome")


def run_session(session: Callable[[], Coroutine[Any, Any, Outcome]]) -> Outcome:
    configure_logging()
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # asyncio takes over from no other
    return asyncio.run(session())


@contextmanager
def loading(say: Callable[[str], None] = say, *, bars: bool = True) -> Iterator[Progress]:
    """Within the block, progress is in view, and a signal ends the process."""
    with ExitStack() as stack:

        def abandon() -> None:
            # A download or a compiler cannot be interrupted, and there is nothing yet to save.
            stack.close()
            drain_stderr()
            os._exit(INTERRUPTED)

        progress = stack.enter_context(show_progress(say, bars=bars))
        stack.enter_context(on_signals(abandon, signal.SIGINT, signal.SIGTERM))
        yield progress


@contextmanager
def load_in_view() -> Iterator[Progress]:
    """As `loading`, for a command that has no event loop."""
    configure_logging()
    try:
        with ended_in_order(), show_progress(say) as progress:
            yield progress
    except KeyboardInterrupt:
        os._exit(INTERRUPTED)


@contextmanager
def open_sync(settings: EngineSettings, *, solo: bool = False) -> Iterator[SyncEngine]:
    """A `solo` engine gives one answer at a time, and starts sooner."""
    values: dict[str, Any] = msgspec.structs.asdict(settings) | ({"max_sequences": 1} if solo else {})
    with load_in_view() as progress:
        engine = SyncEngine(progress=progress, notify=say, **values).open()
    with engine:
        yield engine


@asynccontextmanager
async def open_engine(settings: EngineSettings) -> AsyncIterator[Engine]:
    values: dict[str, Any] = msgspec.structs.asdict(settings)
    async with AsyncExitStack() as stack:
        with loading() as progress:
            engine = await stack.enter_async_context(Engine(progress=progress, notify=say, **values))
        yield engine


def open_solo(settings: EngineSettings) -> AbstractAsyncContextManager[Engine]:
    """For one answer at a time, which starts sooner."""
    return open_engine(msgspec.structs.replace(settings, max_sequences=1))
