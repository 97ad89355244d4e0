"""An HTTP client that is light enough to share two cores with the server, and can misbehave."""

import asyncio
import json
import socket
import struct
from contextlib import asynccontextmanager
from typing import NamedTuple

import h11
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import events_in


class Reply(NamedTuple):
    status: int
    headers: dict[bytes, bytes]
    body: bytes

    @property
    def is_stream(self):
        return self.headers[b"content-type"].startswith(b"text/event-stream")

    @property
    def documents(self):
        """The events of a stream, or the one JSON object of any other reply."""
        return events_in(self.body.decode()) if self.is_stream else [json.loads(self.body)]

    @property
    def error(self):
        last = self.documents[-1]
        return None if last == "[DONE]" else last.get("error")


class Connection:
    def __init__(self, sock):
        self._socket = sock
        self._loop = asyncio.get_running_loop()
        self._http = h11.Connection(h11.CLIENT)

    async def send(self, path, body=None, *, withheld=0):
        """POST an object or bytes, less the last `withheld` bytes. With no body, GET."""
        if self._http.our_state is h11.DONE:
            self._http.start_next_cycle()
        data = json.dumps(body).encode() if isinstance(body, dict) else body or b""
        headers = [("Host", "localhost"), ("Content-Length", str(len(data)))]
        head = h11.Request(method="GET" if body is None else "POST", target=path, headers=headers)
        whole = b"".join(map(self._http.send, [head, h11.Data(data), h11.EndOfMessage()]))
        await self.send_bytes(whole[: len(whole) - withheld])

    async def send_bytes(self, data):
        await self._loop.sock_sendall(self._socket, data)

    async def head(self):
        return await self._next_event()

    async def reply(self, head=None):
        head, pieces = head or await self.head(), []
        while isinstance(event := await self._next_event(), h11.Data):
            pieces.append(event.data)
        return Reply(head.status_code, dict(head.headers), b"".join(pieces))

    async def request(self, path, body=None):
        await self.send(path, body)
        return await self.reply()

    def reset_on_close(self):
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    async def _next_event(self):
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await self._loop.sock_recv(self._socket, 1 << 16))
        return event


@asynccontextmanager
async def connect(port, *, buffer=None):
    with socket.socket() as sock:
        sock.setblocking(False)
        if buffer:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
        await asyncio.get_running_loop().sock_connect(sock, ("127.0.0.1", port))
        yield Connection(sock)


async def fetch(port, path, body=None):
    async with connect(port) as connection:
        return await connection.request(path, body)


async def scrape(port):
    """Each metric by its name without the prefix, and then the values of its labels."""
    families = text_string_to_metric_families((await fetch(port, "/metrics")).body.decode())
    samples = (sample for family in families for sample in family.samples)
    return {
        " ".join([each.name.removeprefix("shohin_"), *each.labels.values()]): each.value for each in samples
    }
