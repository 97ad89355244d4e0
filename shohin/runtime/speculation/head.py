"""Guesses from the model's own draft head.

Its row at a position is made of the token there and the hidden state before it, so a page depends on no later
token. Within a draft that state is its own, and such a row is made again once the target has given its state.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import asdict, replace

from shohin.kernels.backend import Executor
from shohin.kernels.batch import Draw, Sampler, Span
from shohin.kernels.kv import PAGE_TOKENS
from shohin.kernels.layers import Norm
from shohin.kernels.weights import Floats
from shohin.models.draft_head import DraftHead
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

_RECENT_TOKENS = 4  # if so many in a row were likely ones, the text is probably in a language that they cover


@dataclass
class _Place:
    """Where the head stands in one sequence."""

    origin: int  # the first position that it has seen; its own positions count from there
    unread: Floats  # the target's state before each token, from the first that is not settled to the newest
    guessed: Floats | None = None  # its own state before the next token of the draft


class _ShiftedSampler(Sampler, frozen=True):
    """Has the target's noise, for positions that count from `origin`."""

    origin: int = 0

    def noise_key(self, position: int) -> int:
        return super().noise_key(self.origin + position)


class HeadGuesser(Guesser):
    """The target's hidden states are too large to keep, so it reads them a page at a time, asked or not."""

    source = "mtp"

    def __init__(
        self, head: DraftHead, whole: Executor, likely: Executor | None, capacity: Capacity, clock: Clock
    ) -> None:
        """The two executors share a pool, and differ only in their vocabulary."""
        super().__init__(whole, capacity, clock)
        self._likely, self._likely_tokens = likely, head.likely.vocab_size if head.likely else 0
        self._target_norm, self._own_norm = head.norms
        self._most_spans = capacity.limits.spans
        self._places: dict[DraftKv, _Place] = {}

    def follow(self, readings: Sequence[Reading]) -> None:
        due = []
        for reading in readings:
            kv, start, hidden = reading.kv, reading.start, reading.hidden
            place = self._place_for(reading)
            place.unread = np.concatenate([place.unread, _normalise(hidden, self._target_norm)])
            if kv.unsettled:  # it was asked, so its rows up to `start` are made of the target's states
                place.unread, kv.settled = place.unread[start + 1 - kv.settled :], start + 1
            place.guessed, kv.unsettled = None, []
            if start % PAGE_TOKENS + len(hidden) >= PAGE_TOKENS:
                due.append(reading)
        for reading in due:
            self._catch_up(reading)

    def recall(self, kv: DraftKv, tokens: Sequence[int]) -> None:
        kv.unsettled.clear()
        self._touch(kv)

    def can_answer(self, kv: DraftKv, length: int) -> bool:
        """Once free guesses get ahead of it, it lacks the hidden states to go on."""
        if (place := self._places.get(kv)) is None:
            return False
        return length == (kv.computed + 1 if kv.unsettled else kv.settled + len(place.unread))

    def answer(self, questions: Sequence[Question]) -> list[Answer | None]:
        started, busy = self._clock(), {question.kv for question in questions}
        roomy = [each for each in questions if self._make_room(each.kv, self._rows(each), busy)]
        read = sum(question.lag for question in roomy)
        answers: dict[DraftKv, Answer | None] = {}
        for group in self._groups(roomy):
            answers |= dict(zip((question.kv for question in group), self._ask(group), strict=True))
        if read:
            self.costs.observe(read, self._clock() - started)
        return [answers.get(question.kv) for question in questions]

    def forget(self, kv: DraftKv) -> None:
        super().forget(kv)
        self._places.pop(kv, None)

    def _place_for(self, reading: Reading) -> _Place:
        """Where the target has skipped tokens that the head's own cache lacks, the head begins afresh."""
        kv, start, width = reading.kv, reading.start, reading.hidden.shape[1]
        if (place := self._places.get(kv)) and kv.settled + len(place.unread) == start + 1:
            return place
        self.forget(kv)
        origin = 0 if self._pool.reuse(kv.table, _keys(reading), start) == start else start
        if origin:
            self._pool.release(kv.table)
        self._touch(kv)
        kv.settled = start
        place = self._places[kv] = _Place(origin, np.zeros((1, width), np.float32))  # that state is lost
        return place

    def _catch_up(self, reading: Reading) -> None:
        """Store the rows that are unread, which costs neither the feed-forward layers nor the vocabulary."""
        kv, tokens, end = reading.kv, reading.tokens, reading.start + len(reading.hidden)
        if (place := self._places.get(kv)) is None:  # it has made room for another
            return
        if not self._make_room(kv, end - place.origin, {kv}):
            self.forget(kv)
            return
        while (start := kv.settled) < end:
            kv.settled = min(start + self.step_tokens, end)
            hidden, place.unread = np.split(place.unread, [kv.settled - start])
            span = Span(tokens[start : kv.settled], start - place.origin, kv.table.references, hidden=hidden)
            self._executor.run([span])
        place.unread = place.unread.copy()  # a view would keep a prompt's states alive
        if not place.origin:
            self._pool.seal(kv.table, _keys(reading), end)

    def _rows(self, question: Question) -> int:
        return question.length - self._places[question.kv].origin

    def _groups(self, questions: Sequence[Question]) -> Iterator[list[Question]]:
        """As many at a time as fit in a step."""
        group: list[Question] = []
        for question in questions:
            tokens = sum(each.lag for each in (*group, question))
            if len(group) == self._most_spans or tokens > self.step_tokens:
                yield group
                group = []
            group.append(question)
        if group:
            yield group

    def _ask(self, questions: Sequence[Question]) -> Iterator[Answer | None]:
        executor, draws = self._executor, [question.draw for question in questions]
        if self._likely and all(map(self._keeps_to_likely, questions)):
            executor, draws = self._likely, [fit_draw(draw, self._likely_tokens) for draw in draws]
        tokens = executor.run([self._read(*each) for each in zip(questions, draws, strict=True)])
        states = _normalise(executor.hidden(), self._own_norm)
        for row, (question, draw, token) in enumerate(zip(questions, draws, tokens, strict=True)):
            self._places[question.kv].guessed = states[row : row + 1]
            yield Answer(token, confidence(executor.logits(row), token, draw)) if token >= 0 else None

    def _keeps_to_likely(self, question: Question) -> bool:
        recent = [*question.tokens[-max(question.lag, _RECENT_TOKENS) :], *question.drafted]
        mask, count = question.draw.mask, self._likely_tokens
        return max(recent) < count and (mask is None or bool(mask[: count // 32].any()))

    def _read(self, question: Question, draw: Draw) -> Span:
        kv, tokens, drafted, _ = question
        place, start = self._places[kv], kv.computed
        read, hidden = (drafted[-1:], place.guessed) if drafted else (tokens[start:], place.unread)
        kv.unsettled += read
        if place.origin:
            draw = replace(draw, sampler=_ShiftedSampler(**asdict(draw.sampler), origin=place.origin))
        return Span(read, start - place.origin, kv.table.references, [draw], hidden=hidden)


def _keys(reading: Reading) -> Sequence[int]:
    """The head embeds a picture's tokens as they are, but their hidden states depend on its pixels."""
    return reading.gallery.stamped(list(reading.tokens)) if reading.gallery else reading.tokens


def _normalise(rows: Floats, norm: Norm) -> Floats:
    squares = np.einsum("ij,ij->i", rows, rows)[:, None]
    normed: Floats = rows / np.sqrt(squares / rows.shape[1] + norm.epsilon)
    normed *= norm.gain
    return normed
