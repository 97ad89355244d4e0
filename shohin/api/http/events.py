"""Replies that are streams, as a rule of server-sent events."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import anyio
import msgspec

from shohin.api.http.exchange import current_exchange

Write = Callable[[bytes], Awaitable[None]]

EVENT_STREAM = "text/event-stream"
DONE = b"data: [DONE]\n\n"

_COMMENT = b": keep-alive\n\n"
_HEADERS = {
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would hold the events back
}
_encode = msgspec.json.Encoder().encode


def event(payload: msgspec.Struct | dict[str, object]) -> bytes:
    return b"data: %b\n\n" % _encode(payload)


def named_event(kind: str, **fields: object) -> bytes:
    """An event whose name is also its `type`."""
    return b"event: %b\n%b" % (kind.encode(), event({"type": kind, **fields}))


def open_event_stream(keep_alive: float) -> AbstractAsyncContextManager[Write]:
    return open_stream(f"{EVENT_STREAM}; charset=utf-8", keep_alive, _COMMENT)


@asynccontextmanager
async def open_stream(content_type: str, keep_alive: float, filler: bytes) -> AsyncIterator[Write]:
    """Send the headers and give a function that writes. `filler` ends any silence of `keep_alive` s."""
    exchange = current_exchange.get()
    silent = True

    def write(data: bytes) -> Awaitable[None]:
        nonlocal silent
        silent = False
        return exchange.write(data)

    async def break_silences() -> None:
        # Looking twice a period costs a token one flag, where a timeout would cost it a timer.
        nonlocal silent
        while True:
            await anyio.sleep(keep_alive / 2)
            if silent:
                await exchange.write(filler)
            silent = True

    await exchange.start({"content-type": content_type, **_HEADERS})
    async with anyio.create_task_group() as tasks:
        if keep_alive:
            tasks.start_soon(break_silences)
        yield write
        tasks.cancel_scope.cancel()
