"""How many tokens it takes to finish, after each token that could come next."""

import threading
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from shohin.grammar.budget import TooComplex, budget, spend
from shohin.grammar.expressions import Rule, lowest_byte
from shohin.grammar.parser import Parser, State
from shohin.grammar.shortest import spell
from shohin.grammar.slack import find_slack
from shohin.grammar.vocabulary import GrammarVocabulary, Mask

NEVER = 2**30  # the cost of an ending that does not exist or that the vocabulary cannot spell

_MASK_WORK = 1_000_000  # counted as if nothing were cached, so that one mask always passes it or never does
_MAX_STEPS = 4_000_000  # really spent; this stops the searches inside a pattern, which that count cannot see
_MAX_REMEMBERED = 10_000  # the collector goes through all that is kept, and holds the GIL meanwhile
_MAX_COST_TABLES = 4
_UNKNOWN = -1

_Place = TypeVar("_Place")
_Costs = NDArray[np.int32]
_Suffixes = dict[int, tuple[int, int]]  # (a suffix's id, the byte before it) to an id and a cost


class Closer(ABC, Generic[_Place]):
    """Shared by the sequences that use one language, on any thread.

    A place's cost is the fewest tokens that spell its ending. The first of those tokens leads to a place
    that costs one less, so a sequence that can afford its place always has a token to go on with.
    """

    start: _Place
    fewest_tokens: int
    slack: float  # no cost exceeds this plus the `weights` of the tokens so far
    weights: _Costs

    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._peaks: dict[_Place, int] = {}
        self._recent: OrderedDict[_Place, _Costs] = OrderedDict()
        self.weights = np.zeros(vocabulary.size, np.int32)

    @abstractmethod
    def advance(self, place: _Place, token: int) -> _Place: ...

    def affordable(self, place: _Place, allowed: Mask, tokens_left: int) -> Mask | None:
        """Those of `allowed`, the place's mask, that leave an ending within reach; None if all do."""
        with self._lock, budget(_MAX_STEPS):
            if self._peaks.get(place, NEVER) < tokens_left:
                return None
            tokens = self._vocabulary.tokens_in(allowed)
            if place not in self._recent:
                self._recent[place] = self._costs_after(place, tokens)
                if len(self._recent) > _MAX_COST_TABLES:
                    self._recent.popitem(last=False)
            self._recent.move_to_end(place)
            if len(self._peaks) > _MAX_REMEMBERED:
                self._peaks.clear()
            self._peaks[place] = int(self._recent[place].max(initial=-1))
            if self._peaks[place] < tokens_left:
                return None
            kept = np.zeros(self._vocabulary.size, np.bool_)
            kept[tokens] = self._recent[place] < tokens_left
            return self._vocabulary.pack(kept)

    @abstractmethod
    def _costs_after(self, place: _Place, tokens: NDArray[np.intp]) -> _Costs: ...


class ChoiceCloser(Closer[bytes]):
    """A place is the text so far, and its ending is the rest of whichever choice takes the fewest tokens."""

    def __init__(self, choices: Iterable[str], vocabulary: GrammarVocabulary) -> None:
        super().__init__(vocabulary)
        self._choices = sorted({choice.encode() for choice in choices})
        with budget(_MAX_STEPS):
            self._costs = [_suffix_costs(choice, vocabulary, {}) for choice in self._choices]
        self.start = b""
        self.fewest_tokens = min(costs[0] for costs in self._costs)
        self.slack = max(map(max, self._costs))

    def advance(self, place: bytes, token: int) -> bytes:
        return place + self._vocabulary.texts[token]

    def _costs_after(self, place: bytes, tokens: NDArray[np.intp]) -> _Costs:
        vocabulary, start = self._vocabulary, len(place)
        fewest: dict[bytes, int] = {}
        for index in range(bisect_left(self._choices, place), bisect_left(self._choices, place + b"\xff")):
            choice, costs = self._choices[index], self._costs[index]
            for end in vocabulary.token_ends(choice, start):
                fewest[choice[start:end]] = min(costs[end], fewest.get(choice[start:end], NEVER))
        return np.array([fewest[vocabulary.texts[token]] for token in tokens.tolist()], np.int32)


