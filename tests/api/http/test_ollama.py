"""Ollama's API, on the wire. tests/clients has its own clients."""

import json
import math
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from shohin.api.http.ollama.request import seconds_in
from tests.support.encoders import TEXTS, expected, write_encoder
from tests.support.server import CHAT as OPENAI_CHAT
from tests.support.server import HELLO, eventually, live_server
from tests.support.tools import WEATHER, WRITE, tagged

CHAT, GENERATE = "/api/chat", "/api/generate"


def whole(server, path=CHAT, **fields):
    asked = {"messages": HELLO} if path == CHAT else {"prompt": "Hello"}
    return server.http.post(path, json={"stream": False} | asked | fields).raise_for_status().json()


def streamed(server, path=CHAT, **fields):
    asked = {"messages": HELLO} if path == CHAT else {"prompt": "Hello"}
    reply = server.http.post(path, json=asked | fields).raise_for_status()
    assert reply.headers["content-type"] == "application/x-ndjson"
    return [json.loads(line) for line in reply.iter_lines()]


def joined(lines, key):
    return "".join(line["message"].get(key, "") for line in lines)


def test_a_reply_streams_unless_told_not_to_and_says_the_same(agent):
    text = "a\u2028b\x85c\n🦜"
    agent.will_say(f"<think>Hm.</think>{text}")
    *lines, last = streamed(agent, model="any:latest")
    agent.will_say(f"<think>Hm.</think>{text}")
    reply = whole(agent, model="any:latest")
    assert reply["message"] == {"role": "assistant", "content": text, "thinking": "Hm."}
    assert (joined(lines, "content"), joined(lines, "thinking")) == (text, "Hm.")
    assert not any(line["done"] for line in lines) and last["message"]["content"] == ""
    same = "model", "done", "done_reason", "prompt_eval_count", "eval_count"
    assert [last[key] for key in same] == [reply[key] for key in same]
    assert (last["model"], last["done_reason"]) == ("any:latest", "stop")
    assert last["total_duration"] > last["eval_duration"] > 0 and last["prompt_eval_duration"] > 0


def test_options_give_the_answer_that_openais_fields_do(agent):
    theirs = {
        "num_predict": 6.0,
        "repeat_penalty": 1.5,
        "top_k": 20.0,
        "temperature": 2,
        "seed": 3,
        "stop": None,
    }
    ours = {"max_tokens": 6, "repetition_penalty": 1.5, "top_k": 20, "temperature": 2, "seed": 3}
    scoring = {"messages": HELLO, "logprobs": True, "top_logprobs": 2}
    options = theirs | {"num_ctx": 8192, "mirostat": 1, "stream": True}
    reply = agent.http.post(CHAT, json=scoring | {"options": options, "stream": False})
    [choice] = agent.http.post(OPENAI_CHAT, json=scoring | ours).json()["choices"]
    assert reply.json()["logprobs"] == choice["logprobs"]["content"]
    assert (reply.json()["done_reason"], reply.headers["x-shohin-ignored"]) == ("length", "mirostat, num_ctx")


def test_calls_come_whole_and_go_back_as_history(agent):
    agent.will_say(f"{tagged('weather', city='Oslo')}\n{tagged('weather', city='Rome')}")
    calls = [
        call for line in streamed(agent, tools=[WEATHER]) for call in line["message"].get("tool_calls", [])
    ]
    assert [call["function"] for call in calls] == [
        {"index": index, "name": "weather", "arguments": {"city": city}}
        for index, city in enumerate(["Oslo", "Rome"])
    ]
    agent.device.steps.clear()
    agent.will_say("Warm.")
    asked = {"role": "assistant", "tool_calls": [{"function": call["function"]} for call in calls]}
    results = [{"role": "tool", "tool_name": "weather", "content": text} for text in ("rainy", "sunny")]
    assert whole(agent, messages=[*HELLO, asked, *results], tools=[WEATHER])["message"]["content"] == "Warm."
    assert 0 < agent.seen().index("Rome") < agent.seen().index("rainy") < agent.seen().index("sunny")


