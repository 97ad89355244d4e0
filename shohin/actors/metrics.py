"""The actor that owns the rate aggregator and the Prometheus registry."""

import threading
from collections.abc import Mapping, Sized
from typing import Any, get_args

import anyio

from shohin.actors.mailbox import Mailbox
from shohin.actors.messages import Advice, Ended, Outcome, Report
from shohin.runtime.kv_policy import LEVELS, KvCacheLevel
from shohin.runtime.meters import Meters
from shohin.runtime.rates import RequestRateAggregator
from shohin.runtime.results import KvCacheStats, WorkloadStats
from shohin.runtime.tally import Load

_CAPACITY = 1024
_GATHER_SECONDS = 0.1  # waking for every step would cost more than the counting does


class Metrics:
    """Whoever reads the metrics first empties the mailbox, so they are never behind."""

    def __init__(self, prefix: str, pool_bytes: int, mailboxes: Mapping[Any, Sized]) -> None:
        """It reports the depths of the `mailboxes`."""
        self._mailbox: Mailbox[Report | Advice | Ended] = Mailbox(_CAPACITY)
        self._pool_bytes, self._mailboxes = pool_bytes, mailboxes
        self._load, self._advice = Load(), Advice(KvCacheLevel.FP16)
        self._rates = RequestRateAggregator()
        self._meters = Meters(prefix, get_args(Outcome), self._sample)
        self._lock = threading.Lock()  # the host may scrape from a thread of its own
        self.registry = self._meters.registry

    def __len__(self) -> int:
        return len(self._mailbox)

    def put(self, message: Report | Advice | Ended) -> None:
        if self._mailbox.full:
            self._merge()
        self._mailbox.put(message)

    async def run(self) -> None:
        while True:
            await self._mailbox.wait()
            await anyio.sleep(_GATHER_SECONDS)
            self._merge()

    def workload(self) -> WorkloadStats:
        self._merge()
        load, advice = self._load, self._advice
        kv_cache = KvCacheStats(
            capacity_bytes=self._pool_bytes,
            used_bytes=load.used_bytes,
            cached_bytes=load.cached_bytes,
            pages=dict(zip(LEVELS, load.pages, strict=True)),
            level=advice.level,
            memory_factor=advice.level.memory_factor,
            pressure_ewma=advice.pressure_ewma,
            samples=advice.samples,
            upgrades=advice.upgrades,
            downgrades=advice.downgrades,
        )
        backlog, rates = load.backlog, self._rates.snapshot()
        return WorkloadStats(load.running_sequences, backlog.requests, backlog.tokens, rates, kv_cache)

    def _sample(self) -> tuple[WorkloadStats, Mapping[str, int]]:
        depths = {actor: len(mailbox) for actor, mailbox in dict(self._mailboxes).items()}
        return self.workload(), depths

    def _merge(self) -> None:
        with self._lock:
            for message in self._mailbox.take_all():
                match message:
                    case Report():
                        self._load = message.load
                        self._meters.record_work(message.tally, message.step_seconds)
                    case Advice():
                        self._advice = message
                    case Ended(outcome, rates):
                        self._meters.record_request(outcome, rates.elapsed_seconds if rates else None)
                        if rates:
                            self._rates.record(rates)
