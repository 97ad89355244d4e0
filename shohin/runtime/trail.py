"""A request's way through the actors, as debug logs and as OpenTelemetry spans."""

import logging
import sys
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from shohin.runtime.logs import Log


class Visit(NamedTuple):
    """One message's time with one actor, by `time.perf_counter`."""

    actor: str
    arrived: float  # in its mailbox
    began: float
    ended: float


class _Sum(NamedTuple):
    first: Visit
    last: Visit
    visits: int
    waited: float
    worked: float


class Trail:
    """Visits are told one by one until the first step ends, and after that as a sum for each actor."""

    def __init__(self, log: Log, request_id: str, trace: Mapping[str, str]) -> None:
        self.log = log
        self._span = _start_request_span(request_id, trace)
        self.is_followed = self._span is not None or log.isEnabledFor(logging.DEBUG)
        self._has_stepped = False
        self._sums: dict[str, _Sum] = {}

    def visit(self, visit: Visit) -> None:
        if self.is_followed:
            self._tell(_add(None, visit))

    def step(self, visits: Iterable[Visit]) -> None:
        for visit in visits:
            if self._has_stepped:
                self._sums[visit.actor] = _add(self._sums.get(visit.actor), visit)
            else:
                self.visit(visit)
        self._has_stepped = True

    def end(self, outcome: str) -> None:
        for each in self._sums.values():
            self._tell(each)
        if self._span is not None:
            self._span.set_attribute("shohin.outcome", outcome)
            self._span.end()
        self._span, self._sums, self.is_followed = None, {}, False

    def _tell(self, total: _Sum) -> None:
        actor = total.first.actor
        fields = {
            "visits": total.visits,
            "wait_seconds": round(total.waited, 6),
            "seconds": round(total.worked, 6),
        }
        self.log.debug("actor visited", actor=actor, **fields)
        if self._span is not None:
            api, epoch = _api(), time.time() - time.perf_counter()
            span = api.get_tracer("shohin").start_span(
                f"shohin.{actor}",
                api.set_span_in_context(self._span),
                attributes={f"shohin.{name}": value for name, value in fields.items()},
                start_time=int(1e9 * (epoch + total.first.arrived)),
            )
            span.end(int(1e9 * (epoch + total.last.ended)))


def _add(total: _Sum | None, visit: Visit) -> _Sum:
    first, _, visits, waited, worked = total or _Sum(visit, visit, 0, 0.0, 0.0)
    return _Sum(
        first, visit, visits + 1, waited + visit.began - visit.arrived, worked + visit.ended - visit.began
    )


def _api() -> Any:
    """Whoever has set up a tracer provider has imported it, and nobody else should pay for the import."""
    return sys.modules.get("opentelemetry.trace")


def _start_request_span(request_id: str, trace: Mapping[str, str]) -> Any:
    """Under the caller's traceparent, or else the current span. None if nothing would record it."""
    if (api := _api()) is None:
        return None
    context = None
    if "trace_flags" in trace:
        trace_id, parent_id, flags = (
            int(trace[name], 16) for name in ("trace_id", "parent_id", "trace_flags")
        )
        parent = api.SpanContext(trace_id, parent_id, is_remote=True, trace_flags=api.TraceFlags(flags))
        context = api.set_span_in_context(api.NonRecordingSpan(parent))
    span = api.get_tracer("shohin").start_span(
        "shohin.request", context, attributes={"shohin.request_id": request_id}
    )
    return span if span.is_recording() else None
