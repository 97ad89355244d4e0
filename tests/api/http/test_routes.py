"""The smaller routes, access, and request ids."""

import platform
import re
import sys
from contextlib import closing
from http.client import HTTPConnection
from importlib.metadata import version
from unittest import mock
from uuid import UUID

import jsonschema
import openai
import pytest

from shohin.api.http.routes import ROUTES
from shohin.sampling import Profiles
from tests.support.server import CHAT, COMPLETIONS, HELLO, RESPONSES, eventually

PAGE = "https://app.example"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}


def test_models(server):
    [card] = server.client.models.list()
    assert (card.id, card.max_model_len) == (server.model.name, 256)
    assert server.client.models.retrieve("owner/any-name") == card


def test_a_card_has_the_models_abilities_and_defaults(agent, start):
    [card] = agent.client.models.list()
    assert (card.abilities, card.max_tokens) == (["chat", "complete", "think"], None)
    with mock.patch(
        "shohin.models.contents.choose_profiles", lambda *_: Profiles({"top_k": 9}, {"top_k": 5})
    ):
        [card] = start(max_tokens=7, temperature=0.25).client.models.list()
    assert (card.max_tokens, card.sampling["temperature"], card.sampling["top_p"]) == (7, 0.25, 1)
    assert (card.thinking_sampling["top_k"], card.sampling["top_k"]) == (9, 5)


def test_tokenize_counts_as_completions_do_and_detokenize_undoes_it(server):
    text = "héllo 🦜<|im_end|>"
    counted = server.http.post("/tokenize", json={"prompt": text}).json()
    assert (
        counted["count"] == len(counted["tokens"]) == server.complete(text, max_tokens=1).usage.prompt_tokens
    )
    assert server.http.post("/detokenize", json={"tokens": counted["tokens"]}).json()["prompt"].endswith(text)
    for tokens in ([-1], [10**9], "text"):
        refused = server.http.post("/detokenize", json={"tokens": tokens})
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "tokens")


def test_workload_stats_and_metrics_count_a_request(server):
    def completed():
        stats = server.http.get("/admin/workload-stats").json()
        assert stats["status"] == "ok"
        return stats["request_rate"]["completed_requests"], server.metric("generated_tokens_total")

    requests, tokens = completed()
    server.will_say("abc")
    server.chat()
    assert completed() == (requests + 1, tokens + 4)


def test_replies_are_counted_by_route_and_status_beside_the_process_and_its_build(start):
    server = start()
    for path in ("/v1/models/a", "/v1/models/b", "/nowhere", "/health/live"):
        server.http.get(path)
    server.http.post(CHAT, json={})
    counts = {("/v1/models/<path:name>", "200"): 2, ("other", "404"): 1, ("/health/live", "200"): 1}
    for (route, status), count in (counts | {(CHAT, "400"): 1}).items():
        assert server.metric("http_replies_total", route=route, status=status) == count
    assert server.metric("build_info", version=version("shohin"), python=platform.python_version()) == 1
    assert sys.platform != "linux" or "\nprocess_resident_memory_bytes " in server.http.get("/metrics").text


def test_a_refusal_is_logged_with_its_code_and_param(server, caplog):
    caplog.set_level("INFO", "shohin")
    server.http.post(CHAT, json={"messages": HELLO, "mirostat": 2})
    [line] = eventually(lambda: [each for each in caplog.records if getattr(each, "status", 0) == 400])
    assert (line.code, line.param) == ("unsupported_parameter", "mirostat")


def test_the_openapi_description_fits_real_requests_and_replies(server):
    described = server.http.get("/openapi.json").json()
    bodies = {
        CHAT: {"messages": HELLO, "max_tokens": 2, "top_logprobs": 1, "stop": "x", "user": "ada"},
        COMPLETIONS: {"prompt": [5, 6], "max_tokens": 2, "logprobs": 1, "echo": True, "stop": ["x"]},
        RESPONSES: {"input": "a", "max_output_tokens": 2},
        "/v1/messages": {"messages": HELLO, "max_tokens": 2},
        "/v1/messages/count_tokens": {"messages": HELLO},
        "/tokenize": {"prompt": "a"},
        "/detokenize": {"tokens": [5]},
        "/api/chat": {"messages": HELLO, "stream": False, "logprobs": True, "options": {"num_predict": 2}},
        "/api/generate": {"prompt": "a", "stream": False, "keep_alive": -1, "options": {"num_predict": 2}},
        "/api/show": {"model": "any"},
        "/api/pull": {"name": "any"},
    }

    def fits(value, content):
        schema = content["content"]["application/json"]["schema"] | {"components": described["components"]}
        return jsonschema.Draft202012Validator(schema).is_valid(value)

    operations = [(path, *pair) for path, methods in described["paths"].items() for pair in methods.items()]
    assert len(operations) == len(ROUTES)
    stored = server.client.responses.create(model="any", input="a", max_output_tokens=2).id
    for path, method, operation in operations:
        if re.search("images|infill|embed|rerank", path):  # they need other models, and have their own tests
            continue
        response = server.http.request(method, path.replace("{response_id}", stored), json=bodies.get(path))
        assert response.status_code == 200
        assert path == "/metrics" or fits(response.json(), operation["responses"]["200"])
        assert path not in bodies or fits(bodies[path], operation["requestBody"])
    assert not fits({"messages": HELLO, "top_p": 2}, described["paths"][CHAT]["post"]["requestBody"])


