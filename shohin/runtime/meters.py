"""An engine's Prometheus metrics."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily

from shohin.runtime.plan import Source
from shohin.runtime.results import WorkloadStats
from shohin.runtime.tally import Tally

_STEP_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
_REQUEST_BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)

Sampler = Callable[[], tuple[WorkloadStats, Mapping[str, int]]]  # the second part is each mailbox's depth


class Meters:
    """A scrape calls `sample` before it reads anything else, which may bring the counters up to date."""

    def __init__(self, prefix: str, outcomes: Iterable[str], sample: Sampler) -> None:
        self.registry = CollectorRegistry()
        self._prefix = prefix
        self._sample = sample
        self.registry.register(self)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, namespace=prefix, registry=self.registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(
                f"{name}_seconds", text, namespace=prefix, registry=self.registry, buckets=buckets
            )

        requests = counter("requests", "Requests that have ended, by outcome.", "outcome")
        self._requests = {outcome: requests.labels(outcome) for outcome in outcomes}
        self._prompt = counter("prompt_tokens", "Prompt tokens of the requests that have started.")
        self._cached = counter("cached_prompt_tokens", "Prompt tokens that came from the prefix cache.")
        self._generated = counter("generated_tokens", "Tokens generated.")
        self._preemptions = counter("preemptions", "Times that a sequence gave up its KV pages.")
        drafted = counter("drafted_tokens", "Drafted tokens that the model checked, by source.", "source")
        accepted = counter("accepted_tokens", "Drafted tokens that the model accepted, by source.", "source")
        self._drafted = {source: drafted.labels(source) for source in get_args(Source)}
        self._accepted = {source: accepted.labels(source) for source in get_args(Source)}
        self._lookahead = Gauge(
            "speculation_lookahead",
            "The mean k of the latest drafts.",
            namespace=prefix,
            registry=self.registry,
        )
        self._step = histogram("step_duration", "Time on the device for one step.", _STEP_BUCKETS)
        self._gap = histogram("time_between_tokens", "Time between a request's tokens.", _STEP_BUCKETS)
        self._queue = histogram("time_in_queue", "Time from admission to prefill.", _REQUEST_BUCKETS)
        self._first = histogram("time_to_first_token", "Time from admission to a token.", _REQUEST_BUCKETS)
        self._duration = histogram("request_duration", "Time from admission to the end.", _REQUEST_BUCKETS)

    def record_work(self, tally: Tally, step_seconds: float | None) -> None:
        if step_seconds is not None:
            self._step.observe(step_seconds)
        for counter, count in (
            (self._prompt, tally.prompt_tokens),
            (self._cached, tally.cached_tokens),
            (self._generated, tally.generated_tokens),
            (self._preemptions, tally.preemptions),
        ):
            if count:
                counter.inc(count)
        for histogram, samples in (
            (self._gap, tally.token_gap_seconds),
            (self._queue, tally.queue_seconds),
            (self._first, tally.first_token_seconds),
        ):
            for sample in samples:
                histogram.observe(sample)
        if tally.lookahead is not None:
            self._lookahead.set(tally.lookahead)
            for source in set(tally.drafted):
                self._drafted[source].inc(tally.drafted.count(source))
                self._accepted[source].inc(tally.accepted.count(source))

    def record_request(self, outcome: str, seconds: float | None) -> None:
        self._requests[outcome].inc()
        if seconds is not None:
            self._duration.observe(seconds)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        stats, depths = self._sample()
        rate, kv = stats.request_rate, stats.kv_cache
        for name, text, value in (
            ("running_sequences", "Sequences that hold KV pages.", stats.running_sequences),
            ("queued_requests", "Requests that have yet to start.", stats.queued_requests),
            ("queued_tokens", "Prompt tokens of the requests that have yet to start.", stats.queued_tokens),
            ("kv_cache_capacity_bytes", "The size of the KV pool.", kv.capacity_bytes),
            ("kv_cache_used_bytes", "KV memory that sequences hold.", kv.used_bytes),
            ("kv_cache_cached_bytes", "KV memory that is kept for reuse.", kv.cached_bytes),
            ("kv_cache_compression_level", "0 for FP16, 1 for Q8 and 2 for Q4.", kv.level.ordinal),
            ("kv_cache_pressure", "Smoothed share of the pool that FP16 would need.", kv.pressure_ewma),
            ("request_tokens_per_second", "Mean pace of recent requests.", rate.mean_tokens_per_second),
            ("inter_token_latency_p50_seconds", "Median of recent requests' p50.", rate.tbt_p50_seconds),
            ("inter_token_latency_p95_seconds", "The p95 of recent requests' p95.", rate.tbt_p95_seconds),
            ("queue_wait_seconds", "Mean recent wait for a first token.", rate.mean_queue_wait_seconds),
        ):
            yield GaugeMetricFamily(f"{self._prefix}_{name}", text, value)
        pages = {level.value: count for level, count in kv.pages.items()}
        yield self._labelled("kv_cache_pages", "KV pages that are held or cached.", "precision", pages)
        yield self._labelled("mailbox_depth", "Unread messages.", "actor", depths)

    def _labelled(self, name: str, text: str, label: str, values: Mapping[str, int]) -> GaugeMetricFamily:
        family = GaugeMetricFamily(f"{self._prefix}_{name}", text, labels=[label])
        for key, value in values.items():
            family.add_metric([key], value)
        return family
