"""A server with several models."""

import logging
import socket

import openai
import pytest

from shohin.api.catalog.lineup import Lineup
from shohin.api.http.server import Server
from shohin.api.http.settings import ServerSettings
from tests.support.model_files import write_tiny_model
from tests.support.server import CHAT, COMPLETIONS, HELLO, RESPONSES, live_server


@pytest.fixture(scope="module")
def server(served_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    other = write_tiny_model(folder / "other.gguf", context_length=512)
    table = {"terse": {"model": str(other), "aliases": ["mini"], "max_tokens": 2, "ignore_eos": True}}
    with live_server(served_model, models=table, extra_model=[str(folder / "lost.gguf")]) as live:
        yield live


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": HELLO}),
        (COMPLETIONS, {"prompt": "a"}),
        (RESPONSES, {"input": "a"}),
        ("/v1/messages", {"messages": HELLO}),
        ("/api/chat", {"messages": HELLO, "stream": False}),
        ("/api/show", {}),
        ("/api/pull", {}),
        ("/tokenize", {"prompt": "a"}),
        ("/detokenize", {"tokens": [5]}),
    ],
)
def test_every_route_goes_by_the_name(server, path, fields):
    reply = server.http.post(path, json=fields | {"model": "mini"}).raise_for_status().json()
    assert reply.get("model", "terse") == ("mini" if path == "/api/chat" else "terse")
    assert reply.get("max_model_len", 512) == 512
    for name in ("any", str(server.model.path.with_name("other.gguf"))):
        refusal = server.http.post(path, json=fields | {"model": name})
        assert refusal.status_code == 404 and "this server has tiny, lost, terse" in refusal.text


def test_the_lists_and_a_model_that_cannot_load(server):
    cards = [(card.id, card.max_model_len) for card in server.client.models.list()]
    assert cards == [("tiny", 1024), ("lost", None), ("terse", 512)]
    assert server.client.models.retrieve("mini").id == "terse"
    tags = server.http.get("/api/tags").json()["models"]
    assert [each["name"] for each in tags] == ["tiny:latest", "terse:latest", "mini:latest"]
    with pytest.raises(openai.InternalServerError, match=r"lost could not be loaded: .*is not a file"):
        server.client.chat.completions.create(model="lost", messages=HELLO)
    assert server.metric("model_loads_total", model="lost", outcome="failed") >= 2
    assert server.http.post(CHAT, json={"messages": HELLO, "max_tokens": 1}).json()["model"] == "tiny"


def test_a_model_has_its_own_settings_metrics_and_log_lines(server, caplog):
    server.http.post(COMPLETIONS, json={"model": "terse", "prompt": "a"})
    before = {name: server.metric("generated_tokens_total", model=name) for name in ("tiny", "terse")}
    caplog.set_level(logging.INFO, "shohin")
    assert server.client.chat.completions.create(model="mini", messages=HELLO).usage.completion_tokens == 2
    for name, more in ("tiny", 0), ("terse", 2):
        assert server.metric("generated_tokens_total", model=name) == before[name] + more
    named = {record.message: getattr(record, "model", None) for record in caplog.records}
    assert named["request admitted"] == named["replied"] == "terse"
    stats = server.http.get("/admin/workload-stats").json()
    pools = [stats["models"][name]["kv_cache"]["capacity_bytes"] for name in ("tiny", "terse")]
    assert (
        stats["kv_cache"]["capacity_bytes"] == sum(pools)
        and server.metric("model_memory_bytes", model="terse") > pools[1]
    )


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux closes a stalled connection")
@pytest.mark.anyio
async def test_a_connection_outlasts_the_most_patient_models_reader_timeout():
    lineup = Lineup.parse({"model": "a.gguf", "models": {"b.gguf": {"reader_timeout": 600}}})
    with Server(ServerSettings(port=0), lineup)._listener as listener:
        assert listener.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) > 600_000
