"""Choosing where Ctrl-C may strike. Progress bars and prompts break if it does as they start or stop."""

import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager


def uninterrupted() -> AbstractContextManager[None]:
    return _handling(_do_nothing)


def interruptible() -> AbstractContextManager[None]:
    """The first Ctrl-C raises KeyboardInterrupt. Those that follow leave its handling alone."""
    return _handling(_interrupt_once)


@contextmanager
def _handling(handler: Callable[..., None]) -> Iterator[None]:
    previous = signal.getsignal(signal.SIGINT)
    try:
        if previous != signal.SIG_IGN:  # as it is in a script's background job
            signal.signal(signal.SIGINT, handler)
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _do_nothing(*_: object) -> None:
    """Unlike SIG_IGN, this is not passed on to a process that starts meanwhile."""


def _interrupt_once(*_: object) -> None:
    signal.signal(signal.SIGINT, _do_nothing)
    raise KeyboardInterrupt
