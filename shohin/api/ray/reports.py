"""The replicas' own reports, made into one."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import msgspec
from prometheus_client import Metric

from shohin.api.http.meters import as_text
from shohin.runtime.kv_policy import KvCacheLevel


def merge_metrics(scrapes: Mapping[str, Iterable[Metric]]) -> str:
    """Each family once, with the samples of every replica under a `replica` label."""
    families: dict[str, Metric] = {}
    for replica, scrape in sorted(scrapes.items()):
        for each in scrape:
            family = families.setdefault(each.name, Metric(each.name, each.documentation, each.type))
            for sample in each.samples:
                family.add_sample(sample.name, {**sample.labels, "replica": replica}, sample.value)
    return as_text(families.values())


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
