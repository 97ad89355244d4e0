"""Progress as lines of a log."""

import math
import time
from collections.abc import Callable

_LINE_SECONDS = 3.0


class ProgressLines:
    """Says how far each task has come, now and then. One of no known length gets one line."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._next_line: dict[str, float] = {}

    def __call__(self, task: str, done: int, total: int) -> None:
        if (now := time.monotonic()) >= self._next_line.get(task, now):
            self._next_line[task] = now + _LINE_SECONDS if total else math.inf
            self._say(f"{task}: {100 * done // total}%" if done and total else task)
