"""Making Hypercorn let go of a connection as soon as its client has.

Version 0.18 keeps the descriptor and three tasks of a closed connection until its idle timer runs out, so
a few new clients a second use up a usual limit of 1,024. It keeps them for ever if a write fails while a
pipelined request is waiting. It has no setting for either, and no way to pass in another class.
"""

import importlib
from functools import cache
from typing import Any

import anyio
from hypercorn.events import Closed, Event, RawData


@cache
def release_connections_promptly(loop: str) -> None:
    runner: Any = importlib.import_module(f"hypercorn.{loop}.run")

    class Connection(runner.TCPServer):  # type: ignore[misc]
        _is_over = False

        async def _read_data(self) -> None:
            handle = self.protocol.handle

            async def handle_until_closed(event: Event) -> None:
                await handle(event)
                if isinstance(event, Closed):
                    reading.cancel()

            with anyio.CancelScope() as reading:
                self.protocol.handle = handle_until_closed
                await super()._read_data()
            del self.protocol.handle
            self._is_over = True
            await self.idle_task.stop()

        async def _idle_timeout(self) -> None:
            if not self._is_over:  # a reply that ends after its client has left starts the timer again
                await super()._idle_timeout()

        async def protocol_send(self, event: Event) -> None:
            # A request is cancelled a few turns after its client leaves, and asyncio warns of each write.
            if loop == "asyncio" and isinstance(event, RawData) and self.writer.is_closing():
                await self.protocol.handle(Closed())
            else:
                await super().protocol_send(event)

    runner.TCPServer = Connection
