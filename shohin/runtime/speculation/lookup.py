"""Guessing that a text goes on as it did when its last few tokens came before."""

from collections.abc import Sequence
from itertools import count

from shohin.runtime.plan import NgramIndex
from shohin.runtime.speculation.odds import Odds

Match = tuple[int, int]  # the position of the token to copy, and how many tokens before it agree

NO_MATCH: Match = (0, 0)
_ORDERS = (1, 2, 4)
_PRIORS = (0.0, 0.15, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.9)  # by the length of the match
_LONGEST = len(_PRIORS) - 1


def index_prompt(prompt: Sequence[int]) -> NgramIndex:
    """Every n-gram that a token follows. The choices of a request share this."""
    index: NgramIndex = {}
    for order in _ORDERS:
        ngrams = zip(*(prompt[skipped:-1] for skipped in range(order)), strict=False)
        index.update(zip(ngrams, count(order)))
    return index


class Lookup:
    """Follows `tokens`, a prompt that its owner goes on to extend. Each token takes constant time.

    Every token shows whether the match before it was right, so the odds are learnt without drafting.
    """

    def __init__(self, tokens: list[int], prompt_length: int, prompt_index: NgramIndex) -> None:
        self._tokens = tokens
        self._prompt_index = prompt_index
        self._answer_index: NgramIndex = {}
        self._odds = [Odds(prior) for prior in _PRIORS]
        self._seen = prompt_length
        self._tail = tuple(tokens[max(0, prompt_length - _ORDERS[-1]) : prompt_length])
        self.match = self._search(self._tail, NO_MATCH)

    def catch_up(self) -> float:
        """Take in the new tokens, and return the chance that `match` names the next."""
        tokens, index, tail = self._tokens, self._answer_index, self._tail
        source, length = self.match
        for position in range(self._seen, len(tokens)):
            index[tail[-1:]] = index[tail[-2:]] = index[tail] = position  # one for each order
            token = tokens[position]
            tail = tail[-3:] + (token,)  # noqa: RUF005 - unpacking is slower, and every step pays for this
            right = length > 0 and tokens[source] == token
            if length:
                self._odds[length].record(right)
            source, length = self._search(tail, (source + 1, length + 1) if right else NO_MATCH)
        self._seen, self._tail, self.match = len(tokens), tail, (source, length)
        return self._odds[length].chance

    def guess(self, match: Match, drafted: Sequence[int]) -> tuple[int, float]:
        """The token that `match` names, which may itself be a drafted one, and its chance."""
        source, length = match
        beyond = source - self._seen
        return self._tokens[source] if beyond < 0 else drafted[beyond], self._odds[length].chance

    def follow(self, match: Match, drafted: Sequence[int]) -> Match:
        """The match after `drafted`, given the one before its last token."""
        source, length = match
        right = length > 0 and self.guess(match, drafted)[0] == drafted[-1]
        return self._search((*self._tail, *drafted), (source + 1, length + 1) if right else NO_MATCH)

    def _search(self, tail: tuple[int, ...], running: Match) -> Match:
        """A copy in progress stands, unless a longer n-gram has come before."""
        source, length = running
        for order in _ORDERS:
            if order > length:
                ngram = tail[-order:]
                if not (found := self._answer_index.get(ngram) or self._prompt_index.get(ngram)):
                    break
                source, length = found, len(ngram)
        return source, length if length < _LONGEST else _LONGEST
