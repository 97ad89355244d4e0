"""From a request's sampling to the draws that a back end makes."""

import copy
import itertools
import sys
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from shohin.kernels.batch import Adjustments, Draw, Sampler
from shohin.sampling import Sampling

GREEDY = Draw(Sampler())

# Kernels work in float32. Values below these change no outcome, and could overflow or round to zero.
_LEAST_TEMPERATURE = 1e-6
_LEAST_TOP_P = 1e-9
_LEAST_REPETITION_PENALTY = 1e-20

_SEED_STRIDE = 0xD1B54A32D192ED03  # far apart, so that one seed's second choice is not the next one's first


def make_sampler(sampling: Sampling, seed: int, choice: int, vocab_size: int) -> Sampler:
    if sampling.temperature < _LEAST_TEMPERATURE:
        return GREEDY.sampler
    return Sampler(
        temperature=sampling.temperature,
        top_k=sampling.top_k if 0 < sampling.top_k < vocab_size else 0,
        top_p=max(sampling.top_p, _LEAST_TOP_P),
        min_p=sampling.min_p,
        seed=(seed + choice * _SEED_STRIDE) % 2**64,
    )


class Draws:
    """One sequence's next draw. A token changes its own entry, and that of the one that leaves the window."""

    def __init__(self, sampling: Sampling, bias: Mapping[int, float], prompt: Sequence[int]) -> None:
        """This one is for a request's choices to `fork`, so that they share the work and what they can."""
        self._sampling = sampling
        self._bias = bias
        self._divisor = max(sampling.repetition_penalty, _LEAST_REPETITION_PENALTY)
        last_n = sampling.repeat_last_n
        self._window = sys.maxsize if last_n is None or last_n < 0 else last_n
        has_penalty = self._divisor != 1 or sampling.presence_penalty or sampling.frequency_penalty
        self._penalised = bool(has_penalty and self._window)

        # Without a window, the prompt counts only for the repetition penalty, and then for good.
        self._repeated = set(prompt) if last_n is None and self._divisor != 1 else set()
        self._history = list(prompt[-self._window :]) if last_n and self._penalised else []
        self._uses = Counter(self._history)

        tokens = [*self._repeated, *((self._uses.keys() | bias.keys()) - self._repeated)]
        self._first_slots = {token: slot for slot, token in enumerate(tokens)}
        self._later_slots: dict[int, int] = {}
        self._tokens = np.array(tokens, np.int32)
        self._divisors = np.full(len(tokens), self._divisor, np.float32)
        self._shifts = np.zeros(len(tokens), np.float32)
        for token in self._uses.keys() | bias.keys():
            slot = self._first_slots[token]
            self._divisors[slot], self._shifts[slot] = self._entry(token, self._uses[token])
        self.next = Draw(GREEDY.sampler, self._adjustments() if tokens else None)

    def __len__(self) -> int:
        """How many logits it adjusts."""
        return len(self._first_slots) + len(self._later_slots)

    def fork(self, sampler: Sampler) -> "Draws":
        own = copy.copy(self)
        if self._penalised:
            own._history, own._uses, own._later_slots = self._history.copy(), self._uses.copy(), {}
            own._tokens = self._tokens.copy()
            own._divisors, own._shifts = self._divisors.copy(), self._shifts.copy()
        own.next = Draw(sampler, own._adjustments() if len(own) else None)
        return own

    def record(self, token: int) -> None:
        """Count a generated token. This writes to the arrays of earlier draws, which must be done with."""
        if not self._penalised:
            return
        if (slot := self._slot(token)) < 0:
            slot = self._later_slots[token] = len(self)
        if slot == len(self._tokens):
            size = 2 * slot + 64
            self._tokens = np.resize(self._tokens, size)
            self._divisors = np.resize(self._divisors, size)
            self._shifts = np.resize(self._shifts, size)
        self._tokens[slot] = token
        for changed, uses in self._uses_after((token,)).items():
            self._uses[changed], slot = uses, self._slot(changed)
            self._divisors[slot], self._shifts[slot] = self._entry(changed, uses)
        self._history.append(token)
        self.next = Draw(self.next.sampler, self._adjustments())

    def after(self, drafted: Sequence[int]) -> Draw:
        """The draw that would be next once `drafted` were recorded. It has arrays of its own."""
        if not (drafted and self._penalised):
            return self.next
        changes, now = self._uses_after(drafted), self._adjustments()
        slots = {token: slot for token in changes if (slot := self._slot(token)) >= 0}
        unseen = [token for token in changes if token not in slots]
        slots.update(zip(unseen, itertools.count(len(self))))
        room = np.zeros(len(unseen), np.float32)
        tokens = np.concatenate([now.tokens, np.array(unseen, np.int32)])
        divisors, shifts = np.concatenate([now.divisors, room]), np.concatenate([now.shifts, room])
        for token, slot in slots.items():
            divisors[slot], shifts[slot] = self._entry(token, changes[token])
        return Draw(self.next.sampler, Adjustments(tokens, divisors, shifts))

    def _slot(self, token: int) -> int:
        return self._first_slots.get(token, self._later_slots.get(token, -1))

    def _uses_after(self, added: Sequence[int]) -> dict[int, int]:
        """How often the window would hold each token that `added` brings in or pushes out."""
        uses: dict[int, int] = {}
        known = len(self._history)
        for position, token in enumerate(added, known):
            uses[token] = uses.get(token, self._uses[token]) + 1
            if (oldest := position - self._window) >= 0:
                leaving = self._history[oldest] if oldest < known else added[oldest - known]
                uses[leaving] = uses.get(leaving, self._uses[leaving]) - 1
        return uses

    def _entry(self, token: int, uses: int) -> tuple[float, float]:
        """A token's divisor and shift."""
        divisor = self._divisor if uses or token in self._repeated else 1
        penalty = self._sampling.presence_penalty * (uses > 0) + self._sampling.frequency_penalty * uses
        return divisor, self._bias.get(token, 0) - penalty

    def _adjustments(self) -> Adjustments:
        count = len(self)
        return Adjustments(self._tokens[:count], self._divisors[:count], self._shifts[:count])
