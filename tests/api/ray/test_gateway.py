"""The gateway, over replicas that a test plays."""

import asyncio

import httpx
import pytest
from quart import Quart

from shohin.api.http.app import create_app
from shohin.api.http.settings import ServerSettings
from shohin.api.ray import gateway
from shohin.api.ray.calls import Head, Piece
from tests.support.server import COMPLETIONS, PATIENCE


class Replicas:
    def __init__(self, **statuses):
        self.statuses = statuses
        self.calls = []

    async def answer(self, call):
        self.calls.append(call)
        if call.path == "/tokenize":  # the last replica dies, and Ray waits for another
            self.statuses = {}
            await asyncio.Event().wait()
        yield Piece(Head(200, {}), b"{}")

    async def poll(self, *_):
        return self.statuses


@pytest.fixture
def post(monkeypatch):
    monkeypatch.setattr(gateway, "_LOOK_SECONDS", 0.01)

    async def in_turn(replicas, *paths):
        service = gateway.Gateway(ServerSettings(), by_prefix=True)
        transport = httpx.ASGITransport(create_app(Quart, service))
        watching = await service.connect(replicas)
        async with asyncio.timeout(PATIENCE), httpx.AsyncClient(transport=transport) as client:
            replies = [await client.post(f"http://gateway{x}", json={"prompt": "p" * 300}) for x in paths]
        watching.cancel()
        return replies

    return lambda *arguments: asyncio.run(in_turn(*arguments))


def test_a_request_is_not_left_waiting_when_the_last_replica_dies(post):
    replicas = Replicas(a="ok")
    for reply in post(replicas, "/tokenize", COMPLETIONS):
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        assert reply.json()["error"]["message"] == "no replica is ready"
    assert len(replicas.calls) == 1


def test_the_router_is_told_of_failed_engines_and_only_of_prompts_that_are_cached(post):
    replicas = Replicas(a="ok", b="failed")
    post(replicas, COMPLETIONS, "/v1/images/generations")
    text, picture = replicas.calls
    assert text.shunned == picture.shunned == {"b"}
    assert text.prefixes and not picture.prefixes
