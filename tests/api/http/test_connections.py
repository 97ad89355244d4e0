"""What a connection takes, it gives up as soon as its client has left."""

import errno
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil

from shohin.api.http import connections
from shohin.api.http.exchange import Exchange
from tests.api.http.test_streams import BULKY
from tests.support.server import CHAT, PATIENCE, eventually


def port_of(server):
    return httpx.URL(server.url).port


def connect(server):
    return socket.create_connection(("127.0.0.1", port_of(server)), PATIENCE)


def leave_with_a_request_waiting(server):
    body = json.dumps(BULKY)
    request = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    with connect(server) as connection:
        connection.sendall(2 * request.encode())
        assert b" 200" in connection.recv(20)


def descriptors():
    return psutil.Process().num_handles() if psutil.WINDOWS else psutil.Process().num_fds()


def wait_until_closed(descriptors_before):
    """A socket that was reset is in no table of connections, so only the descriptors show it."""
    eventually(lambda: descriptors() <= descriptors_before)


def test_a_kept_connection_serves_again_and_closes_with_its_client(start):
    server = start()
    before = descriptors()
    for _ in range(5):
        connect(server).close()
        with httpx.Client(base_url=server.url, trust_env=False, verify=False) as client:
            first, second = (client.get("/health").extensions["network_stream"] for _ in range(2))
            assert first is second
    wait_until_closed(before)


def test_a_client_may_leave_with_a_second_request_waiting_behind_its_stream(start):
    server = start()
    before = descriptors()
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


def test_at_the_limit_idle_connections_give_way_and_busy_ones_do_not(start, monkeypatch, caplog):
    monkeypatch.setattr(connections, "_MOST_CONNECTIONS", 3)
    monkeypatch.setattr(connections, "_IDLE_SECONDS_WHEN_FULL", 0.05)
    server = start()
    server.device.allow(0)
    with ExitStack() as stack:
        stream = server.chat(stream=True, max_tokens=2, extra_body={"ignore_eos": True})
        idle = [stack.enter_context(connect(server)) for _ in range(6)]
        assert [each.recv(1) for each in idle[:4]] == [b""] * 4
        assert server.http.get("/health").is_success
        server.device.allow()
        assert list(stream)[-1].choices[0].finish_reason == "length"
    assert [record.cause for record in caplog.records] == ["the limit is 3"]


def test_a_lack_of_descriptors_is_waited_out_and_logged_once(server, monkeypatch, caplog):
    def accept(listener):
        if failures:
            raise failures.pop()
        return real_accept(listener)

    failures, real_accept = [OSError(errno.EMFILE, "Too many open files")] * 3, socket.socket.accept
    monkeypatch.setattr(socket.socket, "accept", accept)
    assert httpx.get(f"{server.url}/health", trust_env=False, verify=False, timeout=PATIENCE).is_success
    assert not failures and len(caplog.records) == 1


def test_a_connection_that_stays_idle_is_closed(start, monkeypatch):
    monkeypatch.setattr(connections, "_IDLE_SECONDS", 0.2)
    monkeypatch.setattr(connections, "_SWEEP_SECONDS", 0.02)
    server = start()
    server.device.allow(0)
    stream = server.chat(stream=True, max_tokens=1)
    for opening in b"GET /health HTT", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n":
        with connect(server) as unfinished, unfinished.makefile("rb") as reply:
            unfinished.sendall(opening)
            assert b"status" not in reply.read()
    server.device.allow()
    assert list(stream)[-1].choices[0].finish_reason


def test_large_bodies_are_decoded_one_at_a_time(server, monkeypatch):
    def decode(_):
        assert alone.acquire(blocking=False)
        time.sleep(0.02)
        alone.release()
        return {"tokens": []}

    alone = threading.Lock()
    monkeypatch.setattr("shohin.api.http.body.decode_fields", decode)
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda _: server.http.post("/detokenize", content=bytes(70_000)), range(8))
        assert [reply.status_code for reply in replies] == [200] * 8
