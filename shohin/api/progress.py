"""Progress as lines of a log."""

import math
import time
from collections.abc import Callable

_LINE_SECONDS = 3.0


class ProgressLines:
    """Says how far each task has come, now and then and at its end. One of no length gets one line."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._next_line: dict[str, float] = {}
        self._done: set[str] = set()

    def __call__(self, task: str, done: int, total: int) -> None:
        is_done, was_done = 0 < total <= done, task in self._done
        if is_done != was_done:  # its end is always told, and a task of the same name may follow
            self._done ^= {task}
            self._next_line.pop(task, None)
        if (now := time.monotonic()) >= self._next_line.get(task, now):
            self._next_line[task] = now + _LINE_SECONDS if total and not is_done else math.inf
            self._say(f"{task}: {100 * done // total}%" if done and total else task)
