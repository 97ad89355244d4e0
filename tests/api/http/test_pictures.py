"""Pictures in each protocol, for a model that sees and for one that does not."""

import json
import logging
import socket
import threading

import anthropic
import pytest

from shohin.chat.pictures import reader
from tests.support.messages import calls, result, said
from tests.support.photos import data_url, image_part, in_base64, swatch
from tests.support.server import CHAT, COMPLETIONS, HELLO, PATIENCE, RESPONSES, live_server
from tests.support.vision_files import write_seeing_model

MESSAGES, OLLAMA = "/v1/messages", "/api/chat"
RED, BLUE = swatch("red", (96, 64)), swatch("blue", (96, 64))
TEXT = {"type": "text", "text": "Hi"}
OPTIONS = {"max_tokens": 6, "ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    with live_server(write_seeing_model(tmp_path_factory.mktemp("seeing")), picture_tokens=6) as live:
        yield live


def block(source):
    """Anthropic's, for base64 or for anything that a client might put in its place."""
    kind = {"type": "url", "url": source} if "://" in source else {"type": "base64", "data": source}
    return {"type": "image", "source": {"media_type": "image/png", **kind}}


def from_the_user(source):
    """The same conversation for each route."""
    parts = [{"type": "input_image", "image_url": source}, {"type": "input_text", "text": "Hi"}]
    return {
        CHAT: {"messages": [said("user", [image_part(source), TEXT])]},
        RESPONSES: {"input": [said("user", parts)]},
        MESSAGES: {"messages": [said("user", [block(source), TEXT])], "thinking": {"type": "adaptive"}},
        OLLAMA: {"messages": [said("user", "Hi", images=[source])]},
        "/api/generate": {"prompt": "Hi", "images": [source]},
    }


def from_a_tool(source):
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    parts = [{"type": "input_image", "image_url": source}]
    use = said("assistant", [{"type": "tool_use", "id": "a", "name": "f"}])
    returned = said("user", [{"type": "tool_result", "tool_use_id": "a", "content": [block(source)]}])
    return {
        CHAT: {"messages": [calls("a"), result("a", [image_part(source)])]},
        RESPONSES: {"input": [call, {"type": "function_call_output", "call_id": "a", "output": parts}]},
        MESSAGES: {"messages": [use, returned], "thinking": {"type": "adaptive"}},
        OLLAMA: {"messages": [calls("a"), said("tool", "", images=[source])]},
    }


def post_each(server, bodies, **options):
    fixed = {"stream": False, "max_tokens": 1, **options}
    return [server.http.post(path, json=body | fixed) for path, body in bodies.items()]


def prompt_tokens(reply):
    usage = reply.raise_for_status().json().get("usage") or reply.json()
    names = "prompt_tokens", "input_tokens", "cache_read_input_tokens", "prompt_eval_count"
    return sum(usage.get(name) or 0 for name in names)


@pytest.mark.parametrize("bodies", [from_the_user, from_a_tool])
def test_every_protocol_shows_the_model_the_same(seeing, bodies):
    sent = bodies(in_base64(RED))
    counted = seeing.http.post("/tokenize", json=sent[CHAT]).json()
    assert seeing.http.post("/detokenize", json=counted).json()["prompt"].count("<|image_pad|>") == 6
    assert set(map(prompt_tokens, post_each(seeing, sent))) == {counted["count"]}


def test_the_sdks_get_answers_that_depend_on_the_pixels(seeing):
    def answer(file):
        [choice] = seeing.chat(
            **from_the_user(data_url(file))[CHAT], logprobs=True, extra_body=OPTIONS
        ).choices
        return choice.message.content, choice.logprobs

    assert answer(RED)[1] != answer(BLUE)[1]
    plain = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    with anthropic.Anthropic(base_url=seeing.url, api_key="unused", http_client=plain) as client:
        asked = {"model": "any", **from_the_user(in_base64(RED))[MESSAGES]}
        message = client.messages.create(**asked, max_tokens=6, extra_body=OPTIONS)
        counted = client.messages.count_tokens(**asked).input_tokens
    assert message.content[0].text == answer(RED)[0]
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted


def test_a_stored_response_keeps_its_picture(seeing):
    first = seeing.client.responses.create(**from_the_user(data_url(RED))[RESPONSES], extra_body=OPTIONS)
    second = seeing.client.responses.create(input="And?", previous_response_id=first.id, max_output_tokens=1)
    assert second.usage.input_tokens_details.cached_tokens >= 32
    assert second.usage.input_tokens > first.usage.input_tokens


def test_only_a_model_that_sees_says_so_and_takes_pictures(seeing, agent):
    for server in seeing, agent:
        [card] = server.http.get("/v1/models").json()["data"]
        shown = server.http.post("/api/show", json={"model": card["id"]}).json()
        assert ("see" in card["abilities"]) == ("vision" in shown["capabilities"]) == (server is seeing)
    for reply in post_each(agent, from_the_user(in_base64(RED))):
        assert reply.status_code == 400 and "tiny reads only text, not pictures" in reply.text
    assert all(reply.is_success for reply in post_each(agent, from_a_tool(in_base64(RED))))
    assert agent.seen().count("(image left out: this model reads only text)") == 4


def test_nothing_is_fetched_or_opened(seeing, tmp_path):
    (path := tmp_path / "red.png").write_bytes(RED)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for source in f"http://127.0.0.1:{listener.getsockname()[1]}/red.png", path.as_uri(), str(path):
            assert {each.status_code for each in post_each(seeing, from_the_user(source))} == {400}
            for key in "path", "image", "url":
                messages = [said("user", [{"type": "image", key: source}])]
                assert seeing.http.post(CHAT, json={"messages": messages}).status_code == 400
            tokens = seeing.http.post("/tokenize", json=from_a_tool(source)[CHAT]).json()
            assert "(image left out: " in seeing.http.post("/detokenize", json=tokens).json()["prompt"]
        ignored = seeing.http.post("/tokenize", json={"messages": HELLO, "images": [str(path)]})
        assert ignored.json() == seeing.http.post("/tokenize", json={"messages": HELLO}).json()
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_damaged_one_gets_a_400_and_none_is_logged(seeing, caplog):
    caplog.set_level(logging.DEBUG, "shohin")
    for file, status in (RED, 200), (RED[:-40], 400):
        replies = post_each(seeing, from_the_user(in_base64(file)))
        assert {each.status_code for each in replies} == {status}
    assert all("damaged or cut short" in each.text for each in replies)
    logged = repr([vars(record) for record in caplog.records])
    assert "invalid_image" in logged and in_base64(RED)[:12] not in logged and "IHDR" not in logged


def test_only_pictures_may_make_a_body_large(seeing, monkeypatch):
    monkeypatch.setattr("shohin.api.http.body.MAX_BYTES", 200_000)
    monkeypatch.setattr("shohin.api.http.body.MAX_BYTES_BESIDE_PICTURES", 70_000)
    large = in_base64(RED.ljust(60_000))
    assert all(each.is_success for each in post_each(seeing, from_the_user(large)))
    assert all(each.is_success for each in post_each(seeing, from_a_tool(large)))
    text = {CHAT: {"messages": [said("user", large)]}, COMPLETIONS: {"prompt": large}}
    for bodies in text, from_the_user(large * 3):
        assert {each.status_code for each in post_each(seeing, bodies)} == {413}


def test_others_are_answered_while_one_is_decoded(seeing, monkeypatch):
    begun, may_end, real = threading.Event(), threading.Event(), reader.decode

    def decode(*arguments):
        begun.set()
        may_end.wait(PATIENCE)
        return real(*arguments)

    monkeypatch.setattr(reader, "decode", decode)
    with seeing.send_raw(CHAT, from_the_user(in_base64(swatch("navy")))[CHAT] | OPTIONS) as waiting:
        assert begun.wait(PATIENCE)
        assert seeing.http.post(CHAT, json={"messages": HELLO, **OPTIONS}, timeout=PATIENCE / 2).is_success
        may_end.set()
        with waiting.makefile("rb") as reply:
            assert json.loads(reply.read().partition(b"\r\n\r\n")[2])["usage"]["completion_tokens"] == 6
