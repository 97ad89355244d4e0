"""Noticing a device that hangs."""

from time import monotonic

from shohin.errors import EngineError

TICK_SECONDS = 1.0
_LEAST_SECONDS = 30.0
_TIMES_THE_USUAL = 20
_FIRST_PACE = 1.0  # seconds for a token, until steps have shown better
_FADING = 0.8  # of a slow step's weight in the pace, with each step


class Watchdog:
    """It counts only the time in which it was itself awake, so a process that was stopped has not hung."""

    def __init__(self) -> None:
        self.has_fired = False
        self._pace = _FIRST_PACE
        self._tokens: int | None = None  # of the step that is out
        self._began = self._checked = self._watched = 0.0

    def begin(self, tokens: int) -> None:
        self._tokens, self._watched = tokens, 0.0
        self._began = self._checked = monotonic()

    def end(self) -> None:
        if self._tokens:
            self._pace = max(_FADING * self._pace, (monotonic() - self._began) / self._tokens)
        self._tokens = None

    def check(self) -> None:
        """Call it at least once a tick while a step is out. Raises EngineError if that is far overdue."""
        if self._tokens is None:
            return
        before, self._checked = self._checked, monotonic()
        self._watched += min(self._checked - before, 2 * TICK_SECONDS)
        if self._watched > max(_LEAST_SECONDS, _TIMES_THE_USUAL * self._pace * self._tokens):
            self.has_fired = True
            raise EngineError(f"the device has hung: a step has taken {self._watched:.0f} seconds so far")
