"""What the commands that run a model share."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import msgspec

from shohin.api.cli.interrupts import INTERRUPTED, ended_in_order
from shohin.api.cli.progress import show_progress
from shohin.api.cli.signals import on_stop_signals
from shohin.api.cli.stderr import drain_stderr
from shohin.api.cli.terminal import say
from shohin.api.logs import configure_logging
from shohin.api.sync import SyncEngine
from shohin.kernels.backend import Progress
from shohin.runtime.settings import EngineSettings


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
        stack.enter_context(on_stop_signals(abandon))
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
