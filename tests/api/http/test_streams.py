"""Streams say what whole replies say, and one client never harms another."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import quart
from openai.types.chat import ChatCompletionChunk

from tests.support.server import CHAT, COMPLETIONS, HELLO, events_in, eventually

ENDLESS = {"extra_body": {"ignore_eos": True}}
BULKY = {"messages": HELLO, "stream": True, "ignore_eos": True, "top_logprobs": 20, "n": 2, "seed": 1}


def pieces(server, **fields):
    chunks = server.chat(stream=True, **fields)
    return [chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].delta.content]


def read_to_end(connection):
    with connection, connection.makefile("rb") as reply:
        return events_in(reply.read().partition(b"\r\n\r\n")[2].decode())


def wait_until_stalled(server):
    """Until a request that has begun is no longer given steps."""

    def is_still():
        steps = len(server.device.steps)
        time.sleep(0.2)
        return 0 < steps == len(server.device.steps)

    eventually(is_still)


@pytest.mark.parametrize("usage", [True, False, None])
def test_the_usage_chunk_comes_last_and_only_if_asked_for(server, usage):
    server.will_say("Hi")
    body = {"messages": HELLO, "stream": True, "stream_options": {"include_usage": usage}}
    response = server.http.post(CHAT, json=body)
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done = events_in(response.text)
    chunks = [ChatCompletionChunk.model_validate(event) for event in events]
    assert done == "[DONE]" and len({chunk.id for chunk in chunks}) == 1
    if usage:
        last = chunks.pop()
        assert (last.choices, last.usage.completion_tokens) == ([], 3)
    assert all(len(chunk.choices) == 1 and chunk.usage is None for chunk in chunks)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]


def test_the_sdk_reassembles_several_choices_with_logprobs(server):
    fields = {"n": 3, "seed": 4, "max_tokens": 8, "logprobs": True, "top_logprobs": 2, **ENDLESS}
    whole = server.chat(**fields)
    with server.client.chat.completions.stream(model="any", messages=HELLO, **fields) as stream:
        stream.until_done()
        joined = stream.current_completion_snapshot

    def gist(choice):
        tokens = [entry.bytes for entry in choice.logprobs.content]
        return choice.index, choice.message.role, choice.message.content, tokens, choice.finish_reason

    assert list(map(gist, joined.choices)) == list(map(gist, whole.choices))


@pytest.mark.parametrize(
    ("said", "fields", "expected"),
    [
        ("a🦜b", {}, ["a", "🦜", "b"]),
        ("a🦜b", {"max_tokens": 3}, ["a", "�"]),
        (b"a\xffb", {}, ["a", "�", "b"]),
        ("a\nResult: 4", {"stop": ["\nResult:"]}, ["a"]),
        ("a\nRest", {"stop": "\nResult:"}, ["a", "\nRest"]),
        ("a\nRes", {"stop": "\nResult:"}, ["a", "\nRes"]),
        ("abcd", {"stop": ["d", "bc"]}, ["a"]),
        ("a\n\ndata: [DONE]\r\u2028", {}, list("a\n\ndata: [DONE]\r\u2028")),
    ],
)
def test_split_characters_and_stop_strings_streamed_or_not(server, said, fields, expected):
    server.will_say(said)
    assert pieces(server, **fields) == expected
    server.will_say(said)
    assert server.chat(**fields).choices[0].message.content == "".join(expected)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_a_disconnect_cancels_within_a_step(start, caplog, phase, stream):
    caplog.set_level("INFO", "shohin")
    server = start(max_sequences=1, step_tokens=16, streaming_step_tokens=16)
    device = server.device
    device.allow({"queued": 0, "prefill": 2, "decode": 10}[phase])
    if phase == "queued":
        ahead = server.send_raw(COMPLETIONS, {"prompt": [7], "max_tokens": 1, "stream": True})
        device.wait_until_held()
    with server.send_raw(COMPLETIONS, {"prompt": [5] * 100, "ignore_eos": True, "stream": stream}):
        device.wait_until_held()
        eventually(lambda: caplog.messages.count("request admitted") == 1 + (phase == "queued"))
        assert bool(device.steps[-1][0].draws) == (phase != "prefill")
    eventually(lambda: "disconnected" in caplog.messages)
    begun = len(device.steps)
    device.allow()
    eventually(lambda: server.metric("requests_total", outcome="cancelled") == 1)
    assert len(device.steps) == begun
    for gauge in ("running_sequences", "queued_requests", "kv_cache_used_bytes"):
        assert server.metric(gauge) == 0
    if phase == "queued":
        assert read_to_end(ahead)[-1] == "[DONE]"
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_slow_reader_pauses_alone_and_loses_nothing(start):
    server = start(stream_buffer=4)
    connection = server.send_raw(CHAT, {**BULKY, "max_tokens": 150})
    wait_until_stalled(server)
    assert len(server.device.steps) < 150
    assert server.chat(max_tokens=3, **ENDLESS).usage.completion_tokens == 3
    *events, done = read_to_end(connection)
    scored = [event["choices"][0]["logprobs"] for event in events]
    assert (sum(len(each["content"]) for each in scored if each), done) == (300, "[DONE]")


def test_a_reader_that_never_reads_is_dropped_and_told_so(start):
    server = start(stream_buffer=4, reader_timeout=0.2)
    connection = server.send_raw(CHAT, BULKY)
    eventually(lambda: server.metric("requests_total", outcome="stalled") == 1)
    assert server.metric("kv_cache_used_bytes") == 0
    assert "dropped" in read_to_end(connection)[-1]["error"]["message"]


def test_a_stalled_reader_cannot_keep_the_server_from_stopping(start):
    server = start(stream_buffer=4, drain_timeout=0)
    with server.send_raw(CHAT, BULKY):
        wait_until_stalled(server)
        server.stop()
        assert server.outcome.result(60) is None


def test_comments_fill_a_silence_and_no_timer_ends_it(start, monkeypatch):
    monkeypatch.setattr(quart.Quart, "default_config", {**quart.Quart.default_config, "RESPONSE_TIMEOUT": 0})
    server = start(keep_alive=0.02)
    server.will_say("late")
    server.device.allow(0)
    with server.http.stream("POST", CHAT, json={"messages": HELLO, "stream": True}) as response:
        lines = filter(None, response.iter_lines())
        assert [next(lines) for _ in range(3)] == [": keep-alive"] * 3
        server.device.allow()
        assert list(lines)[-1] == "data: [DONE]"
    server.will_say("late")
    server.device.allow(0)
    chunks = server.chat(stream=True)
    time.sleep(0.1)
    server.device.allow()
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "late"


def test_comments_can_be_switched_off(start):
    server = start(keep_alive=0)
    server.device.allow(0)
    with server.http.stream("POST", CHAT, json={"messages": HELLO, "stream": True, "max_tokens": 2}) as reply:
        time.sleep(0.1)
        server.device.allow()
        assert all(line.startswith("data: ") for line in reply.iter_lines() if line)


def test_a_full_queue_refuses_at_once(start):
    server = start(max_sequences=1, max_queued_requests=2)
    server.device.allow(0)
    admitted = [server.chat(stream=True, max_tokens=2)]
    server.device.wait_until_held()
    admitted += [server.chat(stream=True, max_tokens=2) for _ in range(2)]

    def knock(stream):
        with pytest.raises(openai.RateLimitError) as caught:
            server.chat(stream=stream)
        return caught.value.response.headers["retry-after"]

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(knock, [True, False] * 20)) == {"1"}
    server.device.allow(1)
    eventually(lambda: server.metric("queued_requests") == 2)
    server.device.allow()
    assert all(list(chunks)[-1].choices[0].finish_reason for chunks in admitted)
    assert server.metric("time_in_queue_seconds_count") == 3


def test_an_idle_server_takes_all_the_prompts_of_one_request(start):
    server = start(max_sequences=4, max_queued_requests=16, max_queued_tokens=16)
    reply = server.complete([[token, 7] for token in range(128)], max_tokens=1)
    assert [choice.index for choice in reply.choices] == list(range(128))


def test_a_long_prompt_stalls_neither_streams_nor_health(start):
    server = start(streaming_step_tokens=16)
    server.will_say("x" * 100)
    server.device.allow(1)
    with server.complete([7], stream=True) as running:
        next(running)
        server.device.wait_until_held()
        with server.complete([5] * 900, stream=True):
            for _ in range(5):
                server.device.allow(1)
                assert next(running).choices[0].text == "x"
                server.device.wait_until_held()
                assert server.http.get("/health").status_code == 200
            assert server.metric("running_sequences") == 2
            chunk = max(server.device.steps[-1], key=lambda span: len(span.tokens))
            assert chunk.start > 0 and 1 < len(chunk.tokens) <= 16


def test_the_example_client(server):
    example = Path(__file__).parents[3] / "examples" / "sse_client.py"

    def run(prompt):
        command = [sys.executable, "-X", "utf8", example, prompt, "--url", server.url]
        return subprocess.run(command, capture_output=True, encoding="utf-8", check=False)

    server.will_say("Hi 🦜")
    assert run("Hello").stdout == "Hi 🦜\n"
    refused = run("too long " * 300)
    assert refused.returncode == 1 and refused.stderr.startswith("This model's maximum context length")
