"""Running ahead: the GPU starts on the next step while the host is still busy with this one.

In plain decoding the next step is known but for its tokens, which the device has, and for any new page, in
whose stead the step writes a spare one. A wrong forecast costs time alone, since it writes only past the end
of each sequence.

A slot cannot be rewound, so a step ahead leaves its own token pending, and the step behind it commits that.
Even a step that was queued in vain thus brings each slot to where the caller believes it is.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import chain
from typing import Generic, TypeVar

import numpy as np

from shohin.kernels.batch import Draw, Inputs, Slot, Span
from shohin.kernels.kv import PAGE_TOKENS, PENDING_TOKENS, pages_for

Work = TypeVar("Work")  # a back end's own handle on a step that it has queued


class RunAhead(Generic[Work]):
    """Queues an executor's steps, each one early once `patience` forecasts in a row have come true.

    `start(spans, after)` queues a step. Behind `after`, token ~n stands for the n-th that `after` draws.
    `discard` is given a step that was queued in vain, which must still take effect on the pool.
    `move(spare, page)` puts a new page in its place.
    """

    def __init__(
        self,
        start: Callable[[Sequence[Span], Work | None], Work],
        *,
        patience: int,
        context: int,
        spare_pages: Sequence[int],
        discard: Callable[[Work], None] = lambda work: None,
        move: Callable[[int, int], None] = lambda spare, page: None,
    ) -> None:
        self._start, self._discard, self._move = start, discard, move
        self._patience, self._context, self._spare_pages = patience, context, spare_pages
        self._forecast: list[Span] | None = None
        self._ahead: Work | None = None
        self._streak = 0

    def start(self, spans: Sequence[Span], last_drawn: Sequence[int]) -> Work:
        """The step for `spans`, which may have been running already."""
        forecast = _forecast(spans, self._context, self._spare_pages)
        if forecast is None and spans[0].slot:  # no step would follow to commit a token that ran ahead
            self.forget()
        if (work := self._take_ahead(spans, last_drawn)) is None:
            work = self._start(spans, None)
            for span in forecast or ():
                span.slot = span.slot and Slot(span.slot.pages, span.slot.commits, span.slot.commits)
        self._forecast = forecast
        if self._forecast and self._streak >= self._patience:
            self._ahead = self._start(self._forecast, work)
        return work

    def overwriting(self, pages: Collection[int]) -> None:
        """Give up the forecast if it uses one of these pages."""
        used = (chain(span.pages, span.slot.pages if span.slot else ()) for span in self._forecast or ())
        if pages and not set(pages).isdisjoint(chain.from_iterable(used)):
            self.forget()

    def forget(self) -> None:
        ahead, self._ahead, self._forecast, self._streak = self._ahead, None, None, 0
        if ahead:
            self._discard(ahead)

    def _take_ahead(self, spans: Sequence[Span], last_drawn: Sequence[int]) -> Work | None:
        forecast = self._forecast
        if forecast is None or not _came_true(forecast, spans, last_drawn):
            self.forget()
            return None
        ahead, self._ahead = self._ahead, None
        self._streak += 1
        if ahead:
            for span, expected in zip(spans, forecast, strict=True):
                if expected.start % PAGE_TOKENS == 0:
                    self._move(expected.pages[-1], span.pages[len(expected.pages) - 1])
        return ahead


def _forecast(spans: Sequence[Span], context: int, spare_pages: Sequence[int]) -> list[Span] | None:
    """The step in which each of `spans` goes on with the token that it draws, if all simply can.

    Its slots are those for when `spans` ran ahead too, and so have yet to commit.
    """
    following, spares = [], iter(spare_pages)
    for index, span in enumerate(spans):
        start, slot = span.start + 1, span.slot
        if not _is_plain(span) or start >= context or (slot and start - slot.commits >= PENDING_TOKENS):
            return None
        pages = list(span.pages[: pages_for(start)])
        if start % PAGE_TOKENS == 0:
            if (spare := next(spares, None)) is None:
                return None
            pages.append(spare)
        slot = slot and Slot(tuple(slot.pages), slot.committed, slot.commits)
        inputs = span.inputs and Inputs({}, span.inputs.rope_positions + 1)
        following.append(Span([~index], start, pages, [Draw(span.draws[0].sampler)], slot, inputs))
    return following


def _came_true(forecast: Sequence[Span], spans: Sequence[Span], last_drawn: Sequence[int]) -> bool:
    if len(spans) != len(forecast):
        return False
    for span, expected, token in zip(spans, forecast, last_drawn, strict=True):
        known = pages_for(expected.start)
        if not (
            _is_plain(span)
            and (span.start, span.tokens[0]) == (expected.start, token)
            and span.draws[0].sampler == expected.draws[0].sampler
            and list(span.pages[:known]) == expected.pages[:known]
            and _goes_on_from(span.slot, expected.slot)
            and _turns_alike(span.inputs, expected.inputs)
        ):
            return False
    return True


def _goes_on_from(slot: Slot | None, expected: Slot | None) -> bool:
    if slot is None or expected is None:
        return slot is expected
    return slot.committed == expected.commits and tuple(slot.pages) == expected.pages


def _turns_alike(inputs: Inputs | None, expected: Inputs | None) -> bool:
    if inputs is None or expected is None:
        return inputs is expected
    return np.array_equal(inputs.rope_positions, expected.rope_positions)


def _is_plain(span: Span) -> bool:
    draws = span.draws
    return (
        len(span.tokens) == len(draws) == 1
        and draws[0].mask is None
        and draws[0].adjustments is None
        and not (span.inputs and span.inputs.rows)
        and span.hidden is None
    )
