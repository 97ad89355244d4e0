"""Server-sent events."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio
import msgspec

from shohin.api.http.exchange import current_exchange

DONE = b"data: [DONE]\n\n"

_COMMENT = b": keep-alive\n\n"
_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would hold the events back
}
_encode = msgspec.json.Encoder().encode


def event(payload: msgspec.Struct | dict[str, object]) -> bytes:
    return b"data: %b\n\n" % _encode(payload)


def named_event(kind: str, **fields: object) -> bytes:
    """An event whose name is also its `type`."""
    return b"event: %b\n%b" % (kind.encode(), event({"type": kind, **fields}))


@asynccontextmanager
async def open_event_stream(keep_alive: float) -> AsyncIterator[Callable[[bytes], Awaitable[None]]]:
    """Send the headers and give a function that writes. A comment ends any silence of `keep_alive` s."""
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
                await exchange.write(_COMMENT)
            silent = True

    await exchange.start(_HEADERS)
    async with anyio.create_task_group() as tasks:
        if keep_alive:
            tasks.start_soon(break_silences)
        yield write
        tasks.cancel_scope.cancel()
