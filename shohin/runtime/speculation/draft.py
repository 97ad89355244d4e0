"""One sequence's draft for one step."""

from collections.abc import Sequence
from typing import NamedTuple

from shohin.grammar.vocabulary import allows
from shohin.kernels.batch import Draw
from shohin.runtime.guide import Guide
from shohin.runtime.plan import Proposal, Source
from shohin.runtime.speculation.guesser import Question
from shohin.runtime.speculation.history import History
from shohin.runtime.speculation.odds import Odds

SURE = 0.7  # a free guess with this chance needs no second opinion, and the lookahead does not count it


class Guess(NamedTuple):
    token: int
    chance: float  # of being accepted, if all before it are
    source: Source


class Draft:
    """The sequence's guide, if it has one, has taken `tokens` as guesses."""

    def __init__(self, history: History, guide: Guide | None, longest: int, unsure: int) -> None:
        """At most `longest` tokens, of which at most `unsure` are doubtful or cost a round of the guesser."""
        self.history = history
        self.tokens: list[int] = []
        self.reaches: list[float] = []
        self.reach = 1.0
        self.unsure_left = unsure
        self.room = min(longest, history.tokens_left - 1)  # the target adds a token of its own
        self._guide = guide
        self._sources: list[Source] = []
        self._masks = [guide.mask if guide else None]
        self._match = history.lookup.match
        self._free: Guess | None = None
        self._bets: list[tuple[int, int, Odds]] = []  # a position, a token, and the odds that it tests
        self._look_ahead()

    @property
    def length(self) -> int:
        return len(self.history.tokens) + len(self.tokens)

    @property
    def lag(self) -> int:
        """The tokens that the guesser would have to read before its next guess."""
        return self.length - self.history.kv.computed

    def question(self) -> Question:
        history = self.history
        assert history.draws is not None
        draw = history.draws.after(self.tokens)
        return Question(
            history.kv, history.tokens, self.tokens, Draw(draw.sampler, draw.adjustments, self._masks[-1])
        )

    def extend(self, least_chance: float, least_reach: float) -> None:
        """Add the guesses that cost nothing, for as long as they are good enough."""
        while (free := self._free) and free.chance >= least_chance and self.reach * free.chance > least_reach:
            if free.chance < SURE and not self.unsure_left:
                return
            self.unsure_left -= free.chance < SURE
            self._push(free)

    def offer(self, token: int, source: Source, odds: Odds, *other_odds: Odds) -> None:
        """Add the guesser's token, unless a free one is likelier."""
        self._bets += [(len(self.tokens), token, each) for each in (odds, *other_odds)]
        self.unsure_left -= 1
        free = self._free
        self._push(free if free and free.chance > odds.chance else Guess(token, odds.chance, source))

    def seconds_guess(self, token: int) -> bool:
        """Whether the free guess for the next position is `token`."""
        return self._free is not None and self._free.token == token

    def propose(self, count: int) -> Proposal:
        """Put the first `count` tokens forward, and drop the rest."""
        if self._guide:
            self._guide.keep_guesses(count)
        del self.tokens[count:]
        masks, sources = self._masks[1 : count + 1], self._sources[:count]
        return Proposal(tuple(self.tokens), tuple(masks), tuple(sources), self.history.lookahead.k)

    def learn(self, standing: Sequence[int]) -> None:
        """`standing` are the accepted tokens, and the target's own after them."""
        for position, token, odds in self._bets:
            if position < len(standing):
                odds.record(token == standing[position])
        if self.tokens and standing:
            self.history.lookahead.observe_step(len(self.tokens), len(standing) - 1)

    def _push(self, guess: Guess) -> None:
        token, guide = guess.token, self._guide
        # A token that ends the answer needs no logits after it, so the target may as well draw it.
        if token in self.history.terms.stop_tokens or (guide and not guide.guess(token)):
            self.room, self._free = 0, None
            return
        self.room -= 1
        self.reach *= guess.chance
        self.tokens.append(token)
        self._sources.append(guess.source)
        self.reaches.append(self.reach)
        self._masks.append(guide.mask_after_guesses() if guide else None)
        self._match = self.history.lookup.follow(self._match, self.tokens)
        self._look_ahead()

    def _look_ahead(self) -> None:
        self._free, guide, history = None, self._guide, self.history
        if self.room <= 0:
            return
        if guide and (forced := guide.forced_token()) is not None:
            odds = history.forced_odds if self._forces_more(guide, forced) else history.last_forced_odds
            self._bets.append((len(self.tokens), forced, odds))
            self._free = Guess(forced, odds.chance, "grammar")
        elif self._match[1]:
            token, chance = history.lookup.guess(self._match, self.tokens)
            if (mask := self._masks[-1]) is None or allows(mask, token):
                self._free = Guess(token, chance, "lookup")

    def _forces_more(self, guide: Guide, token: int) -> bool:
        more = guide.guess(token) and guide.forced_token() is not None
        guide.keep_guesses(len(self.tokens))
        return more
