"""Keeping a server's pauses for garbage collection short.

A full collection holds the GIL while it walks every object, and cached grammars have millions. So whatever
survives one is frozen, and is walked again only when the server is idle, or once in many collections.
"""

import gc

_THRESHOLDS = 700, 10, 2  # a full collection for each 30,000 new objects or so
_ROUNDS_BETWEEN_THAWS = 300


class Collector:
    def __init__(self) -> None:
        self._rounds = 0  # since everything was last walked

    def take_over(self) -> None:
        """For the rest of the process, and so only in one that is Shohin's own."""
        gc.callbacks.append(self._attend)
        gc.set_threshold(*_THRESHOLDS)
        gc.freeze()
        gc.enable()

    def catch_up(self) -> None:
        """Collect what has become garbage since it was frozen."""
        if self._rounds:
            self._rounds = _ROUNDS_BETWEEN_THAWS
            gc.collect()

    def _attend(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] < 2:
            return
        is_thawing = self._rounds == _ROUNDS_BETWEEN_THAWS
        if phase == "stop":
            gc.freeze()
            self._rounds = 0 if is_thawing else self._rounds + 1
        elif is_thawing:
            gc.unfreeze()


collector = Collector()
