"""The front of a set of replicas. It keeps the key, the limits and the drain, and passes requests on."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Protocol

import anyio
import msgspec
from quart import Response, request

from shohin.api.http.body import Fields
from shohin.api.http.errors import HttpError, unavailable
from shohin.api.http.exchange import current_exchange
from shohin.api.http.meters import as_text
from shohin.api.http.reports import merge_metrics, merge_workloads
from shohin.api.http.route import Route
from shohin.api.http.service import Service, Status
from shohin.api.http.settings import ServerSettings
from shohin.api.ray.affinity import prefix_keys
from shohin.api.ray.calls import Call, Head, Piece
from shohin.runtime.logs import get_log
from shohin.runtime.settings import EngineSettings

log = get_log(__name__)

_LOOK_SECONDS = 1.0
_REPLACED_SECONDS = 300.0  # by then Ray has given up on a silent replica
_OWN_HEADERS = ("x-request-id", "content-length", "connection")


class Replicas(Protocol):
    def answer(self, call: Call) -> AsyncGenerator[Piece]:
        """The first piece is empty, and says only that a replica has accepted the call."""

    async def poll(self, method: str, *arguments: object) -> dict[str, Any]: ...


class Gateway(Service):
    """A service whose engines are elsewhere. It is ready while any of them is."""

    def __init__(self, settings: ServerSettings, engine: EngineSettings) -> None:
        super().__init__(settings, engine.metrics_prefix)
        self._by_prefix = engine.prefix_cache
        self._replicas: Replicas | None = None
        self._statuses: dict[str, Status] = {}  # of the replicas that answered last time
        self._silent_since: dict[str, float] = {}
        self._unaccepted: set[anyio.CancelScope] = set()
        self._writing: set[str] = set()  # calls that are waiting for their readers
        self._held: set[str] = set()

    @property
    def condition(self) -> Status:
        return "ok" if "ok" in self._statuses.values() else "loading"

    def refusal(self) -> HttpError:
        return _none_ready() if self._replicas and self.status == "loading" else super().refusal()

    async def connect(self, replicas: Replicas) -> asyncio.Task[None]:
        """Gives the task that keeps in touch with the replicas, which the caller must keep."""
        self._replicas = replicas
        await self._look()
        return asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            try:
                await self._look()
            except Exception:
                log.exception("could not ask after the replicas")

    async def _look(self) -> None:
        """Tell the replicas which readers are behind, and learn which replicas are ready."""
        behind = dict.fromkeys(self._held, False) | dict.fromkeys(self._writing, True)
        self._held = set(self._writing)
        try:
            statuses = await self._connected().poll("check_in", behind)
        except TimeoutError:
            return  # there is nowhere else to send a request, and it may be this process that was held up
        now, was_ready = time.monotonic(), self.condition == "ok"
        silent, self._statuses = self._statuses.keys() - statuses.keys(), statuses
        for name in silent:
            log.warning("a replica has died or is not answering; requests go round it", replica=name)
        self._silent_since = {
            name: since
            for name, since in (self._silent_since | dict.fromkeys(silent, now)).items()
            if name not in statuses and now - since < _REPLACED_SECONDS
        }
        if was_ready and self.condition != "ok":
            log.error("no replica is ready; requests are refused until Ray has started another")
        if silent:
            for scope in self._unaccepted:
                scope.cancel()

    def _connected(self) -> Replicas:
        if self._replicas is None:
            raise self.refusal()
        return self._replicas

    async def answer(self, route: Route, fields: Fields) -> Any:
        if route.public:
            return await route.view(self, fields)
        if route.path == "/metrics":
            scrapes = await self._gather("metrics") | {"gateway": self.meters.collect()}
            return as_text(merge_metrics(scrapes, "replica"))
        if route.path == "/admin/workload-stats":
            return {"status": self.status, **merge_workloads(await self._gather("workload"), "replicas")}
        return await self._forward(route, self._call(route, fields))

    def _call(self, route: Route, fields: Fields) -> Call:
        headers = {"x-request-id": str(current_exchange.get().request_id)}
        if trace := request.headers.get("traceparent"):
            headers["traceparent"] = trace
        prompt = [fields.get(name) for name in ("cache_salt", *route.prompt)]
        return Call(
            route.method,
            request.path,
            headers,
            body=msgspec.json.encode(fields) if route.request else b"",
            prefixes=prefix_keys(prompt) if self._by_prefix and route.prompt else (),
            home=route.home(fields) if route.home else None,
        )

    async def _forward(self, route: Route, call: Call) -> Response | bytes:
        exchange = current_exchange.get()
        head = Head(500, {})
        body: list[bytes] = []  # of a stream, only the latest events
        try:
            with self.open_request():
                async with aclosing(await self._place(call)) as pieces:
                    async for piece in pieces:
                        exchange.about = piece.about
                        if piece.head:
                            head = await _begin(piece.head, route)
                        if exchange.started:
                            await self._write(call, piece.body)
                            body = [piece.body] if b"data: " in piece.body else body
                        else:
                            body.append(piece.body)
        except HttpError as error:
            if exchange.started:
                error.note()
                return route.errors.event(error, b"".join(body))
            raise
        return b"" if exchange.started else Response(b"".join(body), head.status, head.headers)

    async def _place(self, call: Call) -> AsyncGenerator[Piece]:
        """The reply of a replica that has accepted the call. Ray would wait for a silent one, or for any."""
        while self.condition == "ok":
            failed = (name for name, status in self._statuses.items() if status != "ok")
            shunned = frozenset([*failed, *self._silent_since])
            pieces = self._connected().answer(msgspec.structs.replace(call, shunned=shunned))
            with anyio.CancelScope() as scope:
                self._unaccepted.add(scope)
                try:
                    await anext(pieces)
                    return pieces
                finally:
                    self._unaccepted.remove(scope)
        raise _none_ready()

    async def _write(self, call: Call, data: bytes) -> None:
        self._writing.add(call.name)
        try:
            await current_exchange.get().write(data)
        finally:
            self._writing.remove(call.name)

    async def _gather(self, method: str) -> dict[str, Any]:
        try:
            reports = await self._connected().poll(method)
        except TimeoutError:
            raise unavailable("no replica is answering", "replica_lost") from None
        if not reports:
            raise _none_ready()
        return reports


def _none_ready() -> HttpError:
    return unavailable("no replica is ready", "loading")


async def _begin(head: Head, route: Route) -> Head:
    """The head without what the gateway writes itself. That of a stream is sent at once."""
    headers = {name: value for name, value in head.headers.items() if name not in _OWN_HEADERS}
    if headers.get("content-type", "").startswith(route.stream_type):
        await current_exchange.get().start(headers)
    return Head(head.status, headers)
