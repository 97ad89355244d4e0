"""Keeping a server's pauses for garbage collection short.

A full collection holds the GIL while it walks every object, and cached grammars have millions. So when many
survive one they are frozen, and are walked again only when the server is idle, or once in many collections.
A few are not, since requests in flight are among them and would be kept long after their end.
"""

import gc

_THRESHOLDS = 700, 10, 2  # a full collection for each 30,000 new objects or so
_MOST_SURVIVORS = 80_000
_ROUNDS_BETWEEN_THAWS = 300


class Collector:
    def __init__(self) -> None:
        self._rounds = 0  # since the first freezing after everything was walked

    def take_over(self) -> None:
        """For the rest of the process, and so only in one that is Shohin's own."""
        gc.callbacks.append(self._attend)
        gc.set_threshold(*_THRESHOLDS)
        gc.freeze()
        gc.enable()

    def catch_up(self) -> None:
        """Collect all garbage, also what was frozen."""
        if self._rounds:
            self._rounds = _ROUNDS_BETWEEN_THAWS
        if self._attend in gc.callbacks:  # otherwise the process is not ours to pause
            gc.collect()

    def _attend(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] < 2:
            return
        is_thawing = self._rounds == _ROUNDS_BETWEEN_THAWS
        if phase == "start":
            if is_thawing:
                gc.unfreeze()
        elif is_thawing:
            gc.freeze()
            self._rounds = 0
        elif len(gc.get_objects(2)) > _MOST_SURVIVORS:
            gc.freeze()
            self._rounds += 1
        elif self._rounds:
            self._rounds += 1


collector = Collector()
