"""What the routes share: the settings, the models once they have loaded, and the requests that are open."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

import anyio

from shohin import host
from shohin.api.collector import collector
from shohin.api.engine import Device, Engine
from shohin.api.http.errors import HttpError, unavailable
from shohin.api.http.foreign import Sieve
from shohin.api.http.meters import ServerMeters
from shohin.api.http.renderer import Renderer, open_images
from shohin.api.http.settings import ServerSettings
from shohin.api.http.store import Store
from shohin.api.images import ImageSession
from shohin.runtime.settings import EngineSettings

Status = Literal["loading", "ok", "draining", "failed"]

_REASONS: dict[Status, str] = {
    "loading": "the model is still loading",
    "draining": "the server is shutting down",
    "failed": "the engine has failed",
}


class Service:
    def __init__(
        self, settings: ServerSettings, defaults: Mapping[str, object], metrics_prefix: str, name: str = ""
    ) -> None:
        """A replica's `name` goes into the ids of what it stores, so that a gateway can find it again."""
        self.settings = settings
        self.defaults = defaults  # generation options, for requests that leave them out
        self.meters = ServerMeters(metrics_prefix)
        self.sieve = Sieve()
        self.store = Store(name or secrets.token_hex(4), settings.max_stored_bytes)
        self.tokenizing = anyio.CapacityLimiter(1)  # so that /tokenize cannot take the model's cores
        self.encoding = anyio.Lock()  # so that long replies together take one slice in a turn of the loop
        self.renderer: Renderer | None = None
        self._images: ImageSession | None = None
        self._engine: Engine | None = None
        self._draining = self._closed = False
        self._was_used = self._is_untidy = False
        self._open: set[anyio.CancelScope] = set()
        self._drained = anyio.Event()

    @property
    def status(self) -> Status:
        return "draining" if self._draining else self.condition

    @property
    def condition(self) -> Status:
        """The status of whatever does the work. A service whose engines are elsewhere overrides it."""
        if self._engine is None:
            return "loading"
        return "ok" if self._engine.healthy else "failed"

    @property
    def engine(self) -> Engine:
        if self._engine is None or self._closed:
            raise self.refusal()
        return self._engine

    async def load_images(self, engine: EngineSettings, device: Device) -> None:
        """Any image model loads before the engine, whose KV pool takes a share of the memory that is left."""
        if self.settings.image_model:
            self._images = await open_images(self.settings, engine, device)

    def open(self, engine: Engine) -> None:
        """Become ready."""
        if self._images:
            self.renderer = Renderer(self._images, engine, self.settings.max_queued_images)
        self._engine = engine

    async def close(self) -> None:
        """Release the image model. The engine is its caller's to close."""
        self._closed = True
        if self._images:
            await self._images.aclose()

    @contextmanager
    def admit(self) -> Iterator[Engine]:
        with self.open_request():
            yield self.engine

    @contextmanager
    def open_request(self) -> Iterator[None]:
        """Hold a drain back for the length of the block, which raises if the drain gives up on it."""
        if self.status != "ok":
            raise self.refusal()
        with anyio.CancelScope() as scope:
            self._open.add(scope)
            self._was_used = True
            try:
                yield
            finally:
                self._open.remove(scope)
                if self._draining and not self._open:
                    self._drained.set()
        if scope.cancelled_caught:
            raise self.refusal()

    def tidy_if_idle(self) -> None:
        """Give back the memory that requests have freed, once none has been open since the last call."""
        if self._was_used:
            self._was_used, self._is_untidy = bool(self._open), True
        elif self._is_untidy:
            self._is_untidy = False
            collector.catch_up()
            host.release_free_memory()

    async def drain(self) -> None:
        """Refuse new requests, and end those that are still open at the deadline."""
        self._draining = True
        if self._open:
            with anyio.move_on_after(self.settings.drain_timeout):
                await self._drained.wait()
        self.end_requests()

    def end_requests(self) -> None:
        for scope in self._open:
            scope.cancel()

    def refusal(self) -> HttpError:
        """What a request is told while `status` is not "ok"."""
        return unavailable(_REASONS[self.status], self.status)
