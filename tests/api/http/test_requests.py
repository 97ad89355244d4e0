"""Every field is honoured or refused by name."""

import random

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsStreaming as CompletionParams
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming as ResponseParams

from tests.support.server import CHAT, COMPLETIONS, HELLO, RESPONSES

ENDLESS = {"extra_body": {"ignore_eos": True}}
# Bookkeeping and hints, which cannot change an answer.
NEVER_READ = {"metadata", "prediction", "safety_identifier", "service_tier", "store", "user"}
NEVER_READ |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def test_a_chat_reply_is_what_the_sdk_describes(server):
    server.will_say("Hi there")
    reply = ChatCompletion.model_validate(server.http.post(CHAT, json={"messages": HELLO}).json())
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", "Hi there")
    assert (choice.finish_reason, choice.logprobs, reply.model) == ("stop", None, server.model.name)
    assert reply.usage.prompt_tokens == len(server.model.template.encode(HELLO))
    assert reply.usage.total_tokens - reply.usage.prompt_tokens == reply.usage.completion_tokens == 9


def test_max_completion_tokens_beside_bookkeeping_fields(server):
    bookkeeping = {"store": False, "metadata": {"run": "7"}, "user": "ada", "service_tier": "auto"}
    reply = server.chat(max_completion_tokens=5, stop=None, **bookkeeping, **ENDLESS)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (5, "length")
    assert server.chat(max_completion_tokens=2, max_tokens=9, **ENDLESS).usage.completion_tokens == 2


@pytest.mark.parametrize(
    ("path", "params", "needed"),
    [
        (CHAT, ChatParams, {"messages": HELLO}),
        (COMPLETIONS, CompletionParams, {"prompt": "a"}),
        (RESPONSES, ResponseParams, {"input": "a"}),
    ],
)
def test_every_field_of_the_sdk_is_known_and_may_be_null(server, path, params, needed):
    names = params.__required_keys__ | params.__optional_keys__
    needed = {**needed, "max_tokens": 1}
    assert server.http.post(path, json=dict.fromkeys(names) | needed).status_code == 200
    for name in names - NEVER_READ:
        assert refusal(server.http.post(path, json={**needed, name: [[["odd"]]]}))["param"] == name


def test_values_that_ask_for_nothing_are_accepted(server):
    nothing = {
        "tools": [],
        "tool_choice": "none",
        "response_format": {"type": "text"},
        "modalities": ["text"],
    }
    assert server.chat(max_tokens=1, **nothing).choices


