"""The front of a set of replicas. It keeps the key, the limits and the drain, and passes requests on."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, Protocol

import msgspec
from quart import Response, request

from shohin.api.http.body import Fields
from shohin.api.http.errors import HttpError, unavailable
from shohin.api.http.events import event
from shohin.api.http.exchange import current_exchange
from shohin.api.http.routes import Route
from shohin.api.http.service import Service, Status
from shohin.api.http.settings import ServerSettings
from shohin.api.ray.affinity import prefix_keys
from shohin.api.ray.calls import Call, Head, Piece
from shohin.api.ray.reports import merge_metrics, merge_workloads

LOOK_SECONDS = 1.0

_OWN_HEADERS = ("x-request-id", "content-length", "connection")
_NUMBERED_EVENT = re.compile(rb'^data: \{"type":"[\w.]+","sequence_number":(\d+)', re.MULTILINE)


class Replicas(Protocol):
    def answer(self, call: Call) -> AsyncGenerator[Piece]: ...

    async def poll(self, method: str) -> dict[str, Any]: ...


class Gateway(Service):
    """A service whose engines are elsewhere. It is ready while any of them is."""

    def __init__(self, settings: ServerSettings, *, by_prefix: bool) -> None:
        super().__init__(settings, {})
        self._by_prefix = by_prefix
        self._replicas: Replicas | None = None
        self._any_ready = False

    @property
    def status(self) -> Status:
        return "draining" if self._draining else "ok" if self._any_ready else "loading"

    @property
    def engine(self) -> Replicas:  # type: ignore[override]
        if self._replicas is None:
            raise self._refusal()
        return self._replicas

    async def connect(self, replicas: Replicas) -> None:
        self._replicas = replicas
        await self.look()

    async def look(self) -> None:
        """Bring `status` up to date. Call it every `LOOK_SECONDS`."""
        with suppress(TimeoutError):  # one stuck replica says nothing of the others; Ray will replace it
            self._any_ready = "ok" in (await self.engine.poll("status")).values()

    async def answer(self, route: Route, fields: Fields) -> Any:
        if route.public:
            return await route.view(self, fields)
        if route.path == "/metrics":
            return merge_metrics(await self._gather("metrics"))
        if route.path == "/admin/workload-stats":
            return {"status": self.status, **merge_workloads(await self._gather("workload"))}
        return await self._forward(self._call(fields))

    def _call(self, fields: Fields) -> Call:
        headers = {"x-request-id": str(current_exchange.get().request_id)}
        if trace := request.headers.get("traceparent"):
            headers["traceparent"] = trace
        if request.method != "POST":
            return Call("GET", request.path, headers)
        prefixes = prefix_keys(fields) if self._by_prefix else ()
        return Call("POST", request.path, headers, msgspec.json.encode(fields), prefixes)

    async def _forward(self, call: Call) -> Response | bytes:
        exchange = current_exchange.get()
        head = Head(500, {})
        body: list[bytes] = []  # of a stream, only the latest events
        try:
            with self.admit():
                async with aclosing(self.engine.answer(call)) as pieces:
                    async for piece in pieces:
                        if piece.head:
                            head = await _begin(piece.head)
                        if exchange.started:
                            await exchange.write(piece.body)
                            body = [piece.body] if b"data: " in piece.body else body
                        else:
                            body.append(piece.body)
        except HttpError as error:
            if exchange.started and call.path == "/v1/responses":
                return _responses_error(error, b"".join(body))
            raise
        return b"" if exchange.started else Response(b"".join(body), head.status, head.headers)

    async def _gather(self, method: str) -> dict[str, Any]:
        try:
            reports = await self.engine.poll(method)
        except TimeoutError:
            raise unavailable("a replica is not answering", "replica_lost") from None
        if not reports:
            raise unavailable("no replica is ready", "loading")
        return reports


async def _begin(head: Head) -> Head:
    """The head without what the gateway writes itself. That of a stream is sent at once."""
    headers = {name: value for name, value in head.headers.items() if name not in _OWN_HEADERS}
    if headers.get("content-type", "").startswith("text/event-stream"):
        await current_exchange.get().start(headers)
    return Head(head.status, headers)


def _responses_error(error: HttpError, latest: bytes) -> bytes:
    """The Responses API names and numbers its events, and has the error's fields at the top."""
    detail = error.reply.error
    number = max(map(int, _NUMBERED_EVENT.findall(latest)), default=-1) + 1
    flat = {"code": detail.code, "message": detail.message, "param": detail.param}
    return b"event: error\n" + event({"type": "error", "sequence_number": number, **flat, "error": detail})
