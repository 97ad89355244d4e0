"""Guesses from a small model with the target's tokens."""

from collections.abc import Sequence

from shohin.kernels.backend import Executor
from shohin.kernels.batch import Span
from shohin.kernels.kv import PENDING_TOKENS
from shohin.runtime.plan import Clock
from shohin.runtime.sizing import Capacity
from shohin.runtime.speculation.guesser import (
    Answer,
    DraftKv,
    Guesser,
    Question,
    Reading,
    confidence,
    fit_draw,
)


class DraftModel(Guesser):
    source = "model"

    def __init__(
        self, executor: Executor, vocab_size: int, capacity: Capacity, target_vocab: int, clock: Clock
    ) -> None:
        super().__init__(executor, capacity, clock)
        self._context, self._vocab_size, self._target_vocab = capacity.context, vocab_size, target_vocab

    def follow(self, readings: Sequence[Reading]) -> None:
        """It needs only the tokens, and reads those when it is asked."""

    def recall(self, kv: DraftKv, tokens: Sequence[int]) -> None:
        """Forget what the target has rejected, and take whatever the cache has of the rest.

        The last token is always read again, for its logits.
        """
        for read, real in zip(kv.unsettled, tokens[kv.settled : -1], strict=False):
            if read != real:
                break
            kv.settled += 1
        kv.unsettled.clear()
        self._pool.seal(kv.table, tokens, kv.settled)
        kv.settled = max(kv.settled, self._pool.reuse(kv.table, tokens, len(tokens) - 1))
        self._touch(kv)

    def can_answer(self, kv: DraftKv, length: int) -> bool:
        return length <= self._context

    def answer(self, questions: Sequence[Question]) -> list[Answer | None]:
        started = self._clock()
        answers: list[Answer | None] = [None] * len(questions)
        spans, answered, budget = [], [], self.step_tokens
        busy = {question.kv for question in questions}
        roomy = [
            (at, each) for at, each in enumerate(questions) if self._make_room(each.kv, each.length, busy)
        ]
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
                answers[index] = Answer(token, confidence(self._executor.logits(row), token, draw))
        self.costs.observe(self.step_tokens - budget, self._clock() - started)
        return answers

    def _read(self, question: Question, budget: int) -> Span:
        kv, tokens, drafted, draw = question
        start = kv.computed
        # The last token is not committed, since `recall` may have it read again.
        if slot := self._pool.commit(kv.table, min(start + budget, len(tokens) - 1)):
            budget = min(budget, slot.commits + PENDING_TOKENS - start)
        draws = [fit_draw(draw, self._vocab_size)] if question.lag <= budget else []
        read = [*tokens[start : start + budget], *drafted[max(0, start - len(tokens)) :]][:budget]
        kv.unsettled += read
        if self._vocab_size < self._target_vocab:  # a prompt of ids may hold the target's padding
            read = [token if token < self._vocab_size else 0 for token in read]
        return Span(read, start, kv.table.references, draws, slot)
