"""`shohin serve`."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import msgspec

from shohin.api.catalog.lineup import NO_DEFAULT, SETTING_NAMES, Lineup, ModelSettings
from shohin.api.cli.flags import Omit
from shohin.api.collector import collector
from shohin.api.http.settings import ServerSettings
from shohin.api.ray.settings import ReplicaSettings
from shohin.image.settings import ImageSettings, RenderOptions
from shohin.runtime.options import GenerationOptions
from shohin.runtime.settings import EngineSettings

if TYPE_CHECKING:
    from prometheus_client import Counter

    from shohin.kernels.backend import Progress


def serve(
    engine: EngineSettings,
    models: ModelSettings,
    images: Annotated[ImageSettings, Omit(EngineSettings.__struct_fields__)],
    picture: Annotated[RenderOptions, Omit({"seed"})],
    server: ServerSettings,
    scale: ReplicaSettings,
    defaults: Annotated[GenerationOptions, Omit(NO_DEFAULT)],
) -> None:
    """Serve models over the HTTP APIs of OpenAI, Anthropic and Ollama.

    Flags for sampling and for pictures set the defaults for requests that leave those fields out.
    """
    groups = images, picture, defaults, models, engine  # where two have a name, the later has its flag
    values = {name: value for group in groups for name, value in msgspec.structs.asdict(group).items()}
    lineup = Lineup.parse({name: values[name] for name in SETTING_NAMES})
    gc.disable()  # until the model is loaded: importing and loading make many objects, and little garbage
    import anyio
    from prometheus_client import Counter

    from shohin.api.cli.stderr import unblock_stderr
    from shohin.api.http.connections import loop_options
    from shohin.api.logs import configure_logging

    meaning = "Log lines that stderr had no room for."
    dropped = Counter("dropped_log_lines", meaning, namespace=engine.metrics_prefix, registry=None)
    unblock_stderr(dropped.inc)
    configure_logging(server.log_level, server.log_format)
    if scale.replicas or scale.ray_address:
        anyio.run(_serve_replicas, scale, lineup, server, backend_options=loop_options("asyncio"))
    else:
        anyio.run(
            _serve, lineup, server, dropped, backend=server.loop, backend_options=loop_options(server.loop)
        )


async def _serve(lineup: Lineup, settings: ServerSettings, dropped: "Counter") -> None:
    from shohin.api.cli.greeting import greet, local_facts
    from shohin.api.cli.session import loading
    from shohin.api.cli.signals import on_stop_signals
    from shohin.api.http.server import Server, log

    @contextmanager
    def starting() -> Iterator["Progress"]:
        with loading(log.info, bars=settings.log_format == "console") as progress:
            yield progress
        collector.take_over()

    server = Server(settings, lineup)
    server.service.meters.process.register(dropped)
    with on_stop_signals(server.stop):
        await server.run(starting(), lambda: greet(server.url, settings, local_facts(server.catalog)))


async def _serve_replicas(scale: ReplicaSettings, lineup: Lineup, settings: ServerSettings) -> None:
    from shohin.api.cli.greeting import greet, replica_facts
    from shohin.api.cli.signals import on_stop_signals
    from shohin.api.ray.server import GatewayServer

    server = GatewayServer(scale, lineup, settings)
    with server.ray(), on_stop_signals(server.stop):
        collector.take_over()
        await server.run(lambda: greet(server.url, settings, replica_facts(scale, lineup)))
