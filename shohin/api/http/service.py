"""What the routes share: the settings, the models, and the requests that are open."""

import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Annotated, Literal

import anyio
from msgspec import Meta
from structlog.contextvars import bind_contextvars

from shohin import host
from shohin.api.catalog.catalog import Catalog, Kind
from shohin.api.catalog.entry import Entry, Loaded
from shohin.api.catalog.facts import Ability
from shohin.api.collector import collector
from shohin.api.http.errors import HttpError, unavailable
from shohin.api.http.exchange import current_exchange
from shohin.api.http.foreign import Sieve
from shohin.api.http.meters import ServerMeters
from shohin.api.http.renderer import Renderer
from shohin.api.http.settings import ServerSettings
from shohin.api.http.store import Store

Status = Literal["loading", "ok", "draining", "failed"]
ModelName = Annotated[
    str,
    Meta(description="One that /v1/models lists. With a single model, any. Default: the first that fits."),
]

_REASONS: dict[Status, str] = {
    "loading": "the model is still loading",
    "draining": "the server is shutting down",
    "failed": "the engine has failed",
}


class Service:
    def __init__(self, settings: ServerSettings, metrics_prefix: str, name: str = "") -> None:
        """A replica's `name` goes into the ids of what it stores, so that a gateway can find it again."""
        self.settings = settings
        self.meters = ServerMeters(metrics_prefix)
        self.sieve = Sieve()
        self.store = Store(name or secrets.token_hex(4), settings.max_stored_bytes)
        self.tokenizing = anyio.CapacityLimiter(1)  # so that /tokenize cannot take the model's cores
        self.encoding = anyio.Lock()  # so that long replies together take one slice in a turn of the loop
        self.renderer = Renderer(metrics_prefix, settings.max_queued_images)
        self._catalog: Catalog | None = None
        self._draining = False
        self._was_used = self._is_untidy = False
        self._open: set[anyio.CancelScope] = set()
        self._drained = anyio.Event()

    @property
    def status(self) -> Status:
        return "draining" if self._draining else self.condition

    @property
    def condition(self) -> Status:
        """The status of whatever does the work. A service whose engines are elsewhere overrides it."""
        if self._catalog is None:
            return "loading"
        return "ok" if self._catalog.healthy else "failed"

    @property
    def catalog(self) -> Catalog:
        if self._catalog is None:
            raise self.refusal()
        return self._catalog

    def open(self, catalog: Catalog) -> None:
        """Become ready."""
        self._catalog = catalog

    def find(self, kind: type[Loaded] | None, name: str, ability: Ability | None = None) -> Entry:
        """The model that a request means, which its log lines name from now on."""
        entry = self.catalog.find(kind, name, ability)
        current_exchange.get().about["model"] = entry.name
        bind_contextvars(model=entry.name)
        return entry

    @asynccontextmanager
    async def borrow(
        self, kind: type[Kind], entry: Entry, keep_alive: float | None = None
    ) -> AsyncIterator[Kind]:
        """`Catalog.borrow`, as an open request."""
        with self.open_request():
            async with self.catalog.borrow(kind, entry, keep_alive) as model:
                yield model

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
