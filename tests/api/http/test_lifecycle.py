"""Starting, draining and dying."""

import socket
import threading

import openai
import pytest

from shohin import Device, Engine
from shohin.api.catalog.catalog import Catalog
from shohin.api.catalog.lineup import Lineup
from shohin.api.http.chat import ChatGeneration
from shohin.api.http.errors import HttpError
from shohin.api.http.listener import listen
from shohin.api.http.service import Service
from shohin.api.http.settings import ServerSettings
from shohin.errors import EngineError, SettingsError
from shohin.kernels.backend import no_progress
from tests.support.server import CHAT, HELLO, PATIENCE, eventually


def health(server):
    live, ready = server.http.get("/health/live"), server.http.get("/health")
    assert ready.json() == live.json() == server.http.get("/").json()
    return ready.json()["status"], live.status_code, ready.status_code


def test_alive_while_loading_and_ready_after(start):
    server = start(loaded=False)
    assert health(server) == ("loading", 200, 503)
    early = server.http.post(CHAT, json={"messages": HELLO})
    assert (early.status_code, early.json()["error"]["code"]) == (503, "loading")
    assert early.headers["retry-after"]
    server.device.allow()
    eventually(lambda: server.http.get("/health/ready").is_success)
    assert health(server) == ("ok", 200, 200)


def test_a_drain_finishes_open_streams_and_refuses_new_work(start):
    server = start()
    server.device.allow(0)
    streams = [server.chat(stream=True, max_tokens=5, extra_body={"ignore_eos": True}) for _ in range(3)]
    server.stop()
    eventually(lambda: server.http.get("/health").status_code == 503)
    assert health(server) == ("draining", 200, 503)
    with pytest.raises(openai.InternalServerError, match="shutting down"):
        server.chat()
    server.device.allow()
    assert [list(stream)[-1].choices[0].finish_reason for stream in streams] == ["length"] * 3
    assert server.outcome.result(PATIENCE) is None


@pytest.mark.parametrize(("drain_timeout", "signals"), [(0.05, 1), (3600, 2)])
def test_the_deadline_or_a_second_signal_ends_the_rest_with_an_error(start, drain_timeout, signals):
    server = start(drain_timeout=drain_timeout)
    server.device.allow(0)
    with server.send_raw(CHAT, {"messages": HELLO}) as whole:
        server.device.wait_until_held()
        stream = server.chat(stream=True)
        for _ in range(signals):
            server.stop()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert b" 503 " in whole.recv(20)
    server.device.allow()
    assert server.outcome.result(PATIENCE) is None


@pytest.mark.anyio
async def test_a_request_that_arrives_once_the_models_have_closed_is_a_503(served_model):
    service = Service(ServerSettings(), "shohin")
    catalog = Catalog(Lineup.parse({"model": str(served_model), "backend": "reference"}), Device())
    async with catalog.running():
        await catalog.start(no_progress)
        service.open(catalog)
        await service.drain()
    with pytest.raises(HttpError, match="shutting down") as caught:
        async with service.borrow(Engine, catalog.entries[0]):
            pass
    assert caught.value.status == 503


def test_an_engine_fault_is_an_error_event_and_ends_the_server(start):
    server = start()
    server.will_say("0123456789", then_stop=False)
    server.device.script.append(RuntimeError("the device is gone"))
    heard = ""
    with pytest.raises(openai.APIError, match="the device is gone"):
        for chunk in server.chat(stream=True):
            heard += chunk.choices[0].delta.content
    assert heard == "0123456789"
    assert isinstance(server.outcome.exception(PATIENCE), EngineError)


def test_a_bug_in_one_request_is_a_500_that_gives_nothing_away(server, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(ChatGeneration, "_logprobs", lambda *_: {}["secret"])
        with pytest.raises(openai.InternalServerError, match="internal error") as caught:
            server.chat(max_tokens=1)
        with pytest.raises(openai.APIError, match="internal error"):
            list(server.chat(max_tokens=1, stream=True))
    assert "secret" not in caught.value.response.text and "secret" in caplog.text
    assert server.chat(max_tokens=1).choices


def test_connections_send_small_writes_at_once():
    with listen("127.0.0.1", 0, 60) as listener, socket.create_connection(listener.getsockname()):
        with listener.accept()[0] as accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        with pytest.raises(SettingsError, match=r"cannot listen on 127\.0\.0\.1 port"):
            listen(*listener.getsockname(), 60)


@pytest.mark.anyio
async def test_freed_memory_is_returned_once_after_each_busy_spell(monkeypatch):
    releases = []
    monkeypatch.setattr(
        "shohin.host.release_free_memory", lambda: releases.append(threading.current_thread())
    )
    monkeypatch.setattr(Service, "condition", "ok")
    service = Service(ServerSettings(), "shohin")

    def releases_after(polls):
        for _ in range(polls):
            service.tidy_if_idle()
        return releases.count(threading.current_thread())  # the module's server tidies too

    assert releases_after(3) == 0
    with service.open_request():
        assert releases_after(3) == 0
    assert releases_after(1) == 0
    assert releases_after(5) == 1
