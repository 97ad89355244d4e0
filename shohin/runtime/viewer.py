"""Having pictures encoded: only as a step is about to need their rows, and one view at a time.

So what a cache has spared is never encoded, and few rows are held. A prompt sits steps out until they come.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from threading import Event
from typing import NamedTuple

from PIL.Image import Image

from shohin.errors import EngineError
from shohin.kernels.weights import Floats
from shohin.runtime.gallery import Placement
from shohin.runtime.sequence import Request, Sequence

Encode = Callable[[Image, Event], Future[Floats]]  # it may give up once the event is set

# A cached prefix ends on a page or at a checkpoint, which is often inside the last picture.
RECENT_BYTES = 128 << 20


class _Job(NamedTuple):
    sequence: Sequence
    place: Placement
    rows: Future[Floats]
    dropped: Event
    began: float


class Viewer:
    def __init__(self, encode: Encode, wake: Callable[[], None], recent_bytes: int) -> None:
        """It calls `wake`, from any thread, when there is something to `collect`."""
        self._encode, self._wake, self._most_recent = encode, wake, recent_bytes
        self._job: _Job | None = None
        self._held: dict[Sequence, dict[Placement, Floats]] = {}  # until all their tokens are in a step
        self._recent: OrderedDict[tuple[Hashable, bytes], Floats] = OrderedDict()  # by salt and digest

    def follow(self, sequence: Sequence) -> None:
        self._held[sequence] = {}

    def leave(self, sequence: Sequence) -> None:
        self._held.pop(sequence, None)
        if self._job and self._job.sequence is sequence:
            self._job.dropped.set()

    def has_rows(self, sequence: Sequence, end: int) -> bool:
        """Whether it could compute up to `end`. If not, what it lacks is encoded, once nothing else is."""
        for place in _places(sequence, end):
            if place not in (held := self._held[sequence]):
                if (key := _key(sequence, place)) not in self._recent:
                    self._begin(sequence, place)
                    return False
                self._recent.move_to_end(key)
                held[place] = self._recent[key]
        return True

    def take_rows(self, sequence: Sequence, end: int) -> dict[int, Floats]:
        """Those that it has been found to have, by their index in its share."""
        start, held = sequence.computed, self._held[sequence]
        self._held[sequence] = {place: rows for place, rows in held.items() if place.end > end}
        return {
            position - start: held[place][position - place.start]
            for place in _places(sequence, end)
            for position in range(max(start, place.start), min(end, place.end))
        }

    def collect(self, fail: Callable[[Request, EngineError], None]) -> None:
        """Take in the view that was being encoded, if it is done."""
        if (job := self._job) is None or not job.rows.done():
            return
        self._job, request = None, job.sequence.request
        if error := job.rows.exception():
            if not job.dropped.is_set():
                request.log.error("encoding a picture failed", exc_info=error)
                fail(request, EngineError(f"the picture could not be encoded: {error}"))
            return
        rows = self._recent[_key(job.sequence, job.place)] = job.rows.result()
        while sum(each.nbytes for each in self._recent.values()) > self._most_recent:
            self._recent.popitem(last=False)
        if job.sequence in self._held:
            self._held[job.sequence][job.place] = rows
        request.log.debug("view encoded", tokens=len(rows), seconds=round(time.perf_counter() - job.began, 6))

    def _begin(self, sequence: Sequence, place: Placement) -> None:
        if self._job is None:
            dropped, began, wake = Event(), time.perf_counter(), self._wake
            self._job = _Job(sequence, place, self._encode(place.view, dropped), dropped, began)
            self._job.rows.add_done_callback(lambda _: wake())


def _key(sequence: Sequence, place: Placement) -> tuple[Hashable, bytes]:
    return sequence.table.salt, place.digest


def _places(sequence: Sequence, end: int) -> list[Placement]:
    gallery = sequence.request.gallery
    return gallery.between(sequence.computed, end) if gallery else []
