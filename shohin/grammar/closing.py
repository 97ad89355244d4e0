"""How many tokens it takes to finish, after each token that could come next."""

import threading
from collections import OrderedDict

import numpy as np
from numpy.typing import NDArray

from shohin.grammar.budget import TooComplex, budget, spend
from shohin.grammar.expressions import Rule, lowest_byte
from shohin.grammar.parser import Parser, State
from shohin.grammar.slack import find_slack
from shohin.grammar.vocabulary import Mask, Vocabulary

NEVER = 2**30  # the cost of an ending that does not exist or that the vocabulary cannot spell

_TOKEN_STEPS = 2_000_000
_MASK_STEPS = 1_000_000
_MAX_REMEMBERED = 30_000
_MAX_COST_TABLES = 4
_UNKNOWN = -1


class Closer:
    """Shared by the sequences that use one grammar, on any thread.

    A state's cost is the fewest tokens that spell its shortest ending. The first of those tokens leads to
    a state that costs one less, so a sequence that can afford its state always has a token to go on with.
    """

    def __init__(self, start: Rule, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._parser = Parser(start)
        self._forget()
        self.start = self._parser.start
        self.fewest_tokens = self._cost(self.start)
        slack = find_slack(start)
        self.weights = self._token_weights(slack.weights)
        self.slack = slack.fixed + int(self.weights.max())

    def advance(self, state: State, token: int) -> State:
        with self._lock, budget(_TOKEN_STEPS):
            if max(len(self._parser), len(self._states), len(self._suffixes) // 8) > _MAX_REMEMBERED:
                self._forget()
            return self._parser.feed(state, self._vocabulary.texts[token])

    def affordable(self, state: State, allowed: Mask, tokens_left: int) -> Mask | None:
        """Those of `allowed`, the state's mask, that leave an ending within reach; None if all do."""
        with self._lock:
            if self._peaks.get(state, NEVER) < tokens_left:
                return None
            tokens = self._vocabulary.tokens_in(allowed)
            try:
                with budget(_MASK_STEPS):
                    costs = self._costs_after(state, tokens)
            except TooComplex:
                return self._vocabulary.mask_of(self._next_in_ending(state))
            if self._peaks[state] < tokens_left:
                return None
            kept = np.zeros(self._vocabulary.size, np.bool_)
            kept[tokens] = costs < tokens_left
            return self._vocabulary.pack(kept)

    def _forget(self) -> None:
        self._parser.forget()
        self._states: list[State] = []
        self._indices: dict[State, int] = {}
        self._table = np.full((16, 256), _UNKNOWN, np.int32)
        self._costs: dict[State, int] = {}
        self._peaks: dict[State, int] = {}
        self._recent: OrderedDict[State, NDArray[np.int32]] = OrderedDict()
        self._suffixes: dict[int, tuple[int, int]] = {}  # (suffix's id, byte before it) to id and cost

    def _token_weights(self, byte_weights: tuple[int, ...]) -> NDArray[np.int32]:
        data, offsets = self._vocabulary.flat
        if not any(byte_weights):
            return np.zeros(self._vocabulary.size, np.int32)
        totals = np.concatenate([[0], np.array(byte_weights, np.int64)[data].cumsum()])
        weights: NDArray[np.int32] = np.diff(totals[offsets]).clip(max=NEVER).astype(np.int32)
        return weights

    def _costs_after(self, state: State, tokens: NDArray[np.intp]) -> NDArray[np.int32]:
        if state not in self._recent:
            reached = self._walk(state, tokens)
            costs = np.zeros(len(self._states), np.int32)
            for index in np.flatnonzero(np.bincount(reached)).tolist():
                costs[index] = self._cost(self._states[index])
            self._recent[state] = costs[reached]
            self._peaks[state] = int(self._recent[state].max(initial=-1))
            if len(self._recent) > _MAX_COST_TABLES:
                self._recent.popitem(last=False)
        self._recent.move_to_end(state)
        return self._recent[state]

    def _walk(self, state: State, tokens: NDArray[np.intp]) -> NDArray[np.int32]:
        """The index of the state after each token, found for all of them at once, a byte at a time."""
        data, offsets = self._vocabulary.flat
        lengths = offsets[tokens + 1] - offsets[tokens]
        order = np.argsort(-lengths.astype(np.int16), kind="stable")
        starts = offsets[tokens[order]]
        current = np.full(len(tokens), self._index(state), np.int32)
        for depth, count in enumerate((len(tokens) - np.bincount(lengths).cumsum())[:-1].tolist()):
            cells = current[:count] << 8 | data[depth:].take(starts[:count])
            following = self._table.take(cells)
            if following.min() == _UNKNOWN:
                for cell in np.unique(cells[following == _UNKNOWN]).tolist():
                    self._fill(cell >> 8, cell & 255)
                following = self._table.take(cells)
            current[:count] = following
        reached = np.empty_like(current)
        reached[order] = current
        return reached

    def _fill(self, index: int, byte: int) -> None:
        if self._table[index, byte] != _UNKNOWN:
            return
        spend(8)
        state = self._states[index]
        alike = next((each for each in state.byte_classes if each >> byte & 1), 1 << byte)
        following = self._index(self._parser.step(state, lowest_byte(alike)))
        bits = np.unpackbits(np.frombuffer(alike.to_bytes(32, "little"), np.uint8), bitorder="little")
        self._table[index, bits.view(np.bool_)] = following

    def _index(self, state: State) -> int:
        if state not in self._indices:
            if len(self._states) == len(self._table):
                self._table = np.concatenate([self._table, np.full_like(self._table, _UNKNOWN)])
            self._indices[state] = len(self._states)
            self._states.append(state)
        return self._indices[state]

    def _cost(self, state: State) -> int:
        if state not in self._costs:
            self._costs[state] = NEVER if state.ending is None else self._suffix_costs(state.ending)[0]
        return self._costs[state]

    def _suffix_costs(self, text: bytes) -> list[int]:
        """For each offset, the fewest tokens that spell the rest. Endings share most of their suffixes."""
        spend(len(text) // 8)
        tokens, longest = self._vocabulary.tokens, self._vocabulary.longest
        costs = [0] * (len(text) + 1)
        suffix = 0
        for start in reversed(range(len(text))):
            key = suffix << 8 | text[start]
            if key not in self._suffixes:
                ends = range(start + 1, min(start + longest.get(text[start : start + 2], 1), len(text)) + 1)
                cost = min((costs[end] + 1 for end in ends if text[start:end] in tokens), default=NEVER)
                self._suffixes[key] = len(self._suffixes) + 1, min(cost, NEVER)
            suffix, costs[start] = self._suffixes[key]
        return costs

    def _next_in_ending(self, state: State) -> list[int]:
        text, tokens = state.ending or b"", self._vocabulary.tokens
        costs = self._suffix_costs(text)
        ends = range(1, min(self._vocabulary.longest.get(text[:2], 1), len(text)) + 1)
        return [tokens[text[:end]] for end in ends if costs[end] < costs[0] and text[:end] in tokens]
