"""Accepting connections, and carrying their bytes to and from Hypercorn's protocols.

Hypercorn's own transport has no limit on connections, keeps a closed one's descriptor until its idle
timer runs out, never gives up on a blocked write, and starts several tasks for each request.
"""

import asyncio
import logging
import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import anyio
from anyio.abc import TaskGroup
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol import ProtocolWrapper
from hypercorn.typing import ConnectionState, WorkerContext

from shohin.api.http.exchange import AsgiApp
from shohin.runtime.logs import get_log

log = get_log(__name__)

_MOST_CONNECTIONS = 16_384
_MOST_SELECTED = 500  # Windows' select() takes 512 sockets, and the loop has a few of its own
_IDLE_SECONDS = 75  # longer than clients and balancers keep a connection, so they never reuse a closed one
_IDLE_SECONDS_WHEN_FULL = 1.0
_SWEEP_SECONDS = 1.0  # on Windows, asyncio hears Ctrl-C only when something else wakes it
_BACK_OFF_SECONDS = 0.1
_LAST_WRITES_SECONDS = 1.0
_READ_BYTES = 64 << 10


class Stack(NamedTuple):
    """The parts that differ between the event loops."""

    framework: Any
    context: WorkerContext
    open_tasks: Callable[[], Any]
    most_connections: int


def loop_options(loop: str) -> dict[str, Any]:
    """For anyio. Windows' default loop cannot wait until a socket is ready, except through another thread."""
    return {"loop_factory": asyncio.SelectorEventLoop} if loop == "asyncio" else {}


def stack_for(loop: str) -> Stack:
    if loop == "trio":
        from hypercorn.trio import task_group, worker_context
        from quart_trio import QuartTrio

        return Stack(QuartTrio, worker_context.WorkerContext(None), task_group.TaskGroup, _most_connections())
    from hypercorn.asyncio.task_group import TaskGroup as Tasks
    from hypercorn.asyncio.worker_context import WorkerContext as Context
    from quart import Quart

    most = min(_most_connections(), _MOST_SELECTED) if sys.platform == "win32" else _most_connections()
    return Stack(Quart, Context(None), lambda: Tasks(asyncio.get_running_loop()), most)


class Connections:
    """At the limit, a newcomer takes the place of an idle connection, or waits in the system's backlog."""

    def __init__(self, app: AsgiApp, stack: Stack) -> None:
        config = Config()
        config.include_server_header = False
        config.errorlog = logging.getLogger("hypercorn.error")
        self._protocol = partial(ProtocolWrapper, ASGIWrapper(app), config, stack.context)
        self._stack = stack
        self._most = stack.most_connections
        self._open: set[Connection] = set()
        self._one_has_ended = anyio.Event()
        self._has_warned = False

    async def serve(self, listener: socket.socket, closing: anyio.Event) -> None:
        async with anyio.create_task_group() as connections:
            with listener:
                async with anyio.create_task_group() as chores:
                    chores.start_soon(self._accept, listener, connections)
                    chores.start_soon(self._sweep)
                    await closing.wait()
                    chores.cancel_scope.cancel()
            await self._stack.context.terminated.set()  # so that each connection ends with its reply
            for connection in self._idle_for(0):
                connection.close()
            with anyio.move_on_after(_LAST_WRITES_SECONDS):
                while self._open:
                    await self._one_has_ended.wait()
            for connection in self._open:
                connection.close()

    async def _accept(self, listener: socket.socket, tasks: TaskGroup) -> None:
        listener.setblocking(False)
        while True:
            await anyio.wait_readable(listener)
            if len(self._open) >= self._most:
                await self._make_room(f"the limit is {self._most}")
            try:
                while len(self._open) < self._most:
                    self._open.add(connection := Connection(listener.accept()[0]))
                    tasks.start_soon(self._answer, connection)
            except (BlockingIOError, ConnectionError):
                pass
            except OSError as error:  # something else has taken the descriptors
                await self._make_room(str(error))

    async def _make_room(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            remedy = "use --loop trio" if sys.platform == "win32" else "raise `ulimit -n`"
            log.warning(f"too many connections, so idle ones are closed early; {remedy}", cause=cause)
        for connection in self._idle_for(_IDLE_SECONDS_WHEN_FULL)[:1]:
            connection.close()
        with anyio.move_on_after(_BACK_OFF_SECONDS):
            await self._one_has_ended.wait()

    async def _sweep(self) -> None:
        while True:
            await anyio.sleep(_SWEEP_SECONDS)
            for connection in self._idle_for(_IDLE_SECONDS):
                connection.close()

    def _idle_for(self, seconds: float) -> list["Connection"]:
        """The one that has been idle longest comes first."""
        latest = time.monotonic() - seconds
        return sorted((each for each in self._open if each.idle_since <= latest), key=lambda x: x.idle_since)

    async def _answer(self, connection: "Connection") -> None:
        try:
            async with self._stack.open_tasks() as tasks:
                state = ConnectionState({})
                await connection.read(self._protocol(tasks, state, False, None, None, connection.send))
        except Exception:
            log.exception("a connection failed")
        finally:
            connection.socket.close()
            self._open.remove(connection)
            self._one_has_ended.set()
            self._one_has_ended = anyio.Event()


class Connection:
    def __init__(self, accepted: socket.socket) -> None:
        accepted.setblocking(False)
        self.socket = accepted
        self.idle_since = time.monotonic()  # infinite while a request is open
        self._unsent = bytearray()  # it outlasts a write that is cancelled, so that no chunk is torn
        self._flushing = anyio.Lock(fast_acquire=True)
        self._reading = anyio.CancelScope()

    def close(self) -> None:
        """What the system has taken is still delivered. Reading ends, and a blocked write fails."""
        self._reading.cancel()
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    async def read(self, protocol: ProtocolWrapper) -> None:
        with self._reading, suppress(OSError):
            data = None
            while data != b"":
                await anyio.wait_readable(self.socket)
                with suppress(BlockingIOError):
                    data = self.socket.recv(_READ_BYTES)
                    await protocol.handle(RawData(data))
                if getattr(protocol.protocol, "idle", False):  # HTTP/2 says so only once it has had a request
                    self.idle_since = min(self.idle_since, time.monotonic())
        self.close()
        await protocol.handle(Closed())

    async def send(self, event: Event) -> None:
        if isinstance(event, RawData):
            self._unsent += event.data
            if self._unsent and not self._write_some():
                async with self._flushing:
                    while self._unsent and not self._write_some():
                        await anyio.wait_writable(self.socket)
        elif isinstance(event, Updated):
            self.idle_since = time.monotonic() if event.idle else float("inf")
        else:
            self.close()

    def _write_some(self) -> bool:
        """Whether nothing is left to write."""
        try:
            del self._unsent[: self.socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
            self.close()
        return not self._unsent


def _most_connections() -> int:
    """Some descriptors are left for the model's files, the loop and Ray."""
    files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return min(_MOST_CONNECTIONS, files - min(files // 2, 128)) if files > 0 else _MOST_CONNECTIONS
