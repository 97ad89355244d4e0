"""Reacting to signals on either event loop. anyio's receiver does not work with asyncio on Windows."""

import asyncio
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def on_signals(react: Callable[[], object], *numbers: int) -> Iterator[None]:
    """Within the block, have the loop call `react` for each of these signals."""
    call_soon: Callable[[Callable[[], object]], object]
    try:
        call_soon = asyncio.get_running_loop().call_soon_threadsafe
    except RuntimeError:
        import trio

        call_soon = trio.lowlevel.current_trio_token().run_sync_soon
    previous = {number: signal.signal(number, lambda *_: call_soon(react)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
