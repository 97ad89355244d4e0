"""How often guesses of one kind turn out right."""

_PRIOR_WEIGHT = 6  # in guesses
_LEAST_STEP = 1 / 48  # so that old guesses fade


class Odds:
    """A running mean that starts from a prior."""

    __slots__ = ("_seen", "chance")

    def __init__(self, prior: float) -> None:
        self.chance = prior
        self._seen = _PRIOR_WEIGHT

    def record(self, right: bool) -> None:
        self._seen += 1
        self.chance += (right - self.chance) * max(1 / self._seen, _LEAST_STEP)
