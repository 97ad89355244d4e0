"""The metrics of the server itself, beside its models'."""

import platform
from collections.abc import Iterable
from importlib.metadata import version

from prometheus_client import CollectorRegistry, Counter, Info, Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

_CLIENT_LEFT = 499  # as nginx counts a request that was given up before its reply began


class ServerMeters:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.process = CollectorRegistry()
        ProcessCollector(registry=self.process)
        build = Info("build", "The versions that are running.", namespace=prefix, registry=self.process)
        build.info({"version": version("shohin"), "python": platform.python_version()})
        self._replies = Counter(
            "http_replies", "HTTP replies.", ["route", "status"], namespace=prefix, registry=None
        )

    def count_reply(self, route: str, status: int | None) -> None:
        self._replies.labels(route, status or _CLIENT_LEFT).inc()

    def collect(self) -> list[Metric]:
        return [*self.process.collect(), *self._replies.collect()]


def as_text(families: Iterable[Metric]) -> str:
    class Collected(Collector):
        def collect(self) -> Iterable[Metric]:
            return families

    registry = CollectorRegistry()
    registry.register(Collected())
    return generate_latest(registry).decode()
