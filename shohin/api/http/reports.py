"""The reports of several models, or of several replicas, made into one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import msgspec
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from shohin.api.encoder import Encoder
from shohin.api.engine import Engine
from shohin.api.http.service import Service
from shohin.runtime.kv_policy import LEVELS, KvCacheLevel
from shohin.runtime.rates import AggregateRates
from shohin.runtime.results import KvCacheStats, WorkloadStats

_NO_CACHE = KvCacheStats(0, 0, 0, dict.fromkeys(LEVELS, 0), KvCacheLevel.FP16, 1.0, 0.0, 0, 0, 0)
_NO_WORK = WorkloadStats(0, 0, 0, AggregateRates(), _NO_CACHE)


def model_metrics(service: Service) -> list[Metric]:
    """With several models, each one's own metrics have a `model` label."""
    catalog = service.catalog
    registries = {entry: engine.metrics_registry for entry, engine in catalog.loaded(Engine).items()}
    registries |= {entry: encoder.metrics_registry for entry, encoder in catalog.loaded(Encoder).items()}
    registries |= {each: service.renderer.metrics_registry for each in catalog.entries if each.offer.is_image}
    scrapes = {entry.name: registry.collect() for entry, registry in registries.items()}
    if catalog.has_several:
        return [*merge_metrics(scrapes, "model"), *_residence(service)]
    return [*(family for scrape in scrapes.values() for family in scrape), *_residence(service)]


def workload(service: Service) -> dict[str, Any]:
    workloads = {
        entry.name: engine.workload_stats() for entry, engine in service.catalog.loaded(Engine).items()
    }
    if service.catalog.has_several:
        return merge_workloads(workloads, "models")
    return msgspec.structs.asdict(next(iter(workloads.values()), _NO_WORK))


def merge_metrics(scrapes: Mapping[str, Iterable[Metric]], label: str) -> Iterable[Metric]:
    """Each family once, with the samples of every scrape under its name as `label`."""
    families: dict[str, Metric] = {}
    for name, scrape in sorted(scrapes.items()):
        for each in scrape:
            family = families.setdefault(each.name, Metric(each.name, each.documentation, each.type))
            for sample in each.samples:
                family.add_sample(sample.name, {**sample.labels, label: name}, sample.value)
    return families.values()


def merge_workloads(workloads: Mapping[str, object], key: str) -> dict[str, Any]:
    """One engine's shape, with each one's own under `key`.

    Counts are summed, rates averaged, and the KV level is the lowest precision.
    """
    parts = msgspec.to_builtins(dict(sorted(workloads.items())))
    return {**_merge(list(parts.values()) or [msgspec.to_builtins(_NO_WORK)]), key: parts}


def _merge(values: Sequence[Any]) -> Any:
    match values[0]:
        case dict():
            return {name: _merge([each[name] for each in values]) for name in values[0]}
        case int():
            return sum(values)
        case float():
            return fmean([each for each in values if each] or [0])  # an unused engine reports 0
    return max(values, key=lambda level: KvCacheLevel(level).ordinal)


def _residence(service: Service) -> Iterator[Metric]:
    prefix = f"{service.meters.prefix}_model"
    loaded = GaugeMetricFamily(f"{prefix}_loaded", "1 while the model is in memory.", labels=["model"])
    memory = GaugeMetricFamily(f"{prefix}_memory_bytes", "Its part of the memory budget.", labels=["model"])
    loads = CounterMetricFamily(
        f"{prefix}_loads", "Tries to load it, by outcome.", labels=["model", "outcome"]
    )
    for entry in service.catalog.entries:
        loaded.add_metric([entry.name], entry.present is not None)
        memory.add_metric([entry.name], entry.present.claimed.total() if entry.present else 0)
        for outcome in ("loaded", "failed"):
            loads.add_metric([entry.name, outcome], entry.loads[outcome])
    yield from (loaded, memory, loads)
