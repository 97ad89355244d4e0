"""One replica: an engine behind the server's own application, with calls from Ray in place of a socket."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any

import ray
from prometheus_client import Metric
from quart import Quart
from ray import serve

from shohin.api.catalog.catalog import Catalog
from shohin.api.catalog.lineup import Lineup
from shohin.api.collector import collector
from shohin.api.engine import Device
from shohin.api.http import exchange, reports
from shohin.api.http.app import create_app
from shohin.api.http.service import Service, Status
from shohin.api.http.settings import ServerSettings
from shohin.api.logs import configure_logging
from shohin.api.progress import ProgressLines
from shohin.api.ray.calls import Answerer, Call, Piece
from shohin.api.ray.logs import tidy_logs
from shohin.api.ray.loopback import confine_replica
from shohin.api.ray.placement import kv_share
from shohin.errors import EngineError
from shohin.host import free_memory
from shohin.kernels.registry import is_apple_silicon
from shohin.runtime.logs import get_log
from shohin.runtime.settings import EngineSettings

log = get_log(__name__)


def settle_in(settings: ServerSettings, **log_fields: str) -> None:
    """Prepare a process that Serve has started."""
    confine_replica()
    sys.stderr = sys.__stderr__  # Serve may have turned it into lines of its own log
    configure_logging(settings.log_level, settings.log_format)
    tidy_logs(**log_fields)


class Replica:
    """Serve awaits the constructor and the destructor, and calls `check_health`."""

    async def __init__(  # type: ignore[misc]
        self, lineup: Lineup, settings: ServerSettings
    ) -> None:
        self._name = serve.get_replica_context().replica_id.unique_id
        settle_in(settings, replica=self._name)
        logging.getLogger(exchange.__name__).setLevel(logging.WARNING)  # the gateway logs each reply
        self._service = Service(settings, lineup.engine.metrics_prefix, self._name)
        self._answerer = Answerer(create_app(Quart, self._service))
        self._opened, self._closing = asyncio.Event(), asyncio.Event()
        # The engine must be opened and closed by one task, and Serve gives each call its own.
        self._life = asyncio.create_task(self._live(lineup))
        self._life.add_done_callback(lambda _: self._opened.set())
        await self._opened.wait()
        if self._life.done():
            # Ray tries again in silence, once any replica has started.
            log.error("replica could not start", error=str(self._life.exception()))
            self._life.result()

    async def __del__(self) -> None:
        self._closing.set()
        await asyncio.wait([self._life])

    async def check_health(self) -> None:
        if self._service.status != "ok":
            raise EngineError("the engine has failed; the replica's log says why")

    async def answer(self, call: Call) -> AsyncIterator[Piece]:
        yield Piece(None, b"")  # the call is accepted, and so the gateway will not send it elsewhere
        async with aclosing(self._answerer.answer(call)) as pieces:
            async for piece in pieces:
                if piece.head:
                    piece.head.headers["x-shohin-replica"] = self._name
                yield piece

    async def check_in(self, behind: Mapping[str, bool]) -> tuple[str, Status]:
        self._answerer.hold(behind)
        self._service.tidy_if_idle()
        return self._name, self._service.status

    async def metrics(self) -> tuple[str, list[Metric]]:
        service = self._service  # whose replies the gateway counts
        return self._name, [*reports.model_metrics(service), *service.meters.process.collect()]

    async def workload(self) -> tuple[str, dict[str, Any]]:
        return self._name, reports.workload(self._service)

    async def _live(self, lineup: Lineup) -> None:
        device = _reserved_device(lineup.engine.threads)
        catalog = Catalog(lineup, device, partial(_kv_share, lineup.engine))
        async with catalog.running():
            await catalog.start(ProgressLines(log.info))
            self._service.open(catalog)
            collector.take_over()
            log.info("replica ready", model=catalog.entries[0].name, threads=device.threads, pid=os.getpid())
            self._opened.set()
            await self._closing.wait()


def _reserved_device(threads: int | None) -> Device:
    reserved = ray.get_runtime_context().get_assigned_resources()
    if not reserved.get("GPU"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return Device(threads or max(1, int(reserved.get("CPU", 0))))


def _kv_share(settings: EngineSettings) -> str | None:
    """A CPU's pool is taken as it is used, so neighbours would all count the same memory as free."""
    context = ray.get_runtime_context()
    reserved = context.get_assigned_resources()
    if (
        reserved.get("GPU")
        or settings.backend == "mlx"
        or (settings.backend == "auto" and is_apple_silicon())
    ):
        return None
    [node] = [each["Resources"] for each in ray.nodes() if each["NodeID"] == context.get_node_id()]
    replicas = serve.get_replica_context().world_size or 1
    share = kv_share(free_memory(), replicas, node.get("CPU", 0), reserved.get("CPU", 0))
    return str(share) if share else None
