"""A count of work, which stops a computation from inside however deep it has gone."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_YIELD_EVERY = 512


class TooComplex(Exception):
    """A budget or a size limit ran out. The message completes "it is too complex: ..."."""


class _Budget:
    def __init__(self, steps: int) -> None:
        self.left = steps
        self.until_yield = _YIELD_EVERY


_current: ContextVar[_Budget | None] = ContextVar("grammar_budget", default=None)


@contextmanager
def budget(steps: int) -> Iterator[None]:
    """Allow `steps` inside the block; a step is a microsecond or two. An outer budget pays for them too."""
    outer = _current.get()
    steps = steps if outer is None else min(steps, outer.left)
    token = _current.set(inner := _Budget(steps))
    try:
        yield
    except RecursionError:
        raise TooComplex("it is nested too deeply") from None
    finally:
        _current.reset(token)
        if outer is not None:
            outer.left -= steps - inner.left


def spend(steps: int = 1) -> None:
    if (current := _current.get()) is None:
        return
    current.left -= steps
    if current.left < 0:
        raise TooComplex("it takes more work than the limit allows")
    current.until_yield -= steps
    if current.until_yield < 0:
        # Hand over the GIL now; other threads would otherwise wait 5 ms for each turn.
        current.until_yield = _YIELD_EVERY
        time.sleep(0)
