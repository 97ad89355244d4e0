"""From a request's options to the draws that a back end makes."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from shohin.kernels.batch import Adjustments, Draw, Sampler
from shohin.runtime.options import GenerationOptions

GREEDY = Draw(Sampler())

# Kernels work in float32. Values below these change no outcome, and could overflow or round to zero.
_LEAST_TEMPERATURE = 1e-6
_LEAST_TOP_P = 1e-9
_LEAST_REPETITION_PENALTY = 1e-20

_SEED_STRIDE = 0xD1B54A32D192ED03  # far apart, so that one seed's second choice is not the next one's first


def make_sampler(options: GenerationOptions, seed: int, choice: int, vocab_size: int) -> Sampler:
    if options.temperature < _LEAST_TEMPERATURE:
        return GREEDY.sampler
    return Sampler(
        temperature=options.temperature,
        top_k=options.top_k if 0 < options.top_k < vocab_size else 0,
        top_p=max(options.top_p, _LEAST_TOP_P),
        min_p=options.min_p,
        seed=(seed + choice * _SEED_STRIDE) % 2**64,
    )


class Draws:
    """One sequence's next draw. Each token changes one entry of the penalties, whatever the length."""

    def __init__(self, sampler: Sampler, options: GenerationOptions, prompt: Sequence[int]) -> None:
        self._options = options
        self._bias = options.logit_bias or {}
        self._divisor = max(options.repetition_penalty, _LEAST_REPETITION_PENALTY)
        self._penalised = bool(self._divisor != 1 or options.presence_penalty or options.frequency_penalty)
        self._counts: Counter[int] = Counter()

        repeated = set(prompt) if self._divisor != 1 else set()
        tokens = [*repeated, *(self._bias.keys() - repeated)]
        self._slots = {token: slot for slot, token in enumerate(tokens)}
        self._tokens = np.array(tokens, np.int32)
        self._divisors = np.ones(len(tokens), np.float32)
        self._divisors[: len(repeated)] = self._divisor
        self._shifts = np.array([self._bias.get(token, 0) for token in tokens], np.float32)
        self.next = Draw(sampler, self._adjustments() if tokens else None)

    def record(self, token: int) -> None:
        """Count a generated token. This writes to the arrays of earlier draws, which must be done with."""
        if not self._penalised:
            return
        slot = self._slots.setdefault(token, len(self._slots))
        if slot == len(self._tokens):
            size = 2 * slot + 64
            self._tokens = np.resize(self._tokens, size)
            self._divisors = np.resize(self._divisors, size)
            self._shifts = np.resize(self._shifts, size)
        self._counts[token] += 1
        self._tokens[slot] = token
        self._divisors[slot] = self._divisor
        self._shifts[slot] = self._shift(token, self._counts[token])
        self.next = Draw(self.next.sampler, self._adjustments())

    def after(self, drafted: Sequence[int]) -> Draw:
        """The draw that would be next once `drafted` were recorded. It has arrays of its own."""
        if not (drafted and self._penalised):
            return self.next
        counts, now = Counter(drafted), self._adjustments()
        slots = {token: self._slots[token] for token in counts if token in self._slots}
        unseen = [token for token in counts if token not in slots]
        slots.update(zip(unseen, itertools.count(len(self._slots))))
        room = np.zeros(len(unseen), np.float32)
        tokens = np.concatenate([now.tokens, np.array(unseen, np.int32)])
        divisors, shifts = np.concatenate([now.divisors, room]), np.concatenate([now.shifts, room])
        for token, slot in slots.items():
            divisors[slot] = self._divisor
            shifts[slot] = self._shift(token, self._counts[token] + counts[token])
        return Draw(self.next.sampler, Adjustments(tokens, divisors, shifts))

    def _shift(self, token: int, uses: int) -> float:
        penalty = self._options.presence_penalty + self._options.frequency_penalty * uses
        return self._bias.get(token, 0) - penalty

    def _adjustments(self) -> Adjustments:
        count = len(self._slots)
        return Adjustments(self._tokens[:count], self._divisors[:count], self._shifts[:count])
