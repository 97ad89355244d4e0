"""A network that guesses the target's tokens, and the pool of keys and values that it keeps for them."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Collection, Hashable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from shohin.kernels.backend import Executor
from shohin.kernels.batch import Adjustments, Draw, mask_words
from shohin.kernels.weights import Floats
from shohin.runtime.checkpoints import open_pool
from shohin.runtime.gallery import Gallery
from shohin.runtime.pages import PageTable
from shohin.runtime.plan import Clock, Source
from shohin.runtime.sizing import Capacity
from shohin.runtime.speculation.costs import StepCosts

_NEGLIGIBLE = 7.0  # a logit this far below another adds nothing to their sum


class DraftKv:
    """What a guesser has read of one sequence: its first `settled` tokens, and then `unsettled`."""

    def __init__(self, salt: Hashable, landmarks: Sequence[int] = ()) -> None:
        self.table = PageTable(salt, landmarks=landmarks)
        self.settled = 0
        self.unsettled: list[int] = []

    @property
    def computed(self) -> int:
        return self.settled + len(self.unsettled)


class Question(NamedTuple):
    """What follows `tokens` and then `drafted`? Between two calls of `recall`, `drafted` only grows."""

    kv: DraftKv
    tokens: Sequence[int]
    drafted: Sequence[int]
    draw: Draw

    @property
    def length(self) -> int:
        return len(self.tokens) + len(self.drafted)

    @property
    def lag(self) -> int:
        return self.length - self.kv.computed


class Answer(NamedTuple):
    token: int
    confidence: float  # its probability among the tokens that the mask allows


class Reading(NamedTuple):
    """The target's hidden states for some of a sequence's `tokens`, from `start` on."""

    kv: DraftKv
    tokens: Sequence[int]
    start: int
    hidden: Floats
    gallery: Gallery | None = None


class Guesser(ABC):
    """A sequence holds its pages until it ends or others need the room. Full ones then stay as a cache."""

    source: ClassVar[Source]

    def __init__(self, executor: Executor, capacity: Capacity, clock: Clock) -> None:
        self.step_tokens = capacity.limits.tokens
        self.costs = StepCosts()
        self._executor, self._clock = executor, clock
        self._pool = open_pool(capacity.kv_bytes, capacity.kv_shape)
        self._holders: OrderedDict[DraftKv, None] = OrderedDict()  # least recently used first

    @abstractmethod
    def follow(self, readings: Sequence[Reading]) -> None:
        """Take in what the target's last step has left."""

    @abstractmethod
    def recall(self, kv: DraftKv, tokens: Sequence[int]) -> None:
        """Get ready for a new draft after `tokens`."""

    @abstractmethod
    def can_answer(self, kv: DraftKv, length: int) -> bool:
        """Whether it can guess what follows so many tokens, the drafted ones included."""

    @abstractmethod
    def answer(self, questions: Sequence[Question]) -> list[Answer | None]:
        """One round for all. There is no answer where the pool is full, or more remains to be read."""

    def seconds(self, tokens: int) -> float:
        """How long it should take to read this many tokens."""
        steps, rest = divmod(tokens, self.step_tokens)
        whole = steps and steps * self.costs.seconds(self.step_tokens)
        return whole + (rest and self.costs.seconds(rest))

    def forget(self, kv: DraftKv) -> None:
        self._holders.pop(kv, None)
        self._pool.release(kv.table)
        kv.settled, kv.unsettled = 0, []

    def audit(self) -> None:
        self._pool.audit(kv.table for kv in self._holders)

    def _touch(self, kv: DraftKv) -> None:
        self._holders.pop(kv, None)
        if kv.table.pages:
            self._holders[kv] = None

    def _make_room(self, kv: DraftKv, length: int, busy: Collection[DraftKv]) -> bool:
        while not self._pool.grow(kv.table, length):
            if (oldest := next((each for each in self._holders if each not in busy), None)) is None:
                return False
            self.forget(oldest)
        self._holders[kv] = None
        return True


def fit_draw(draw: Draw, vocab_size: int) -> Draw:
    """The same draw, for a vocabulary that is cut or padded to another size."""
    mask, adjustments = draw.mask, draw.adjustments
    if mask is not None and len(mask) != (words := mask_words(vocab_size)):
        mask = np.pad(mask[:words], (0, max(0, words - len(mask))))
    if adjustments is not None and not (known := adjustments.tokens < vocab_size).all():
        adjustments = Adjustments(
            adjustments.tokens[known], adjustments.divisors[known], adjustments.shifts[known]
        )
    return Draw(draw.sampler, adjustments, mask)


def confidence(logits: Floats, token: int, draw: Draw) -> float:
    rivals = np.flatnonzero(logits > logits[token] - _NEGLIGIBLE)
    if draw.mask is not None:
        rivals = rivals[draw.mask[rivals >> 5] >> (rivals & 31) & 1 == 1]
    mass = float(np.exp(np.minimum(logits[rivals] - logits[token], _NEGLIGIBLE)).sum())
    return 1 / mass