def test_a_call_that_is_cut_off_is_left_out(agent):
    agent.will_say(tagged("write_file", text="a long story" * 9))
    reply = whole(agent, tools=[WRITE | {"type": ""}], options={"num_predict": 70, "close_on_length": False})
    assert (reply["message"], reply["done_reason"]) == ({"role": "assistant", "content": ""}, "length")


@pytest.mark.parametrize(
    "form", ["json", {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}]
)
def test_a_format_is_enforced_and_think_false_leaves_no_thinking(agent, form):
    reply = whole(agent, GENERATE, format=form, think=False, options={"num_predict": 30})
    jsonschema.validate(json.loads(reply["response"]), {"type": "object"} if form == "json" else form)
    assert "thinking" not in reply


def test_a_last_message_of_the_assistants_is_continued(agent):
    agent.will_say("!")
    whole(agent, messages=[*HELLO, {"role": "assistant", "content": "Good day"}])
    assert agent.seen().endswith("Good day!")


def test_a_context_carries_the_conversation_and_raw_has_no_template(agent):
    agent.will_say("Salut, ça va?")
    context = streamed(agent, GENERATE, system="Be French.")[-1]["context"]
    assert context == json.loads((Path(__file__).parents[2] / "stored/0.2.0/ollama_context.txt").read_text())
    agent.device.steps.clear()
    whole(agent, GENERATE, prompt="Oui", context=context, options={"num_predict": 1})
    places = [agent.seen().index(text) for text in ("Be French.", "Hello", "Salut, ça va?", "Oui")]
    assert places == sorted(places)
    agent.device.steps.clear()
    agent.will_say("!")
    reply = whole(agent, GENERATE, raw=True)
    assert (agent.seen(), reply["response"]) == ("Hello!", "!") and "context" not in reply


@pytest.mark.parametrize(
    ("path", "fields", "complaint"),
    [
        (CHAT, {"messages": "Hello"}, "messages: expected array"),
        (CHAT, {"messages": [{"role": "user", "images": ["AAAA"]}]}, "reads only text"),
        (CHAT, {"messages": HELLO, "options": {"typical_p": 0.5}}, "typical_p"),
        (CHAT, {"messages": HELLO, "options": {"top_p": 7}}, "top_p"),
        (CHAT, {"messages": HELLO, "options": 1}, "options"),
        (CHAT, {"messages": HELLO, "format": "xml"}, "format"),
        (CHAT, {"messages": HELLO, "think": "hard"}, "think"),
        (CHAT, {"keep_alive": "soon"}, "not a duration"),
        ("/api/embed", {"input": [""] * 16385}, "input: expected array of length <= 16384"),
        (GENERATE, {"prompt": "a" * 300}, "context length"),
        (GENERATE, {"prompt": "a", "template": "{{ .Prompt }}"}, "template"),
        (GENERATE, {"prompt": "a", "context": [1, 2, 3]}, "not one that this server gave"),
        (GENERATE, {"prompt": "a", "context": [1 << 40]}, "not one that this server gave"),
        (GENERATE, {"prompt": "a", "raw": True, "system": "b"}, "system: it cannot go with raw"),
        (GENERATE, {"prompt": "a", "suffix": "b"}, "fill-in-the-middle"),
    ],
)
@pytest.mark.parametrize("loop", ["asyncio"], scope="module")
def test_a_bad_request_is_a_400_in_ollamas_shape(server, path, fields, complaint):
    reply = server.http.post(path, json=fields)
    assert reply.status_code == 400 and complaint in reply.json()["error"] and len(reply.json()) == 1


