"""What a connection takes, it gives up as soon as its client has left."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

from shohin.api.http.exchange import Exchange
from tests.api.http.test_streams import BULKY
from tests.support.server import CHAT, eventually


def port_of(server):
    return httpx.URL(server.url).port


def leave_with_a_request_waiting(server):
    body = json.dumps(BULKY)
    request = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    with socket.create_connection(("127.0.0.1", port_of(server))) as connection:
        connection.sendall(2 * request.encode())
        assert b" 200" in connection.recv(20)


def wait_until_closed(descriptors_before):
    """A socket that was reset is in no table of connections, so only the descriptors show it."""
    eventually(lambda: psutil.Process().num_fds() <= descriptors_before)


def test_a_kept_connection_serves_again_and_closes_with_its_client(start):
    server = start()
    before = psutil.Process().num_fds()
    for _ in range(5):
        socket.create_connection(("127.0.0.1", port_of(server))).close()
        with httpx.Client(base_url=server.url, trust_env=False, verify=False) as client:
            first, second = (client.get("/health").extensions["network_stream"] for _ in range(2))
            assert first is second
    wait_until_closed(before)


def test_a_client_may_leave_with_a_second_request_waiting_behind_its_stream(start):
    server = start()
    before = psutil.Process().num_fds()
    leave_with_a_request_waiting(server)
    wait_until_closed(before)
    eventually(lambda: server.metric("requests_total", outcome="cancelled") == 1)


def test_writes_to_a_client_that_has_left_log_no_warning(start, monkeypatch, caplog):
    async def write_bytewise(exchange, data):
        for byte in data:
            await write(exchange, bytes([byte]))

    server, write = start(), Exchange.write
    monkeypatch.setattr(Exchange, "write", write_bytewise)
    server.device.allow(0)
    leave_with_a_request_waiting(server)
    server.device.allow()
    eventually(lambda: server.metric("requests_total", outcome="cancelled") == 1)
    assert not caplog.records


def test_large_bodies_are_decoded_one_at_a_time(server, monkeypatch):
    def decode(_):
        assert alone.acquire(blocking=False)
        time.sleep(0.02)
        alone.release()
        return {"tokens": []}

    alone = threading.Lock()
    monkeypatch.setattr("shohin.api.http.body._decode", decode)
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda _: server.http.post("/detokenize", content=bytes(70_000)), range(8))
        assert [reply.status_code for reply in replies] == [200] * 8
