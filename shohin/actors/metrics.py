"""The actor that owns the rate aggregator and the Prometheus registry."""

import threading
from collections.abc import Mapping, Sized
from typing import get_args

import anyio

from shohin.actors.mailbox import Mailbox
from shohin.actors.messages import Ended, Outcome, Stepped
from shohin.kernels.kv import KvPrecision
from shohin.runtime.kv_policy import LEVELS, KvCachePolicy
from shohin.runtime.meters import Meters
from shohin.runtime.planner import Planner
from shohin.runtime.rates import RequestRateAggregator
from shohin.runtime.results import KvCacheStats, WorkloadStats

_CAPACITY = 1024
_GATHER_SECONDS = 0.1  # waking for every step would cost more than the counting does


class Metrics:
    """Whoever reads the metrics first empties the mailbox, so they are never behind."""

    def __init__(self, prefix: str, planner: Planner, policy: KvCachePolicy) -> None:
        self.mailbox: Mailbox[Stepped | Ended] = Mailbox(_CAPACITY)
        self.watched: dict[str, Sized] = {"metrics": self.mailbox}  # each actor's mailbox
        self._planner = planner
        self._policy = policy
        self._rates = RequestRateAggregator()
        self._meters = Meters(prefix, get_args(Outcome), self._sample)
        self._lock = threading.Lock()  # the host may scrape from a thread of its own
        self.registry = self._meters.registry

    def report(self, message: Stepped | Ended) -> None:
        if self.mailbox.full:
            self._merge()
        self.mailbox.put(message)

    async def run(self) -> None:
        while True:
            await self.mailbox.wait()
            await anyio.sleep(_GATHER_SECONDS)
            self._merge()

    def workload(self) -> WorkloadStats:
        self._merge()
        planner, backlog = self._planner, self._planner.backlog
        rates = self._rates.snapshot()
        return WorkloadStats(len(planner.running), backlog.requests, backlog.tokens, rates, self._kv_cache())

    def _kv_cache(self) -> KvCacheStats:
        pool, policy = self._planner.pool, self._policy
        return KvCacheStats(
            capacity_bytes=pool.allocator.capacity,
            used_bytes=pool.used_bytes,
            cached_bytes=pool.cached_bytes,
            pages={LEVELS[precision]: pool.allocator.count(precision) for precision in KvPrecision},
            level=policy.level,
            memory_factor=policy.level.memory_factor,
            pressure_ewma=policy.pressure_ewma,
            samples=policy.samples,
            upgrades=policy.upgrades,
            downgrades=policy.downgrades,
        )

    def _sample(self) -> tuple[WorkloadStats, Mapping[str, int]]:
        depths = {actor: len(mailbox) for actor, mailbox in self.watched.copy().items()}
        return self.workload(), depths

    def _merge(self) -> None:
        with self._lock:
            for message in self.mailbox.take_all():
                if isinstance(message, Stepped):
                    self._meters.record_step(message.seconds, message.tally)
                elif message.rates is None:
                    self._meters.record_request(message.outcome, None)
                else:
                    self._meters.record_request(message.outcome, message.rates.elapsed_seconds)
                    self._rates.record(message.rates)