class GrammarCloser(Closer[State]):
    """A place is a state of the parser, and its ending is the shortest in bytes."""

    def __init__(self, start: Rule, vocabulary: GrammarVocabulary) -> None:
        super().__init__(vocabulary)
        self._parser = Parser(start)
        self._costs: dict[State, int] = {}
        self._suffixes: _Suffixes = {}
        self.start = self._parser.start
        self.fewest_tokens = self._cost(self.start)
        slack = find_slack(start)
        if any(slack.weights):
            data, offsets = vocabulary.flat
            totals = np.concatenate([[0], np.array(slack.weights, np.int64)[data].cumsum()])
            self.weights = np.diff(totals[offsets]).clip(max=NEVER).astype(np.int32)
        self.slack = slack.fixed + int(self.weights.max())

    def advance(self, place: State, token: int) -> State:
        with self._lock, budget(_MAX_STEPS):
            if max(len(self._parser), len(self._suffixes) // 32) > _MAX_REMEMBERED:
                self._parser.forget()
                for cache in (self._costs, self._suffixes, self._peaks):
                    cache.clear()
            return self._parser.feed(place, self._vocabulary.texts[token])

    def _costs_after(self, place: State, tokens: NDArray[np.intp]) -> _Costs:
        walk = _Walk(self._parser, place)
        costs = np.full(self._vocabulary.size, _UNKNOWN, np.int32)
        for token, ending in self._listed_endings(place, walk).items():
            walk.charge(len(ending) // 8)
            costs[token] = _suffix_costs(spell(ending), self._vocabulary, self._suffixes)[0]
        others = tokens[costs[tokens] == _UNKNOWN]
        reached = walk.through(others, self._vocabulary)
        of_states = np.zeros(len(walk.states), np.int32)
        for index in np.flatnonzero(np.bincount(reached)).tolist():
            walk.charge(len(walk.states[index].ending or b"") // 8)
            of_states[index] = self._cost(walk.states[index])
        costs[others] = of_states[reached]
        return costs[tokens]

    def _listed_endings(self, place: State, walk: "_Walk") -> dict[int, bytes]:
        """For the tokens that stay inside fixed texts. A long enum would need a state for each."""
        texts, endings = set(), dict[bytes, bytes]()
        for text, ending in place.listed():
            if not text:
                return {}
            texts.add(text)
            for end in self._vocabulary.token_ends(text, 0):
                other, rest = endings.get(text[:end]), ending[end:]
                if other is None or (len(rest), rest) < (len(other), other):
                    endings[text[:end]] = rest
        walk.charge(4 * len(texts))
        return {
            self._vocabulary.tokens[text]: ending
            for text, ending in endings.items()
            if texts.isdisjoint(text[:end] for end in range(1, len(text)))
        }

    def _cost(self, state: State) -> int:
        if state.ending is None:
            return NEVER
        if state not in self._costs:
            self._costs[state] = _suffix_costs(state.ending, self._vocabulary, self._suffixes)[0]
        return self._costs[state]


class _Walk:
    """The states that one mask's tokens lead to, and the work of finding them."""

    def __init__(self, parser: Parser, start: State) -> None:
        self.states = [start]
        self._parser = parser
        self._indices = {start: 0}
        self._table = np.full((16, 256), _UNKNOWN, np.int32)
        self._work = 0

    def through(self, tokens: NDArray[np.intp], vocabulary: GrammarVocabulary) -> NDArray[np.int32]:
        """The index of the state after each token, found for all of them at once, a byte at a time."""
        data, offsets = vocabulary.flat
        lengths = offsets[tokens + 1] - offsets[tokens]
        order = np.argsort(-lengths.astype(np.int16), kind="stable")
        starts = offsets[tokens[order]]
        current = np.zeros(len(tokens), np.int32)
        for depth, count in enumerate((len(tokens) - np.bincount(lengths).cumsum())[:-1].tolist()):
            cells = current[:count] << 8 | data[depth:].take(starts[:count])
            following = self._table.take(cells)
            if following.min() == _UNKNOWN:
                for cell in np.flatnonzero(np.bincount(cells[following == _UNKNOWN])).tolist():
                    if self._table.item(cell) == _UNKNOWN:
                        self._fill(cell >> 8, cell & 255)
                following = self._table.take(cells)
            current[:count] = following
        reached = np.empty_like(current)
        reached[order] = current
        return reached

    def charge(self, work: int) -> None:
        self._work += work
        if self._work > _MASK_WORK:
            raise TooComplex("ending it in time takes too much work; raise max_tokens")

    def _fill(self, index: int, byte: int) -> None:
        spend(8)
        state = self.states[index]
        alike = next((each for each in state.byte_classes if each >> byte & 1), 1 << byte)
        following, work = self._parser.step(state, lowest_byte(alike))
        self.charge(work)
        if following not in self._indices:
            if len(self.states) == len(self._table):
                self._table = np.concatenate([self._table, np.full_like(self._table, _UNKNOWN)])
            self._indices[following] = len(self.states)
            self.states.append(following)
        if alike == 1 << byte:
            self._table[index, byte] = self._indices[following]
        else:
            bits = np.unpackbits(np.frombuffer(alike.to_bytes(32, "little"), np.uint8), bitorder="little")
            self._table[index, bits.view(np.bool_)] = self._indices[following]


def _suffix_costs(text: bytes, vocabulary: GrammarVocabulary, known: _Suffixes) -> list[int]:
    """For each offset, the fewest tokens that spell the rest. Endings share most of their suffixes."""
    spend(len(text) // 8)
    costs = [0] * (len(text) + 1)
    suffix = 0
    for start in reversed(range(len(text))):
        key = suffix << 8 | text[start]
        if key not in known:
            cost = NEVER
            for end in vocabulary.token_ends(text, start):
                if costs[end] < cost:
                    cost = costs[end] + 1
            known[key] = len(known) + 1, cost
        suffix, costs[start] = known[key]
    return costs
