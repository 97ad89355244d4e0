"""Weighing the tokens that a draft should gain against the time that it takes.

Time is priced in tokens, at the pace that the engine has lately kept. A drafted token is worth its
*reach*: the chance that it and all those before it are accepted.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from shohin.runtime.settings import LONGEST_DRAFT
from shohin.runtime.sizing import DRAFT_TOKENS
from shohin.runtime.speculation.costs import StepCosts

_LEAST_PRICE = 0.04  # of a drafted token, whatever noisy timings say
_MARGIN = 1.05  # by which a gain must exceed its cost, since both are estimates
_PACE_STEP = 0.1
_PLAIN_EVERY = 96  # steps; drafting is judged against a plain step, so that must be timed too
_PROBING_SHARE = 0.005  # of the time, for trying a guesser that has not been paying
_MOST_PROBING_SECONDS = 2.0


class Gate:
    def __init__(self) -> None:
        self.costs = StepCosts()
        self._batch = 0
        self._version = -1
        self._plain = 1.0  # the shape of a step with no draft
        self._prices = [0.0]  # of each count of drafted tokens, at a plain step's pace
        self._least_reach = 1.0
        self._yield = self._effort = 1.0  # recent tokens and time, over those of plain steps
        self._probing_seconds = 0.0

    def open(self, batch: int) -> float:
        """Begin a step of `batch` sequences, and return the reach below which no draft can pay."""
        costs = self.costs
        if costs.steps < 2 or costs.age(batch) > _PLAIN_EVERY:
            return 1.0
        if batch != self._batch or costs.version != self._version:
            self._batch, self._version = batch, costs.version
            self._plain, *longer = costs.shapes(batch, batch + min(batch * LONGEST_DRAFT, DRAFT_TOKENS))
            prices = [
                max(_MARGIN * batch * (cost / self._plain - 1), _LEAST_PRICE * count)
                for count, cost in enumerate(longer, 1)
            ]
            self._prices = [0.0, *prices]
            self._least_reach = min(price / count for count, price in enumerate(prices, 1))
        return self._least_reach

    def choose(self, reaches: Iterable[float]) -> tuple[int, float]:
        """How many of these drafted tokens to verify, best first, and the tokens that this should gain."""
        pace = self._pace
        gains = accumulate(sorted(reaches, reverse=True), initial=0.0)
        profits = [gain - pace * price for gain, price in zip(gains, self._prices, strict=False)]
        best = max(profits)
        return profits.index(best), best

    def worth_guessing(
        self, reaches: Sequence[float], prospects: Sequence[Sequence[float]], each: float, once: float
    ) -> bool:
        """Whether further rounds of the guesser should pay, at `each` seconds and `once` for all.

        `prospects` has the reaches expected of each round. One alone may not fill the tile that it opens.
        """
        price = _MARGIN * self._pace * self._batch / (self.costs.scale * self._plain)
        in_hand, hoped = self.choose(reaches)[1], list(reaches)
        for rounds, prospect in enumerate(prospects, 1):
            hoped += prospect
            if self.choose(hoped)[1] - (once + rounds * each) * price > in_hand:
                return True
        return False

    def afford_probe(self, seconds: float) -> bool:
        """Whether enough has been saved up to spend `seconds` on a guess that is not expected to pay."""
        if min(self._probing_seconds, _MOST_PROBING_SECONDS) <= 2 * seconds:
            return False  # half is kept for the cheap guesses that follow once it has caught up
        self._probing_seconds = min(self._probing_seconds, _MOST_PROBING_SECONDS) - seconds
        return True

    def observe(self, batch: int, drafted: int, accepted: int, seconds: float, guessing: float) -> None:
        """Note a step that took `seconds`, of which `guessing` went on rounds of the guesser."""
        effort = seconds / (self.costs.scale * self._plain) if drafted else 1.0
        self._effort += _PACE_STEP * (effort - self._effort)
        self._yield += _PACE_STEP * (1 + accepted / batch - self._yield)
        if not guessing:
            self._probing_seconds += _PROBING_SHARE * seconds
        self.costs.observe(batch + drafted, seconds - guessing)

    @property
    def _pace(self) -> float:
        return max(1.0, self._yield / self._effort)