def test_embedding_on_both_routes(served_model, tmp_path):
    extra = [str(write_encoder(name, tmp_path)) for name in ("bert-reranker", "bert")]
    wanted = np.array(expected()["bert"])
    with live_server(served_model, extra_model=extra) as server:

        def post(path="/api/embed", **fields):
            return server.http.post(path, json=fields).json()

        np.testing.assert_allclose(post(input=TEXTS, dimensions=999)["embeddings"], wanted, atol=2e-5)
        [short] = post(model="bert:latest", input=TEXTS[0], dimensions=8, options={"num_ctx": 9})[
            "embeddings"
        ]
        np.testing.assert_allclose(short, wanted[0, :8] / np.linalg.norm(wanted[0, :8]), atol=1e-4)
        np.testing.assert_allclose(
            post("/api/embeddings", prompt=TEXTS[0])["embedding"], wanted[0], atol=2e-5
        )
        assert post(input=[])["embeddings"] == post("/api/embeddings")["embedding"] == []
        assert "set truncate" in post("/api/embeddings", prompt=TEXTS[-1])["error"]
        cut = post("/api/embeddings", prompt=TEXTS[-1], truncate=True)["embedding"]
        np.testing.assert_allclose(cut, wanted[-1], atol=2e-5)
        assert "100" in post(input=TEXTS[-1], truncate=False)["error"]
        for name in ("tiny", "bert-reranker"):
            assert post(model=name, input="a")["error"].endswith("embedding models here: bert")
        assert server.metric("model_loaded", model="bert-reranker") == 0
        listed = {
            each["name"]: each["capabilities"] for each in server.http.get("/api/tags").json()["models"]
        }
        assert listed.keys() == {"tiny:latest", "bert:latest"} and listed["bert:latest"] == ["embedding"]
        assert post(GENERATE, model="bert", keep_alive=0)["done_reason"] == "unload"
        eventually(lambda: server.metric("model_loaded", model="bert") == 0)


def test_durations():
    meant = {"1h30m": 5400, "1.5s": 1.5, "250ms": 0.25, "0": 0, "-0s": 0, "300": 300, 2.5: 2.5, None: None}
    meant |= dict.fromkeys([-1, "-1", "-1m"], math.inf)
    assert {given: seconds_in(given) for given in meant} == meant


def test_a_stream_breaks_its_silence_and_ends_with_a_failure(start):
    server = start(keep_alive=0.02, drain_timeout=0)
    server.device.allow(0)
    with server.http.stream("POST", CHAT, json={"messages": HELLO}) as reply:
        lines = map(json.loads, reply.iter_lines())
        first = next(lines)
        server.stop()
        *_, last = lines
    assert (first["message"]["content"], first["done"]) == ("", False)
    assert last == {"error": "the server is shutting down"}


def test_the_guards_are_those_of_every_route(start):
    server = start(api_key="sesame", max_messages=1, max_body_bytes=500)
    key = {"Authorization": "Bearer sesame"}
    assert server.http.head("/").is_success and server.http.head("/api/version", headers=key).is_success
    for status, reply in (
        (401, server.http.get("/api/tags")),
        (403, server.http.get("/api/tags", headers=key | {"Origin": "https://elsewhere.example"})),
        (400, server.http.post(CHAT, json={"messages": HELLO * 2}, headers=key)),
        (413, server.http.post(GENERATE, json={"prompt": "a" * 500}, headers=key)),
        (404, server.http.post("/api/create", json={}, headers=key)),
        (404, server.http.post("/api/embed", json={"input": "a"}, headers=key)),
    ):
        assert reply.status_code == status and isinstance(reply.json()["error"], str)


def test_keep_alive_unloads_even_the_only_model_and_the_server_stays_ready(start):
    server = start()

    def running():
        return [model["name"] for model in server.http.get("/api/ps").json()["models"]]

    assert running() == ["tiny:latest"]
    assert whole(server, messages=[], keep_alive=0)["done_reason"] == "unload" and running() == []
    eventually(lambda: server.metric("model_loaded", model="tiny") == 0)
    assert server.http.get("/health").is_success
    assert server.http.get("/admin/workload-stats").json()["kv_cache"]["capacity_bytes"] == 0
    assert whole(server, GENERATE, prompt="")["done_reason"] == "load" and running() == ["tiny:latest"]
    assert whole(server, keep_alive="10ms", options={"num_predict": 1})["done"]
    eventually(lambda: not running())
