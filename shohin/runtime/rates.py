"""How fast requests are served: one at a time, and over the latest few hundred."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from statistics import fmean

import msgspec


class RequestRates(msgspec.Struct, frozen=True):
    """One request's pace. `tbt` is the time between tokens."""

    tokens_emitted: int = 0
    tokens_per_second: float = 0.0  # from the first token to the last
    tbt_p50_seconds: float = 0.0
    tbt_p95_seconds: float = 0.0
    queue_wait_seconds: float | None = None  # from admission to the first token, so prefill counts
    elapsed_seconds: float = 0.0


class AggregateRates(msgspec.Struct, frozen=True):
    completed_requests: int = 0
    mean_tokens_per_second: float = 0.0
    tbt_p50_seconds: float = 0.0
    tbt_p95_seconds: float = 0.0
    mean_queue_wait_seconds: float = 0.0


class RequestRateTracker:
    """Follows one request, which counts as admitted when the tracker is made."""

    def __init__(self, *, window: int = 128, clock: Callable[[], float] = time.perf_counter) -> None:
        if window < 1:
            raise ValueError("window must be at least 1")
        self._clock = clock
        self._gaps: deque[float] = deque(maxlen=window)
        self._admitted = self._first_at = self._latest = clock()
        self._first_count = 0
        self._queue_wait: float | None = None
        self.tokens_emitted = 0

    def record_tokens(self, count: int = 1) -> float:
        """Note tokens that arrived together, and return the seconds since the last ones, or admission."""
        if count < 1:
            raise ValueError("count must be at least 1")
        now = self._clock()
        waited, self._latest = now - self._latest, now
        self.tokens_emitted += count
        if self._queue_wait is None:
            self._queue_wait, self._first_at, self._first_count = waited, now, count
            return waited
        self._gaps.append(waited)
        return waited

    def snapshot(self) -> RequestRates:
        seconds = self._latest - self._first_at
        return RequestRates(
            self.tokens_emitted,
            (self.tokens_emitted - self._first_count) / seconds if seconds > 0 else 0.0,
            _quantile(self._gaps, 0.5),
            _quantile(self._gaps, 0.95),
            self._queue_wait,
            self._clock() - self._admitted,
        )


class RequestRateAggregator:
    """Sums up the last `window` requests."""

    def __init__(self, *, window: int = 256) -> None:
        if window < 1:
            raise ValueError("window must be at least 1")
        self._recent: deque[RequestRates] = deque(maxlen=window)
        self._completed = 0

    def record(self, rates: RequestRates) -> None:
        self._recent.append(rates)
        self._completed += 1

    def snapshot(self) -> AggregateRates:
        recent = self._recent.copy()  # a metrics scrape may come from another thread
        paced = [rates for rates in recent if rates.tokens_per_second]  # a single token has no pace
        waits = [rates.queue_wait_seconds for rates in recent if rates.queue_wait_seconds is not None]
        return AggregateRates(
            self._completed,
            fmean([rates.tokens_per_second for rates in paced] or [0]),
            _quantile((rates.tbt_p50_seconds for rates in paced), 0.5),
            _quantile((rates.tbt_p95_seconds for rates in paced), 0.95),
            fmean(waits or [0]),
        )


def _quantile(samples: Iterable[float], share: float) -> float:
    ranked = sorted(samples) or [0.0]
    place = share * (len(ranked) - 1)
    low, high = ranked[math.floor(place)], ranked[math.ceil(place)]
    return low + (high - low) * (place % 1)
