"""Reacting to signals on either event loop. anyio's receiver does not work with asyncio on Windows."""

import asyncio
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shohin.api.cli.interrupts import STOPS


@contextmanager
def on_stop_signals(react: Callable[[], object]) -> Iterator[None]:
    """Within the block, have the loop call `react` for each signal that asks the process to stop."""
    call_soon: Callable[[Callable[[], object]], object]
    try:
        call_soon = asyncio.get_running_loop().call_soon_threadsafe
    except RuntimeError:
        import trio

        call_soon = trio.lowlevel.current_trio_token().run_sync_soon
    previous = {number: signal.signal(number, lambda *_: call_soon(react)) for number in STOPS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
