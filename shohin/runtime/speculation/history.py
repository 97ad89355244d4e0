"""What speculation remembers of one sequence from step to step."""

from collections.abc import Sequence
from functools import cached_property

from shohin.kernels.weights import Floats
from shohin.runtime.plan import Newcomer
from shohin.runtime.sampling import Draws
from shohin.runtime.speculation.guesser import DraftKv, Reading
from shohin.runtime.speculation.lookahead import AdaptiveLookahead
from shohin.runtime.speculation.lookup import Lookup
from shohin.runtime.speculation.odds import Odds


class History:
    def __init__(
        self, newcomer: Newcomer, lookahead: AdaptiveLookahead, guesser_odds: Odds, *, has_guesser: bool
    ) -> None:
        self.terms = terms = newcomer.terms
        self.tokens = list(terms.prompt)
        self.lookahead = lookahead
        self.kv = DraftKv(terms.salt, terms.landmarks)
        # The guesser samples as the target does.
        self.draws: Draws | None = newcomer.open_draws() if has_guesser else None
        self.guesser_odds = guesser_odds
        # The model often joins the end of forced text to what follows, in one token.
        self.forced_odds, self.last_forced_odds = Odds(0.95), Odds(0.7)

    @cached_property
    def lookup(self) -> Lookup:
        return Lookup(self.tokens, len(self.terms.prompt), self.terms.index_prompt())

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.terms.prompt)

    @property
    def tokens_left(self) -> int:
        return self.terms.max_tokens - self.generated

    def reading(self, start: int, hidden: Floats) -> Reading:
        return Reading(self.kv, self.tokens, start, hidden, self.terms.gallery)

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        if self.draws is not None:
            for token in tokens:
                self.draws.record(token)
