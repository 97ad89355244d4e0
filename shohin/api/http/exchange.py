"""One request and its reply, seen from outside Quart, so that it spans the whole of a stream."""

import logging
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

import anyio
from structlog.contextvars import bound_contextvars

from shohin.runtime.logs import get_log
from shohin.runtime.request_id import RequestId, trace_fields

log = get_log(__name__)

_PIECE_BYTES = 1 << 20  # each layer below copies what it is given, and holds the loop meanwhile

Message = dict[str, Any]
Send = Callable[[Message], Awaitable[None]]
Receive = Callable[[], Awaitable[Message]]
AsgiApp = Callable[[Any, Any, Any], Awaitable[None]]

current_exchange: ContextVar["Exchange"] = ContextVar("current_exchange")


class Exchange:
    """A view may `start` the reply and `write` to it; whatever it then returns is the end of the body.

    A stream is thus written inside the `async with` that owns it, and no disconnect can skip its cleanup.
    """

    def __init__(self, request_id: RequestId, receive: Receive, send: Send, *, uploading: bool) -> None:
        self.request_id = request_id
        self.headers = {"x-request-id": str(request_id)}  # added to the reply, whatever it is
        self.route = "other"  # the rule that matched, since a path may be anything
        self.status: int | None = None
        self.about: dict[str, str | None] = {}  # for the log: its `model`, and any error's `code` and `param`
        self.finished = False
        self._receive = receive
        self._send = send
        self._uploading = uploading  # an HTTP/1 body has yet to arrive in full

    @property
    def started(self) -> bool:
        return self.status is not None

    async def start(self, headers: dict[str, str]) -> None:
        self.headers |= headers
        await self.send({"type": "http.response.start", "status": 200, "headers": []})

    def write(self, data: bytes) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def receive(self) -> Message:
        message = await self._receive()
        self._uploading &= bool(message.get("more_body"))
        return message

    async def send(self, message: Message) -> None:
        if message["type"] != "http.response.start":
            body = memoryview(message.get("body", b""))
            while len(body) > _PIECE_BYTES:
                await self.write(body[:_PIECE_BYTES].tobytes())
                await anyio.lowlevel.checkpoint()
                body = body[_PIECE_BYTES:]
            self.finished = not message.get("more_body")
            # Quart takes the end of a reply for a disconnect. On trio that would cancel Hypercorn
            # before it had closed the connection, or started its idle timer.
            with anyio.CancelScope(shield=self.finished):
                await self._send({**message, "body": body.tobytes()})
        elif not self.started:
            self.status = message["status"]
            if self._uploading:  # Hypercorn may close the connection unannounced, and a client reuse it
                self.headers["connection"] = "close"
            added = [(name.encode(), value.encode("latin-1")) for name, value in self.headers.items()]
            await self._send({**message, "headers": [*message["headers"], *added]})


class Exchanges:
    """ASGI middleware that gives each request an `Exchange`, its ids in every log line, and a last line."""

    def __init__(self, app: AsgiApp, count_reply: Callable[[str, int | None], None]) -> None:
        self._app = app
        self._count_reply = count_reply

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})  # before a handshake, this is a 403
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers = {name: value.decode("latin-1") for name, value in scope["headers"]}
        request_id = RequestId.from_header(headers.get(b"x-request-id"))
        has_body = headers.get(b"content-length", "0") != "0" or b"transfer-encoding" in headers
        exchange = Exchange(request_id, receive, send, uploading=has_body and scope["http_version"] < "2")
        current_exchange.set(exchange)
        began = time.perf_counter()
        trace = trace_fields(headers.get(b"traceparent"))
        with bound_contextvars(request_id=str(request_id), **trace):
            try:
                await self._app(scope, exchange.receive, exchange.send)
            finally:
                self._count_reply(exchange.route, exchange.status)
                is_probe = scope["method"] not in ("POST", "DELETE") and exchange.status in (200, 503)
                log.log(
                    logging.DEBUG if is_probe else logging.INFO,
                    "replied" if exchange.finished else "disconnected",
                    method=scope["method"],
                    path=scope["path"][:200],
                    status=exchange.status,
                    **exchange.about,
                    seconds=round(time.perf_counter() - began, 4),
                )