@pytest.mark.parametrize(
    "field",
    [
        {"temperature": -1},
        {"temperature": "hot"},
        {"top_p": 1.5},
        {"n": 0},
        {"n": 129},
        {"max_tokens": -2},
        {"repeat_penalty": 0},
        {"guided_regex": "("},
        {"mirostat": 2},
        {"stop_token_ids": [5]},
        {"structured_outputs": {"structural_tag": "{}"}},
        {"max_completion_tokens": 1.5},
        {"top_logprobs": 21},
        {"stop": [""]},
        {"logit_bias": {"99999999": 1}},
        {"stream_options": {"include_usage": "yes"}},
        {"messages": []},
        {"messages": ["Hello"]},
        {"messages": None},
        {"messages": [{"content": "no role"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
        {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": 7}}]}]},
        {"tools": [{"type": "function", "function": {"name": "two words"}}]},
        {"tools": [{"type": "custom", "custom": {"name": "f"}}]},
        {"tool_choice": "required"},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/nowhere"}}}},
        {"regex": "("},
        {"functions": [{"name": "f"}]},
        {"reasoning_effort": "some"},
    ],
    ids=str,
)
def test_a_bad_field_is_named_before_any_stream_begins(server, field):
    [name] = field
    error = refusal(server.http.post(CHAT, json={"messages": HELLO, "stream": True, **field}))
    assert error["param"].startswith(name)
    assert error["type"] == "invalid_request_error"


@pytest.mark.parametrize("prompt", [[], [[]], [-1], [10**9], [10**30], [1, "a"], 5, ["a"] * 129])
def test_a_bad_prompt_is_refused(server, prompt):
    assert refusal(server.http.post(COMPLETIONS, json={"prompt": prompt}))["param"] == "prompt"


def test_sampling_fields_reach_the_engine(server):
    def text(**fields):
        return server.complete(max_tokens=12, extra_body={"ignore_eos": True, **fields}).choices[0].text

    greedy = text(temperature=0)
    assert text(top_k=1) == text(top_p=0) == text(min_p=1) == greedy
    assert text(seed=1, temperature=5) == text(seed=1, temperature=5) != text(seed=2, temperature=5)
    [letter] = server.model.tokenizer.encode("z")
    assert text(logit_bias={str(letter): 100}) == "z" * 12


def test_the_servers_defaults_yield_to_a_request(start):
    server = start(defaults={"stop": ("b",)})
    for stop, expected in ((None, "a"), ("c", "ab"), ([], "abc")):
        server.will_say("abc")
        assert server.chat(stop=stop).choices[0].message.content == expected


def test_history_with_tool_calls_and_text_parts(server):
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    parts = [{"type": "text", "text": "sunny"}, {"type": "text", "text": "and warm"}]
    server.will_say("Earlier")
    returned = server.chat().choices[0].message
    server.device.steps.clear()
    history = [
        *HELLO,
        returned.model_dump(),
        {"role": "user", "content": [{"type": "text", "text": "Weather?"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": parts},
    ]
    server.chat(history, max_tokens=1, extra_body={"cache_salt": "history"})
    seen = server.seen()
    assert all(text in seen for text in ("Earlier", "Weather?", "sunny", "and warm"))
    assert "None" not in seen and "'text'" not in seen


def test_prompts_as_text_ids_and_lists_of_either(server):
    texts = ["one", "three"]
    ids = [server.http.post("/tokenize", json={"prompt": text}).json()["tokens"] for text in texts]
    fields = {"max_tokens": 6, "temperature": 0, **ENDLESS}
    alone = [server.complete(text, **fields).choices[0].text for text in texts]
    assert server.complete(ids[0], **fields).choices[0].text == alone[0]
    expected = list(enumerate([alone[0], alone[0], alone[1], alone[1]]))
    for prompts in (texts, ids):
        reply = Completion.model_validate(server.complete(prompts, n=2, **fields).to_dict())
        assert [(choice.index, choice.text) for choice in reply.choices] == expected
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, ids)), 24)
    streamed = [""] * 4
    for chunk in server.complete(texts, n=2, stream=True, **fields):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert list(enumerate(streamed)) == expected


def test_chat_logprobs(server):
    reply = server.chat(max_tokens=4, logprobs=True, top_logprobs=5, top_p=0.2, **ENDLESS)
    [choice] = ChatCompletion.model_validate(reply.to_dict()).choices
    entries = choice.logprobs.content
    assert len(entries) == 4
    for entry in entries:
        scores = [other.logprob for other in entry.top_logprobs]
        assert len(scores) == 5 and scores == sorted(scores, reverse=True)
        assert -9999 <= entry.logprob <= scores[0] <= 0

    server.will_say("é", then_stop=False)
    entries = server.chat(max_tokens=2, logprobs=True).choices[0].logprobs.content
    assert [(entry.bytes, entry.top_logprobs) for entry in entries] == [([0xC3], []), ([0xA9], [])]


def test_echo_scores_the_prompt_as_generation_did(server):
    prompt = server.model.tokenizer.encode("q")
    server.will_say("éz", then_stop=False)
    drawn = list(server.device.script)
    generated = server.complete(prompt, max_tokens=3, logprobs=0).choices[0].logprobs
    [choice] = server.complete(prompt + drawn, max_tokens=0, echo=True, logprobs=2).choices
    scores = choice.logprobs
    assert (choice.text, scores.tokens) == ("qéz", ["q", r"bytes:\xc3", r"bytes:\xa9", "z"])
    assert scores.text_offset == [0, 1, 1, 2]
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert scores.token_logprobs[1:] == pytest.approx(generated.token_logprobs, abs=1e-3)
    assert all(len(top) in (2, 3) for top in scores.top_logprobs[1:])


@pytest.mark.parametrize("stream", [False, True])
def test_an_overlong_prompt_is_refused_with_both_counts(server, stream):
    with pytest.raises(
        openai.BadRequestError, match=r"maximum context length is 256 .* 300 tokens"
    ) as caught:
        server.complete([5] * 300, stream=stream)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize("ceiling", [64000, None])
def test_an_answer_stops_at_the_end_of_the_context(server, ceiling):
    reply = server.complete([5] * 250, max_tokens=ceiling, **ENDLESS)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (256, "length")


def test_the_operators_ceiling_and_limits(start):
    server = start(max_tokens=3, max_messages=2, max_body_bytes=1000)
    assert server.chat(HELLO * 2, max_tokens=64000, **ENDLESS).usage.completion_tokens == 3
    assert refusal(server.http.post(CHAT, json={"messages": HELLO * 3}))["param"] == "messages"
    assert server.http.post(COMPLETIONS, content=b'{"prompt": "a"}'.ljust(1000)).status_code == 200
    for content in (b" " * 1001, b" " * 300_000, iter([b" " * 600] * 2)):
        assert refusal(server.http.post(CHAT, content=content), 413)["code"] == "request_too_large"


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud80"}'])
def test_a_body_that_is_not_a_json_object(server, body):
    assert "JSON" in refusal(server.http.post(COMPLETIONS, content=body))["message"]


def test_nesting_is_limited_and_a_bom_is_not_a_mistake(server):
    def post(depth):
        body = b'\xef\xbb\xbf{"prompt": "a",\r\n"max_tokens": 1, "metadata": %b}'
        return server.http.post(COMPLETIONS, content=body % (b"[" * (depth - 1) + b"]" * (depth - 1)))

    assert post(64).status_code == 200
    for depth in (65, 100_000):
        assert "nested more than 64" in refusal(post(depth))["message"]


def test_unknown_routes_and_methods(server):
    assert refusal(server.http.post("/v1/moderations", json={}), 404)["code"] == "not_found"
    response = server.http.get(CHAT)
    assert refusal(response, 405)["code"] == "method_not_allowed"
    assert "POST" in response.headers["allow"]


def test_random_values_never_cause_a_server_error(server):
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    values = [0, -1, 1, 2, 1e-320, 1e308, 2**64, -(2**70), True, "", "\0", [], [""], [2**40], {}, {"1": 1e9}]
    values += [[{}], [{"role": 1}], [{"role": "user", "content": {}}], [{"role": "user", "content": [None]}]]
    chance = random.Random(0)
    for path, name in [(CHAT, "ChatRequest"), (COMPLETIONS, "CompletionRequest")] * 30:
        body = {"messages": HELLO} if path == CHAT else {"prompt": "a"}
        body[chance.choice(list(schemas[name]["properties"]))] = chance.choice(values)
        body |= {"max_tokens": 2} | ({"max_completion_tokens": 2} if path == CHAT else {})
        assert server.http.post(path, json=body).status_code in (200, 400), body
    assert server.http.get("/health").status_code == 200
