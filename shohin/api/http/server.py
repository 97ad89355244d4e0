"""A server's life: listen, load, serve, drain, close."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext

import anyio

from shohin.api.catalog.catalog import Catalog
from shohin.api.catalog.lineup import Lineup
from shohin.api.engine import Device
from shohin.api.http.access import is_loopback
from shohin.api.http.app import create_app
from shohin.api.http.connections import Connections, stack_for
from shohin.api.http.listener import listen, url_of
from shohin.api.http.service import Service
from shohin.api.http.settings import ServerSettings
from shohin.errors import EngineError, ShohinError
from shohin.kernels.backend import Progress, no_progress
from shohin.runtime.logs import get_log

log = get_log(__name__)

_HEALTH_POLL_SECONDS = 0.5
_IN_SILENCE = nullcontext(no_progress)


class BaseServer:
    """The socket of a service. Make it on the loop that the settings name; it listens from then on."""

    def __init__(self, service: Service, reader_timeout: float) -> None:
        self.service = service
        # The engine gives up on a stalled reader first, so that one who wakes is told why.
        stall_seconds = 2 * reader_timeout + 30
        self._listener = listen(service.settings.host, service.settings.port, stall_seconds)
        self.url = url_of(self._listener)
        self._on_loopback = is_loopback(self._listener.getsockname()[0])
        self._stopping = anyio.Event()
        self._closing = anyio.Event()

    def stop(self) -> None:
        """Begin to drain. A second call ends the open requests at once."""
        if self._stopping.is_set():
            self.service.end_requests()
        self._stopping.set()

    async def stops_within(self, seconds: float) -> bool:
        with anyio.move_on_after(seconds):
            await self._stopping.wait()
        return self._stopping.is_set()

    async def drain(self) -> None:
        log.info("draining", seconds=self.service.settings.drain_timeout)
        await self.service.drain()

    async def answer_during(self, life: Callable[[], Awaitable[None]]) -> None:
        """Answer connections until `life` returns or raises."""
        log.info("listening", url=self.url)
        if not self._on_loopback and not self.service.settings.api_key:
            log.warning("anyone who can reach this address can use the model; set --api-key", url=self.url)
        failure = None
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._answer_connections)
            try:
                await life()
            except ShohinError as error:
                failure = error  # raised below, once the streams that it ended have said so
            self._closing.set()
        if failure:
            raise failure
        log.info("stopped")

    async def _answer_connections(self) -> None:
        # On asyncio the thread that decodes large bodies never ends, so it is there from the start.
        stack = await anyio.to_thread.run_sync(stack_for, self.service.settings.loop)
        app = create_app(stack.framework, self.service, on_loopback=self._on_loopback)
        await Connections(app, stack).serve(self._listener, self._closing)


class Server(BaseServer):
    """Models in this process."""

    def __init__(self, settings: ServerSettings, lineup: Lineup) -> None:
        engine = lineup.engine
        reader_timeout = max(each.settings["reader_timeout"] for each in lineup.offers if not each.is_image)
        super().__init__(Service(settings, engine.metrics_prefix), reader_timeout)
        self.catalog = Catalog(lineup, Device(engine.threads))
        self._starting = anyio.CancelScope()

    def stop(self) -> None:
        super().stop()
        self._starting.cancel()

    async def run(
        self,
        starting: AbstractContextManager[Progress] = _IN_SILENCE,
        on_ready: Callable[[], None] = lambda: None,
    ) -> None:
        """Serve until `stop`. Raise if no model can be loaded, or an engine dies."""

        async def life() -> None:
            async with self.catalog.running():
                with self._starting, starting as progress:
                    await self.catalog.start(progress)
                if not self._starting.cancelled_caught:
                    await self._serve(on_ready)

        await self.answer_during(life)

    async def _serve(self, on_ready: Callable[[], None]) -> None:
        catalog, first = self.catalog, self.catalog.entries[0]
        self.service.open(catalog)
        others = (
            {"other_models": [entry.name for entry in catalog.entries[1:]]} if catalog.entries[1:] else {}
        )
        log.info("ready", url=self.url, model=first.name, context_length=first.context_length, **others)
        on_ready()
        while catalog.healthy and not await self.stops_within(_HEALTH_POLL_SECONDS):
            self.service.tidy_if_idle()
        if catalog.healthy:
            await self.drain()
        if not catalog.healthy:
            raise EngineError("the engine has failed; the log above says why")
