"""`shohin serve`."""

import gc
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Annotated

import msgspec

from shohin.api.cli.config import PER_REQUEST
from shohin.api.cli.flags import Omit
from shohin.api.collector import collector
from shohin.api.http.settings import ServerSettings
from shohin.api.ray.settings import ReplicaSettings
from shohin.runtime.options import GenerationOptions
from shohin.runtime.settings import EngineSettings

if TYPE_CHECKING:
    from prometheus_client import Counter

# --max-tokens is the engine's ceiling here, and a default constraint would clash with a request's own.
NO_DEFAULT = PER_REQUEST | {"max_tokens", "regex", "choice", "grammar", "json_schema", "json_object"}


def serve(
    engine: EngineSettings,
    server: ServerSettings,
    scale: ReplicaSettings,
    defaults: Annotated[GenerationOptions, Omit(NO_DEFAULT)],
) -> None:
    """Serve a model over an OpenAI-compatible HTTP API.

    Sampling flags set the defaults for requests that leave those fields out.
    """
    gc.disable()  # until the model is loaded: importing and loading make many objects, and little garbage
    import anyio
    from prometheus_client import Counter

    from shohin.api.cli.logs import configure_logging
    from shohin.api.cli.stderr import unblock_stderr

    meaning = "Log lines that stderr had no room for."
    dropped = Counter("dropped_log_lines", meaning, namespace=engine.metrics_prefix, registry=None)
    unblock_stderr(dropped.inc)
    configure_logging(server.log_level, server.log_format)
    if scale.replicas or scale.ray_address:
        anyio.run(_serve_replicas, scale, engine, server, defaults)
    else:
        anyio.run(_serve, engine, server, defaults, dropped, backend=server.loop)


async def _serve(
    engine: EngineSettings, settings: ServerSettings, defaults: GenerationOptions, dropped: "Counter"
) -> None:
    from shohin.api.cli.session import open_engine
    from shohin.api.cli.signals import on_signals
    from shohin.api.engine import Device, Engine
    from shohin.api.http.server import Server, log

    @asynccontextmanager
    async def opening(device: Device) -> AsyncIterator[Engine]:
        async with open_engine(engine, device, say=log.info, bars=settings.log_format == "console") as opened:
            opened.metrics_registry.register(dropped)
            collector.take_over()
            yield opened

    server = Server(settings, msgspec.structs.asdict(defaults), engine)
    with on_signals(server.stop, signal.SIGINT, signal.SIGTERM):
        await server.run(opening)


async def _serve_replicas(
    scale: ReplicaSettings, engine: EngineSettings, settings: ServerSettings, defaults: GenerationOptions
) -> None:
    from shohin.api.cli.signals import on_signals
    from shohin.api.ray.server import GatewayServer

    server = GatewayServer(scale, engine, settings, msgspec.structs.asdict(defaults))
    with server.ray(), on_signals(server.stop, signal.SIGINT, signal.SIGTERM):
        collector.take_over()
        await server.run()
