"""The front of a set of replicas. It keeps the key, the limits and the drain, and passes requests on."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, Protocol

import anyio
import msgspec
from quart import Response, request

from shohin.api.http.body import Fields
from shohin.api.http.errors import HttpError, unavailable
from shohin.api.http.exchange import current_exchange
from shohin.api.http.routes import Route
from shohin.api.http.service import Service, Status
from shohin.api.http.settings import ServerSettings
from shohin.api.ray.affinity import prefix_keys
from shohin.api.ray.calls import Call, Head, Piece
from shohin.api.ray.reports import merge_metrics, merge_workloads
from shohin.runtime.logs import get_log

log = get_log(__name__)

_LOOK_SECONDS = 1.0
_OWN_HEADERS = ("x-request-id", "content-length", "connection")


class Replicas(Protocol):
    def answer(self, call: Call) -> AsyncGenerator[Piece]: ...

    async def poll(self, method: str, *arguments: object) -> dict[str, Any]: ...


class Gateway(Service):
    """A service whose engines are elsewhere. It is ready while any of them is."""

    def __init__(self, settings: ServerSettings, *, by_prefix: bool) -> None:
        super().__init__(settings, {})
        self._by_prefix = by_prefix
        self._replicas: Replicas | None = None
        self._any_ready = False
        self._failed: frozenset[str] = frozenset()  # replicas that Ray has yet to replace
        self._unanswered: set[anyio.CancelScope] = set()
        self._writing: set[str] = set()  # calls that are waiting for their readers
        self._held: set[str] = set()

    @property
    def condition(self) -> Status:
        return "ok" if self._any_ready else "loading"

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
            return  # one stuck replica says nothing of the others; Ray will replace it
        was_ready, self._any_ready = self._any_ready, "ok" in statuses.values()
        self._failed = frozenset(name for name, status in statuses.items() if status != "ok")
        if was_ready and not self._any_ready:
            log.error("no replica is ready; requests are refused until Ray has started another")
        if not statuses:
            for scope in self._unanswered:  # Ray would keep them waiting until there was a replica
                scope.cancel()

    def _connected(self) -> Replicas:
        if self._replicas is None:
            raise self.refusal()
        return self._replicas

    async def answer(self, route: Route, fields: Fields) -> Any:
        if route.public:
            return await route.view(self, fields)
        if route.path == "/metrics":
            return merge_metrics(await self._gather("metrics"))
        if route.path == "/admin/workload-stats":
            return {"status": self.status, **merge_workloads(await self._gather("workload"))}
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
            shunned=self._failed,
            home=route.home(fields) if route.home else None,
        )

    async def _forward(self, route: Route, call: Call) -> Response | bytes:
        exchange = current_exchange.get()
        head = Head(500, {})
        body: list[bytes] = []  # of a stream, only the latest events
        try:
            with self.open_request(), self._while_any_replica_lives() as scope:
                async with aclosing(self._connected().answer(call)) as pieces:
                    async for piece in pieces:
                        if piece.head:
                            self._unanswered.discard(scope)
                            head = await _begin(piece.head)
                        if exchange.started:
                            await self._write(call, piece.body)
                            body = [piece.body] if b"data: " in piece.body else body
                        else:
                            body.append(piece.body)
        except HttpError as error:
            if exchange.started:
                return route.errors.event(error, b"".join(body))
            raise
        return b"" if exchange.started else Response(b"".join(body), head.status, head.headers)

    @contextmanager
    def _while_any_replica_lives(self) -> Iterator[anyio.CancelScope]:
        with anyio.CancelScope() as scope:
            self._unanswered.add(scope)
            try:
                yield scope
            finally:
                self._unanswered.discard(scope)
        if scope.cancelled_caught:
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
            raise unavailable("a replica is not answering", "replica_lost") from None
        if not reports:
            raise _none_ready()
        return reports


def _none_ready() -> HttpError:
    return unavailable("no replica is ready", "loading")


async def _begin(head: Head) -> Head:
    """The head without what the gateway writes itself. That of a stream is sent at once."""
    headers = {name: value for name, value in head.headers.items() if name not in _OWN_HEADERS}
    if headers.get("content-type", "").startswith("text/event-stream"):
        await current_exchange.get().start(headers)
    return Head(head.status, headers)