@pytest.mark.parametrize(
    "given", ["0123456789ABCDEF0123456789abcdef", "01234567-89AB-cdef-0123-456789abcdef"]
)
def test_a_request_id_is_echoed_on_every_kind_of_reply(server, given):
    headers, body = {"X-Request-ID": given}, {"messages": HELLO, "max_tokens": 1}
    for path, fields in ((CHAT, body), (CHAT, {**body, "stream": True}), (CHAT, {}), ("/nowhere", {})):
        assert server.http.post(path, json=fields, headers=headers).headers["x-request-id"] == given


@pytest.mark.parametrize("headers", [{}, {"X-Request-ID": "not an id"}, {"X-Request-ID": b"\xff" * 32}])
def test_a_missing_or_malformed_request_id_is_replaced(server, headers):
    first, second = (UUID(server.http.get("/", headers=headers).headers["x-request-id"]) for _ in range(2))
    assert first != second


def test_a_key_guards_all_but_health(start):
    server = start(api_key="sesame")
    answers = {route.path: server.http.request(route.method, route.path).status_code for route in ROUTES}
    assert {path for path, status in answers.items() if status != 401} == {
        "/",
        "/health",
        "/health/live",
        "/health/ready",
    }
    assert server.http.get("/openapi.json").status_code == 401
    with pytest.raises(openai.AuthenticationError):
        server.chat()
    for offered, status in (("bearer sesame", 200), ("Basic sesame", 401), (b"Bearer s\xe9same", 401)):
        assert server.http.get("/v1/models", headers={"Authorization": offered}).status_code == status
    assert server.client.with_options(api_key="sesame").models.list().data


def test_a_reply_that_outruns_the_upload_says_that_the_connection_ends(server):
    with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/nowhere", headers={"Content-Length": "10"})
        assert connection.getresponse().getheader("Connection") == "close"
    assert "connection" not in server.http.post(CHAT, json={"messages": HELLO, "max_tokens": 1}).headers
    assert "connection" not in server.http.get("/health").headers


def test_a_websocket_is_refused(server):
    upgrade = {"Connection": "upgrade", "Upgrade": "websocket"}
    upgrade |= {"Sec-WebSocket-Key": "A" * 22 + "==", "Sec-WebSocket-Version": "13"}
    assert server.http.get("/v1/models", headers=upgrade).status_code == 403


def test_cors_is_off_by_default(server):
    response = server.http.options(CHAT, headers={"Origin": PAGE, **PREFLIGHT})
    assert not [name for name in response.headers if name.startswith("access-control")]


def status_for(server, path=COMPLETIONS, **headers):
    """Of a request that any page may send without a preflight."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    if path != COMPLETIONS:
        return server.http.get(path, headers=headers).status_code
    body = '{"prompt": "a", "max_tokens": 1}'
    return server.http.post(path, content=body, headers={"Content-Type": "text/plain", **headers}).status_code


def test_a_keyless_local_server_serves_only_local_pages(server):
    for origin in (PAGE, "null", "HTTP://Other.example", "http://localhost.example", "http://[", "http://"):
        assert status_for(server, origin=origin) == status_for(server, "/health", origin=origin) == 403
    rebound = {"origin": "http://rebound.example", "host": "rebound.example", "sec_fetch_site": "same-origin"}
    assert status_for(server, **rebound) == 403
    assert not server.device.steps
    for origin in (
        server.url,
        "http://localhost:5173",
        "http://[::1]",
        "http://tauri.localhost",
        "app://notes",
    ):
        assert status_for(server, origin=origin) == 200
    assert status_for(server, host="container:8080") == 200


def test_reports_are_kept_from_a_rebound_name(start):
    server = start(cors_origins=("http://scraper.example:8080",))
    for path in ("/metrics", "/admin/workload-stats"):
        hosts = ("rebound.example", "[", "localhost:1", "[::1]:1", "Scraper.example:8080")
        assert [status_for(server, path, host=host) for host in hosts] == [403, 403, 200, 200, 200]


def test_a_keyed_server_takes_any_name_as_its_own(start):
    server = start(api_key="sesame")
    named = {"host": "app.example", "x_api_key": "sesame"}
    assert status_for(server, origin=PAGE, **named) == status_for(server, "/metrics", **named) == 200
    assert status_for(server, origin="https://other.example", **named) == 403
    assert status_for(server, origin="https://proxy.example", sec_fetch_site="same-origin", **named) == 200
    assert status_for(server, x_api_key="wrong") == 401


def test_cors_admits_only_the_named_origin(start):
    server = start(cors_origins=(f"{PAGE}/",), api_key="sesame")
    preflight = server.http.options(CHAT, headers={"Origin": PAGE, **PREFLIGHT})
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (
        200,
        "authorization",
    )
    body = {"messages": HELLO, "max_tokens": 1, "stream": True}
    for origin, key, allowed in (
        (PAGE, "sesame", PAGE),
        (PAGE, "wrong", PAGE),
        (f"{PAGE}.org", "sesame", None),
    ):
        response = server.http.post(
            CHAT, json=body, headers={"Origin": origin, "Authorization": f"Bearer {key}"}
        )
        assert response.headers.get("access-control-allow-origin") == allowed


@pytest.mark.parametrize(("key", "warnings"), [(None, 1), ("sesame", 0)])
def test_exposure_without_a_key_is_warned_of(start, monkeypatch, caplog, key, warnings):
    monkeypatch.setattr("shohin.api.http.server.is_loopback", lambda _: False)
    start(api_key=key)
    assert caplog.text.count("set --api-key") == warnings
