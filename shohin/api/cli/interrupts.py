"""Choosing where Ctrl-C may strike. Progress bars and prompts break if it does as they start or stop."""

import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

INTERRUPTED = 128 + signal.SIGINT  # the exit status

# Windows has no SIGTERM to catch. There, a program is asked to stop with Ctrl-Break.
STOPS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGBREAK")]
_ENDINGS = [number for number in signal.Signals if number in STOPS or number.name == "SIGHUP"]


def uninterrupted() -> AbstractContextManager[None]:
    return _handling(_do_nothing, signal.SIGINT)


def interruptible() -> AbstractContextManager[None]:
    """The first Ctrl-C raises KeyboardInterrupt. Those that follow leave its handling alone."""
    return _handling(_interrupt_once, signal.SIGINT)


@contextmanager
def postponed() -> Iterator[None]:
    """A Ctrl-C within the block strikes at its end."""
    pressed = []
    with _handling(lambda *_: pressed.append(True), signal.SIGINT):
        yield
    if pressed:
        signal.raise_signal(signal.SIGINT)


def ended_in_order() -> AbstractContextManager[None]:
    """A `kill` or a closed terminal acts as Ctrl-C does, so that a partial file is removed."""
    return _handling(signal.default_int_handler, *_ENDINGS)


@contextmanager
def _handling(handler: Callable[..., None], *numbers: int) -> Iterator[None]:
    previous = {number: signal.getsignal(number) for number in numbers}
    try:
        for number in numbers:
            if previous[number] != signal.SIG_IGN:  # as it is under nohup, or in a script's background job
                signal.signal(number, handler)
        yield
    finally:
        for number in numbers:
            signal.signal(number, previous[number])


def _do_nothing(*_: object) -> None:
    """Unlike SIG_IGN, this is not passed on to a process that starts meanwhile."""


def _interrupt_once(*_: object) -> None:
    signal.signal(signal.SIGINT, _do_nothing)
    raise KeyboardInterrupt
