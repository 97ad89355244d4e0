"""One sequence's draft for one step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from shohin.errors import RequestError
from shohin.grammar.vocabulary import allows
from shohin.kernels.batch import Draw, Span
from shohin.runtime.sequence import Sequence
from shohin.runtime.speculation.draft_model import Question
from shohin.runtime.speculation.history import History, Source
from shohin.runtime.speculation.odds import Odds

SURE = 0.7  # a free guess with this chance needs no second opinion, and the lookahead does not count it


class Guess(NamedTuple):
    token: int
    chance: float  # of being accepted, if all before it are
    source: Source


class Draft:
    """The sequence's matcher, if it has one, has consumed `tokens` too."""

    def __init__(self, sequence: Sequence, history: History, span: Span, longest: int, unsure: int) -> None:
        """At most `longest` tokens, of which at most `unsure` are doubtful or cost a round of the model."""
        self.sequence = sequence
        self.history = history
        self.tokens: list[int] = []
        self.sources: list[Source] = []
        self.reaches: list[float] = []
        self.reach = 1.0
        self.accepted = 0
        self.fault: BaseException | None = None  # of the matcher; the masker ends the request with it
        self.unsure_left = unsure
        self.room = min(longest, span.room, sequence.tokens_left - 1)  # the target adds a token of its own
        self._span = span
        self._draws: list[Draw] = [*span.draws]
        self._match = history.lookup.match
        self._free: Guess | None = None
        self._bets: list[tuple[int, int, Odds]] = []  # a position, a token, and the odds that it tests
        self._look_ahead()

    @property
    def question(self) -> Question:
        return Question(self.history.kv, self.sequence.tokens, self.tokens, self._draws[-1])

    def extend(self, least_chance: float, least_reach: float) -> None:
        """Add the guesses that cost nothing, for as long as they are good enough."""
        while (free := self._free) and free.chance >= least_chance and self.reach * free.chance > least_reach:
            if free.chance < SURE and not self.unsure_left:
                return
            self.unsure_left -= free.chance < SURE
            self._push(free)

    def offer(self, token: int, odds: Odds, *other_odds: Odds) -> None:
        """Add the draft model's guess, unless a free one is likelier."""
        self._bets += [(len(self.tokens), token, each) for each in (odds, *other_odds)]
        self.unsure_left -= 1
        free = self._free
        self._push(free if free and free.chance > odds.chance else Guess(token, odds.chance, "model"))

    def seconds_guess(self, token: int) -> bool:
        """Whether the free guess for the next position is `token`."""
        return self._free is not None and self._free.token == token

    def submit(self, count: int) -> None:
        """Put the first `count` tokens in the step, and drop the rest."""
        if matcher := self.sequence.matcher:
            with self._confined():
                matcher.rollback(len(self.tokens) - count)
        del self.tokens[count:], self.sources[count:]
        self._span.tokens = [*self._span.tokens, *self.tokens]
        self._span.draws = self._draws[: count + 1]

    def verify(self, drawn: list[int]) -> None:
        """Cut the target's tokens after the first that differs from the draft."""
        while self.accepted < len(self.tokens) and drawn[self.accepted] == self.tokens[self.accepted]:
            self.accepted += 1
        del drawn[self.accepted + 1 :]
        for position, token, odds in self._bets:
            if position < len(drawn):
                odds.record(token == drawn[position])
        if self.tokens:
            self.history.lookahead.observe_step(len(self.tokens), self.accepted)

    def _push(self, guess: Guess) -> None:
        token = guess.token
        # A token that ends the answer needs no logits after it, so the target may as well draw it.
        if token in self.sequence.stop_tokens or not self._consume(token):
            self.room, self._free = 0, None
            return
        self.room -= 1
        self.reach *= guess.chance
        self.tokens.append(token)
        self.sources.append(guess.source)
        self.reaches.append(self.reach)
        self._draws.append(self.sequence.next_draw(self.tokens))
        self._match = self.history.lookup.follow(self._match, self.tokens)
        self._look_ahead()

    def _consume(self, token: int) -> bool:
        if not (matcher := self.sequence.matcher):
            return True
        consumed = False
        with self._confined():
            if (consumed := matcher.consume(token)) and not matcher.is_complete:
                return True
        with self._confined():
            matcher.rollback(consumed)
        return False

    def _look_ahead(self) -> None:
        self._free = None
        if self.room <= 0:
            return
        if forced := self._forced():
            odds = self.history.forced_odds if self._forces_more(forced[0]) else self.history.last_forced_odds
            self._bets.append((len(self.tokens), forced[0], odds))
            self._free = Guess(forced[0], odds.chance, "grammar")
        elif self._match[1]:
            token, chance = self.history.lookup.guess(self._match, self.tokens)
            if (mask := self._draws[-1].mask) is None or allows(mask, token):
                self._free = Guess(token, chance, "lookup")

    def _forced(self) -> list[int]:
        """The next token of the text that the grammar forces, if there is any."""
        with self._confined():
            if matcher := self.sequence.matcher:
                return matcher.forced_tokens(1)
        return []

    def _forces_more(self, token: int) -> bool:
        if not (matcher := self.sequence.matcher) or not self._consume(token):
            return False
        more = self._forced()
        with self._confined():
            matcher.rollback(1)
        return bool(more)

    @contextmanager
    def _confined(self) -> Iterator[None]:
        """Keep what the matcher raises from the step, which other requests share."""
        try:
            yield
        except RequestError:
            pass  # the request fails only if the target comes this way too
        except BaseException as error:  # a panic in native code is not an Exception
            self.fault = self.fault or error
