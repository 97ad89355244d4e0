"""An HTTP request and its reply, in the form in which they travel through Ray."""

import asyncio
import time
from collections.abc import AsyncGenerator

import msgspec

from shohin.api.http.exchange import AsgiApp, Message

DISCONNECT = {"type": "http.disconnect"}

# A piece costs Ray far more than a token costs a fast engine, so open streams share a budget of them.
_PIECES_PER_SECOND = 250
_LONGEST_PAUSE = 0.25
_PROMPT_PIECES = 3  # never held back: the head, an opening event and the first token

_running: set[asyncio.Future[None]] = set()  # the loop holds its tasks only weakly


class Call(msgspec.Struct, frozen=True):
    method: str
    path: str
    headers: dict[str, str] = {}
    body: bytes = b""
    prefixes: tuple[bytes, ...] = ()  # for the router


class Head(msgspec.Struct, frozen=True):
    status: int
    headers: dict[str, str]


class Piece(msgspec.Struct, frozen=True):
    """All of a reply that was written since the last piece. The first one has the head."""

    head: Head | None
    body: bytes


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


async def pieces_of(app: AsgiApp, call: Call) -> AsyncGenerator[Piece]:
    """The reply of `app`. Closing the iterator looks to the application like a client that has left."""
    inbox: asyncio.Queue[Message] = asyncio.Queue()
    inbox.put_nowait({"type": "http.request", "body": call.body})
    head: Head | None = None
    written: list[bytes] = []
    stirred = asyncio.Event()

    async def send(message: Message) -> None:
        nonlocal head
        if message["type"] == "http.response.start":
            headers = {name.decode().lower(): value.decode("latin-1") for name, value in message["headers"]}
            head = Head(message["status"], headers)
        elif message.get("body"):
            written.append(message["body"])
        stirred.set()

    task = start_call(app, _scope(call), inbox, send)
    task.add_done_callback(lambda _: stirred.set())
    sent = 0
    try:
        while head or written or not task.done():
            await stirred.wait()
            stirred.clear()
            if head or written:
                piece, head = Piece(head, b"".join(written)), None
                written.clear()
                sent += 1
                due = time.monotonic() + min(len(_running) / _PIECES_PER_SECOND, _LONGEST_PAUSE)
                yield piece
                if sent >= _PROMPT_PIECES and (pause := due - time.monotonic()) > 0:
                    await asyncio.wait([task], timeout=pause)
        task.result()
    finally:
        inbox.put_nowait(DISCONNECT)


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
