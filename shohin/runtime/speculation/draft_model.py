"""The draft model's guesses, and the keys and values that it keeps for them."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from shohin.kernels.backend import Executor
from shohin.kernels.batch import Adjustments, Draw, Span, mask_words
from shohin.kernels.kv import PENDING_TOKENS
from shohin.kernels.weights import Floats
from shohin.runtime.checkpoints import open_pool
from shohin.runtime.pages import PageTable
from shohin.runtime.plan import Clock
from shohin.runtime.sizing import Capacity
from shohin.runtime.speculation.costs import StepCosts

_NEGLIGIBLE = 7.0  # a logit this far below another adds nothing to their sum


class DraftKv:
    """What the draft model has read of one sequence: its first `settled` tokens, and then `unsettled`."""

    def __init__(self, salt: Hashable, landmarks: Sequence[int] = ()) -> None:
        self.table = PageTable(salt, landmarks=landmarks)
        self.settled = 0
        self.unsettled: list[int] = []

    @property
    def computed(self) -> int:
        return self.settled + len(self.unsettled)

    def settle(self, tokens: Sequence[int]) -> None:
        """Forget what the target has rejected. The last token is always read again, for its logits."""
        for read, real in zip(self.unsettled, tokens[self.settled : -1], strict=False):
            if read != real:
                break
            self.settled += 1
        self.unsettled.clear()


class Question(NamedTuple):
    """What follows `tokens` and then `drafted`? Between two calls of `kv.settle`, `drafted` only grows."""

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


class DraftModel:
    """A sequence holds its pages until it ends or others need the room. Full ones then stay as a cache."""

    def __init__(
        self, executor: Executor, vocab_size: int, capacity: Capacity, target_vocab: int, clock: Clock
    ) -> None:
        self.context = capacity.context
        self.step_tokens = capacity.limits.tokens
        self.costs = StepCosts()
        self._executor = executor
        self._clock = clock
        self._vocab_size = vocab_size
        self._target_vocab = target_vocab
        self._pool = open_pool(capacity.kv_bytes, capacity.kv_shape)
        self._holders: OrderedDict[DraftKv, None] = OrderedDict()  # least recently used first

    def seconds(self, tokens: int) -> float:
        """How long it should take to read this many tokens."""
        steps, rest = divmod(tokens, self.step_tokens)
        whole = steps and steps * self.costs.seconds(self.step_tokens)
        return whole + (rest and self.costs.seconds(rest))

    def recall(self, kv: DraftKv, tokens: Sequence[int]) -> None:
        """Bring `kv` into line with `tokens`, and take whatever the cache has of them."""
        kv.settle(tokens)
        self._pool.seal(kv.table, tokens, kv.settled)
        kv.settled = max(kv.settled, self._pool.reuse(kv.table, tokens, len(tokens) - 1))
        self._holders[kv] = None
        self._holders.move_to_end(kv)
        if not kv.table.pages:
            del self._holders[kv]

    def forget(self, kv: DraftKv) -> None:
        self._holders.pop(kv, None)
        self._pool.release(kv.table)
        kv.settled, kv.unsettled = 0, []

    def answer(self, questions: Sequence[Question]) -> list[Answer | None]:
        """One step for all. There is no answer where the pool is full, or more remains to be read."""
        started = self._clock()
        answers: list[Answer | None] = [None] * len(questions)
        spans, answered, budget = [], [], self.step_tokens
        busy = {question.kv for question in questions}
        roomy = [(index, each) for index, each in enumerate(questions) if self._make_room(each, busy)]
        if self._pool.allocator.moves:
            self._executor.move_pages(self._pool.take_moves(kv.table for kv in self._holders))
        for index, question in sorted(roomy, key=lambda each: each[1].lag):
            if budget and (span := self._read(question, budget)).tokens:
                spans.append(span)
                budget -= len(span.tokens)
                if span.draws:
                    answered.append((index, span.draws[0]))
        if not spans:
            return answers
        for row, (token, (index, draw)) in enumerate(zip(self._executor.run(spans), answered, strict=True)):
            if 0 <= token < self._target_vocab:
                answers[index] = Answer(token, _confidence(self._executor.logits(row), token, draw))
        self.costs.observe(self.step_tokens - budget, self._clock() - started)
        return answers

    def audit(self) -> None:
        self._pool.audit(kv.table for kv in self._holders)

    def _make_room(self, question: Question, busy: set[DraftKv]) -> bool:
        while not self._pool.grow(question.kv.table, question.length):
            if (oldest := next((kv for kv in self._holders if kv not in busy), None)) is None:
                return False
            self.forget(oldest)
        self._holders[question.kv] = None
        return True

    def _read(self, question: Question, budget: int) -> Span:
        kv, tokens, drafted, draw = question
        start = kv.computed
        # The last token is not committed, since `settle` may have it read again.
        if slot := self._pool.commit(kv.table, min(start + budget, len(tokens) - 1)):
            budget = min(budget, slot.commits + PENDING_TOKENS - start)
        draws = [self._fit(draw)] if question.lag <= budget else []
        read = [*tokens[start : start + budget], *drafted[max(0, start - len(tokens)) :]][:budget]
        kv.unsettled += read
        if self._vocab_size < self._target_vocab:  # a prompt of ids may hold the target's padding
            read = [token if token < self._vocab_size else 0 for token in read]
        return Span(read, start, kv.table.references, draws, slot)

    def _fit(self, draw: Draw) -> Draw:
        """The same draw, for a vocabulary that may be padded to another size."""
        if self._vocab_size == self._target_vocab:
            return draw
        mask, adjustments = draw.mask, draw.adjustments
        if mask is not None:
            words = mask_words(self._vocab_size)
            mask = np.pad(mask[:words], (0, max(0, words - len(mask))))
        if adjustments is not None:
            known = adjustments.tokens < self._vocab_size
            adjustments = Adjustments(
                adjustments.tokens[known], adjustments.divisors[known], adjustments.shifts[known]
            )
        return Draw(draw.sampler, adjustments, mask)


def _confidence(logits: Floats, token: int, draw: Draw) -> float:
    rivals = np.flatnonzero(logits > logits[token] - _NEGLIGIBLE)
    if draw.mask is not None:
        rivals = rivals[draw.mask[rivals >> 5] >> (rivals & 31) & 1 == 1]
    mass = float(np.exp(np.minimum(logits[rivals] - logits[token], _NEGLIGIBLE)).sum())
    return 1 / mass
