"""The replicas' own reports, made into one."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import msgspec
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from shohin.runtime.kv_policy import KvCacheLevel


def merge_metrics(scrapes: Mapping[str, Iterable[Metric]]) -> str:
    """Each family once, with the samples of every replica under a `replica` label."""
    families: dict[str, Metric] = {}
    for replica, scrape in sorted(scrapes.items()):
        for each in scrape:
            family = families.setdefault(each.name, Metric(each.name, each.documentation, each.type))
            for sample in each.samples:
                family.add_sample(sample.name, {**sample.labels, "replica": replica}, sample.value)
    registry = CollectorRegistry()
    registry.register(_Collected(families.values()))
    return generate_latest(registry).decode()


def merge_workloads(workloads: Mapping[str, msgspec.Struct]) -> dict[str, Any]:
    """One engine's shape: counts are summed, rates averaged, and the KV level is the lowest precision."""
    replicas = msgspec.to_builtins(dict(sorted(workloads.items())))
    return {**_merge(list(replicas.values())), "replicas": replicas}


def _merge(values: Sequence[Any]) -> Any:
    match values[0]:
        case dict():
            return {name: _merge([each[name] for each in values]) for name in values[0]}
        case int():
            return sum(values)
        case float():
            return fmean([each for each in values if each] or [0])  # an unused replica reports 0
    return max(values, key=lambda level: KvCacheLevel(level).ordinal)


class _Collected(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families
