"""The life of `shohin serve --replicas`: listen, reach Ray, place the replicas, serve, drain, remove them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from anyio.to_thread import run_sync

from shohin.api.catalog.lineup import Lineup
from shohin.api.http.server import BaseServer, log
from shohin.api.http.settings import ServerSettings
from shohin.api.ray.cluster import open_ray
from shohin.api.ray.gateway import Gateway
from shohin.api.ray.settings import ReplicaSettings, check_replicable
from shohin.errors import SettingsError
from shohin.host import usable_cores

if TYPE_CHECKING:
    from shohin.api.ray.deployment import Deployment

_POLL_SECONDS = 0.5


class GatewayServer(BaseServer):
    """A server with replicas in place of an engine. No proxy of Ray's is started, which saves a hop.

    Within `with server.ray()`, await `server.run()`.
    """

    def __init__(self, scale: ReplicaSettings, lineup: Lineup, settings: ServerSettings) -> None:
        if scale.replicas is None:
            raise SettingsError("--ray-address needs --replicas")
        check_replicable(lineup)
        if settings.loop != "asyncio":
            raise SettingsError("--replicas needs --loop asyncio, which is what Ray runs on")
        if not (find_spec("ray") and find_spec("fastapi")):  # Ray without its `serve` extra lacks the second
            raise SettingsError('--replicas needs Ray Serve: pip install "ray[serve]"')
        self._gateway = Gateway(settings, lineup.engine)
        super().__init__(self._gateway, lineup.engine.reader_timeout)
        self._count, self._address = scale.replicas, scale.ray_address
        self._lineup = lineup

    @contextmanager
    def ray(self) -> Iterator[None]:
        """Entering blocks, and replaces the handler of SIGTERM. Do it on the main thread."""
        cores = usable_cores()
        wanted = self._count * (self._lineup.engine.threads or 1)
        if self._address is None and wanted > cores:
            log.warning("the replicas have more threads than there are cores", threads=wanted, cores=cores)
        log.info("joining Ray" if self._address else "starting Ray")
        with open_ray(self._address, max(cores, wanted)):
            yield

    async def run(self, on_ready: Callable[[], None] = lambda: None) -> None:
        """Serve until `stop`. Raise if the replicas cannot start, or are removed."""
        await self.answer_during(lambda: self._live(on_ready))

    async def _live(self, on_ready: Callable[[], None]) -> None:
        from shohin.api.ray.deployment import Deployment  # only now that Ray's environment is set

        deployment = Deployment(self._count, self._lineup, self._gateway.settings)
        try:
            await self._serve(deployment, on_ready)
        finally:
            if self._address:  # a private Ray takes its replicas with it
                await run_sync(deployment.remove)

    async def _serve(self, deployment: "Deployment", on_ready: Callable[[], None]) -> None:
        fleet = await run_sync(lambda: deployment.start(may_grow=self._address is not None))
        while not await run_sync(deployment.is_up):
            if await self.stops_within(_POLL_SECONDS):
                return
        watching = await self._gateway.connect(fleet)
        try:
            log.info("ready", url=self.url, replicas=self._count)
            on_ready()
            while not await self.stops_within(_POLL_SECONDS):
                if self._gateway.status != "ok":
                    await run_sync(deployment.is_up)  # which raises if no replica is going to come back
            await self.drain()
        finally:
            watching.cancel()
