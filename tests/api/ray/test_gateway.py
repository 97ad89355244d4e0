"""The gateway, over replicas that a test plays."""

import asyncio

import httpx
import pytest
from quart import Quart

from shohin.api.http.app import create_app
from shohin.api.http.errors import unavailable
from shohin.api.http.settings import ServerSettings
from shohin.api.ray import gateway
from shohin.api.ray.calls import Head, Piece
from shohin.runtime.settings import EngineSettings
from tests.support.server import CHAT, COMPLETIONS, PATIENCE, RESPONSES, events_in


class Replicas:
    def __init__(self, **statuses):
        self.statuses = statuses
        self.calls = []

    async def answer(self, call):
        self.calls.append(call)
        if call.path == "/tokenize":  # the last replica dies, and Ray waits for another
            self.statuses = {}
            await asyncio.Event().wait()
        if b"freezes" in call.body and "b" not in call.shunned:
            del self.statuses["b"]
            await asyncio.Event().wait()
        yield Piece(None, b"")
        if b"doomed" in call.body:
            said = b'data: {"type":"response.created","sequence_number":4}\n\n'
            yield Piece(Head(200, {"content-type": "text/event-stream"}), said)
            raise unavailable("lost", "replica_lost")
        yield Piece(Head(200, {}), b"{}")

    async def poll(self, *_):
        return dict(self.statuses)


@pytest.fixture
def post(monkeypatch):
    monkeypatch.setattr(gateway, "_LOOK_SECONDS", 0.01)

    async def in_turn(replicas, *requests):
        service = gateway.Gateway(ServerSettings(), EngineSettings())
        transport = httpx.ASGITransport(create_app(Quart, service))
        watching = await service.connect(replicas)
        async with asyncio.timeout(PATIENCE), httpx.AsyncClient(transport=transport) as client:
            pairs = (x if isinstance(x, tuple) else (x, {"prompt": "p" * 300}) for x in requests)
            replies = [await client.post(f"http://gateway{path}", json=body) for path, body in pairs]
        watching.cancel()
        return replies

    return lambda *arguments: asyncio.run(in_turn(*arguments))


def test_a_request_is_not_left_waiting_when_the_last_replica_dies(post):
    replicas = Replicas(a="ok")
    for reply in post(replicas, "/tokenize", COMPLETIONS):
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        assert reply.json()["error"]["message"] == "no replica is ready"
    assert len(replicas.calls) == 1


def test_a_silent_replica_is_warned_of_once_and_what_it_never_accepted_goes_elsewhere(post, caplog):
    replicas = Replicas(a="ok", b="ok")
    replies = post(replicas, (COMPLETIONS, {"prompt": "freezes"}), COMPLETIONS)
    assert [reply.status_code for reply in replies] == [200, 200]
    assert [call.shunned for call in replicas.calls] == [set(), {"b"}, {"b"}]
    assert [record.replica for record in caplog.records] == ["b"]


def test_a_pause_of_every_replica_refuses_nothing(post):
    class Paused(Replicas):
        async def answer(self, call):
            self.calls.append(call)
            while len(self.calls) < 4:  # noqa: ASYNC110 - the gateway's own task makes it true
                await asyncio.sleep(0.001)
            yield Piece(None, b"")
            yield Piece(Head(200, {}), b"{}")

        async def poll(self, *_):
            if self.calls:
                self.calls.append(None)
                raise TimeoutError
            return self.statuses

    assert [reply.status_code for reply in post(Paused(a="ok"), COMPLETIONS, COMPLETIONS)] == [200, 200]


def test_the_router_is_told_of_failed_engines_and_only_of_prompts_that_are_cached(post):
    replicas = Replicas(a="ok", b="failed")
    post(replicas, COMPLETIONS, "/v1/images/generations")
    text, picture = replicas.calls
    assert text.shunned == picture.shunned == {"b"}
    assert text.prefixes and not picture.prefixes


@pytest.mark.parametrize(
    ("path", "field"),
    [
        (CHAT, "messages"),
        (RESPONSES, "instructions"),
        ("/v1/messages", "system"),
        ("/infill", "input_prefix"),
    ],
)
def test_only_what_shapes_the_kv_cache_changes_the_keys(post, path, field):
    replicas = Replicas(a="ok")
    others = {}, {"temperature": 0.5}, {"cache_salt": "mine"}
    post(replicas, *((path, {field: "x" * 300, **other}) for other in others))
    plain, warm, salted = (set(call.prefixes) for call in replicas.calls)
    assert plain and plain == warm and not plain & salted


def test_the_router_is_told_which_replica_has_stored_a_response(post):
    replicas = Replicas(a="ok", b="ok")
    referring = {"input": ["odd", {"type": "item_reference", "id": "msg_b_1f_0"}]}
    bodies = {"previous_response_id": "resp_a_1f"}, referring, {"input": 5, "previous_response_id": 5}
    post(replicas, *((RESPONSES, body) for body in bodies))
    assert [call.home for call in replicas.calls] == ["a", "b", None]


def test_a_lost_stream_ends_in_the_words_of_its_protocol(post):
    paths = CHAT, RESPONSES, "/v1/messages"
    replies = post(Replicas(a="ok"), *((path, {"user": "doomed"}) for path in paths))
    chat, response, message = (events_in(reply.text)[-1] for reply in replies)
    assert chat["error"]["code"] == response["code"] == "replica_lost" and response["sequence_number"] == 5
    assert (message["type"], message["error"]) == ("error", {"type": "overloaded_error", "message": "lost"})
