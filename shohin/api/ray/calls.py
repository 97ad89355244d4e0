"""An HTTP request and its reply, in the form in which they travel through Ray."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Mapping

import anyio
import msgspec

from shohin.api.http.exchange import AsgiApp, Message, current_exchange

DISCONNECT = {"type": "http.disconnect"}

# A piece costs Ray far more than a token costs a fast engine, so open streams share a budget of them.
_PIECES_PER_SECOND = 250
_LONGEST_PAUSE = 0.25
_PROMPT_PIECES = 3  # never held back: the head, an opening event and the first token

_HOLD_SECONDS = 10.0  # a hold lapses unless it is renewed, so that it cannot outlive its gateway

_running: set[asyncio.Future[None]] = set()  # the loop holds its tasks only weakly


class Call(msgspec.Struct, frozen=True):
    method: str
    path: str
    headers: dict[str, str] = {}
    body: bytes = b""
    prefixes: tuple[bytes, ...] = ()  # for the router
    shunned: frozenset[str] = frozenset()  # likewise: the replicas that have failed or fallen silent
    home: str | None = None  # likewise: the replica that has stored what the request refers to
    name: str = msgspec.field(default_factory=lambda: secrets.token_hex(8))  # request ids may repeat


class Head(msgspec.Struct, frozen=True):
    status: int
    headers: dict[str, str]


class Piece(msgspec.Struct, frozen=True):
    """All of a reply that was written since the last piece. The first one that has any of it has the head."""

    head: Head | None
    body: bytes
    about: dict[str, str | None] = {}  # for the gateway's log


def start_call(
    app: AsgiApp, scope: Message, inbox: asyncio.Queue[Message], send: object
) -> asyncio.Future[None]:
    """Run `app` in a task of its own, which is ended by putting `DISCONNECT` in its inbox.

    Ray ends a call by cancelling it, and Quart, if it is cancelled, leaves the view running.
    """
    task = asyncio.ensure_future(app(scope, inbox.get, send))
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


class Answerer:
    """Runs calls through an application.

    Ray takes a reply as fast as it is made, however slowly it is read. So the gateway says which readers
    are behind, and the writes of those calls block here as they would on a socket.
    """

    def __init__(self, app: AsgiApp) -> None:
        self._app = app
        self._held_until: dict[str, float] = {}
        self._holds_changed = asyncio.Event()
        self._streams: set[str] = set()

    def hold(self, behind: Mapping[str, bool]) -> None:
        """Hold or release calls, by name. Those of other replicas do no harm."""
        now = asyncio.get_running_loop().time()
        self._held_until |= {name: now + _HOLD_SECONDS if held else now for name, held in behind.items()}
        self._held_until = {name: until for name, until in self._held_until.items() if until > now}
        self._holds_changed.set()
        self._holds_changed = asyncio.Event()

    async def answer(self, call: Call) -> AsyncGenerator[Piece]:
        """Closing the iterator looks to the application like a client that has left."""
        now = asyncio.get_running_loop().time
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": call.body})
        head: Head | None = None
        written: list[bytes] = []
        about: dict[str, str | None] = {}
        stirred = asyncio.Event()

        async def send(message: Message) -> None:
            nonlocal head
            if exchange := current_exchange.get(None):
                about.update(exchange.about)
            if message["type"] == "http.response.start":
                head = _head(message)
            elif message.get("body"):
                while self._held_until.get(call.name, 0) > now():
                    with anyio.move_on_after(self._held_until[call.name] - now()):
                        await self._holds_changed.wait()
                written.append(message["body"])
            stirred.set()

        task = start_call(self._app, _scope(call), inbox, send)
        task.add_done_callback(lambda _: stirred.set())
        sent = 0
        try:
            while head or written or not task.done():
                await stirred.wait()
                stirred.clear()
                if head or written:
                    piece, head = Piece(head, b"".join(written), dict(about)), None
                    written.clear()
                    sent += 1
                    if sent >= _PROMPT_PIECES:  # a request that is still queued takes none of the budget
                        self._streams.add(call.name)
                    due = now() + min(len(self._streams) / _PIECES_PER_SECOND, _LONGEST_PAUSE)
                    yield piece
                    if sent >= _PROMPT_PIECES and (pause := due - now()) > 0:
                        await asyncio.wait([task], timeout=pause)
            task.result()
        finally:
            self._streams.discard(call.name)
            inbox.put_nowait(DISCONNECT)


def _head(start: Message) -> Head:
    headers = {name.decode().lower(): value.decode("latin-1") for name, value in start["headers"]}
    return Head(start["status"], headers)


def _scope(call: Call) -> Message:
    headers = {"host": "replica", **call.headers}
    return {
        "type": "http",
        "asgi": {"version": "3.0"},
        "http_version": "1.1",
        "scheme": "http",
        "method": call.method,
        "path": call.path,
        "query_string": b"",
        "headers": [(name.encode(), value.encode("latin-1")) for name, value in headers.items()],
    }
