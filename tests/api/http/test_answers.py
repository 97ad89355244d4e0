"""Constraints, reasoning, and what a reply says of how it was made."""

import json
import re

import jsonschema
import pytest

from tests.support.server import CHAT, COMPLETIONS, HELLO, events_in
from tests.support.tools import FORECAST, closed

SCHEMA = closed(n={"enum": [1, 2]})
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
PROMPTS = {CHAT: {"messages": HELLO, "reasoning_effort": "none"}, COMPLETIONS: {"prompt": "a"}}
CONSTRAINTS = [
    ({"regex": "[A-Z]{3}-[0-9]"}, "[A-Z]{3}-[0-9]"),
    ({"choice": ["yes", "no"]}, "yes|no"),
    ({"grammar": '<s> ::= "a" <t>\n<t> ::= "b" | "c"'}, "a[bc]"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, r'{\s*"n":\s*[12]\s*}'),
]


def text_of(choice):
    return choice["text"] if "text" in choice else (choice.get("message") or choice["delta"])["content"]


@pytest.mark.parametrize("path", PROMPTS)
@pytest.mark.parametrize(("fields", "pattern"), CONSTRAINTS, ids=["regex", "choice", "grammar", "schema"])
def test_a_constraint_holds_streamed_or_not(agent, path, fields, pattern):
    body = {**PROMPTS[path], **fields, "seed": 3}
    whole = agent.http.post(path, json=body).json()
    *chunks, _ = events_in(agent.http.post(path, json=body | {"stream": True}).text)
    text = text_of(whole["choices"][0])
    assert re.fullmatch(pattern, text) and text == "".join(text_of(each["choices"][0]) for each in chunks)
    for reply in whole, chunks[-1]:
        [choice] = reply["choices"]
        assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", "grammar_complete")
        assert reply["shohin_metrics"]["grammar_constrained"]


def test_min_tokens_outranks_a_wish_to_stop(agent):
    eager = dict.fromkeys(agent.model.stop_tokens, 100)
    assert agent.complete(logit_bias=eager, extra_body={"min_tokens": 4}).usage.completion_tokens == 5


def test_json_is_closed_in_time_or_refused_with_both_numbers(agent):
    def ask(form, **fields):
        return agent.http.post(
            CHAT, json={**PROMPTS[CHAT], "response_format": form, "seed": 0, **fields}
        ).json()

    schema = closed(text={"type": "string", "minLength": 20})
    form = {"type": "json_schema", "json_schema": {"name": "note", "schema": schema}}
    [choice] = ask(form, max_tokens=34)["choices"]
    jsonschema.validate(json.loads(text_of(choice)), schema)
    assert choice["finish_reason"] == "length"
    assert isinstance(json.loads(text_of(ask({"type": "json_object"}, max_tokens=9)["choices"][0])), dict)
    error = ask(form, max_completion_tokens=5)["error"]
    assert error["param"] == "max_completion_tokens" and re.search(
        r"\d\d tokens, but at most 5", error["message"]
    )
    assert ask(form, max_tokens=5, close_on_length=False)["usage"]["completion_tokens"] == 5


@pytest.mark.parametrize(
    ("said", "fields"), [("<think>\nHm.\n</think>\n\nYes", {}), ("Hm.</think>Yes", THINKING)]
)
def test_reasoning_is_apart_from_content_under_both_names(agent, said, fields):
    agent.will_say(said)
    reply = agent.chat(stop=">!", extra_body=fields)
    assert reply.usage.completion_tokens_details.reasoning_tokens == (4 if fields else 7)
    agent.will_say(said)
    with agent.client.chat.completions.stream(
        model="any", messages=HELLO, stop=">!", extra_body=fields
    ) as stream:
        joined = stream.get_final_completion()
    for message in reply.choices[0].message, joined.choices[0].message:
        assert (message.reasoning_content, message.reasoning, message.content) == ("Hm.", "Hm.", "Yes")


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning"])
def test_reasoning_may_come_back_under_either_name(agent, name):
    agent.chat([*HELLO, {"role": "assistant", "content": "Yes", name: "Hm."}, *HELLO], max_tokens=1)
    assert "<think>Hm.</think>Yes" in agent.seen()


@pytest.mark.parametrize(("fields", "pattern"), CONSTRAINTS, ids=["regex", "choice", "grammar", "schema"])
def test_thinking_is_free_until_its_budget_ends_and_the_answer_is_constrained(agent, fields, pattern):
    agent.will_say("free", then_stop=False)
    message = agent.chat(extra_body={**THINKING, **fields, "thinking_budget": 4}).choices[0].message
    assert message.reasoning == "free" and re.fullmatch(pattern, message.content)


def test_endless_thinking_leaves_room_for_a_required_call(agent):
    stubborn = {ord("z"): 100, ord("}"): 50, ord("1"): 50, ord('"'): 50}
    fields = {"tools": [FORECAST], "tool_choice": "required", "parallel_tool_calls": False}
    [choice] = agent.chat(**fields, max_tokens=340, seed=0, logit_bias=stubborn, extra_body=THINKING).choices
    assert set(choice.message.reasoning) == {"z"} and choice.finish_reason == "tool_calls"


@pytest.mark.parametrize("usage", [False, True])
def test_metrics_and_precision_come_with_a_reply_and_with_the_last_chunk(agent, usage):
    body = {"prompt": ["a", "b"], "n": 2, "max_tokens": 3, "ignore_eos": True}
    streaming = {"stream": True, "stream_options": {"include_usage": usage}}
    *earlier, last, _ = events_in(agent.http.post(COMPLETIONS, json=body | streaming).text)
    assert not any("shohin_metrics" in chunk for chunk in earlier)
    for reply in last, agent.http.post(COMPLETIONS, json=body).json():
        metrics = reply["shohin_metrics"]
        assert metrics.pop("tokens_per_second") > 0 and metrics.pop("ttft_ms") > 0
        assert metrics == {"acceptance_rate": 0, "grammar_constrained": False, "speculative_iterations": 0}
        assert reply["kv_precision"] == "fp16"


def test_a_compressed_cache_is_reported_unless_a_request_pins_itself(start):
    server = start(kv_precision="q4", kv_memory="128KiB", context_length=256)  # one context at FP16
    prompts = [[5] * 120, [6] * 120]
    for pinned, expected in ((False, {"q8", "q4"}), (True, {"fp16"})):
        reply = server.complete(prompts, max_tokens=50, extra_body={"ignore_eos": True, "pin_fp16": pinned})
        assert reply.kv_precision in expected
    cache = server.http.get("/admin/workload-stats").json()["kv_cache"]
    assert (cache["level"], cache["memory_factor"], cache["upgrades"]) == ("q4", 0.25, 0)
    assert server.metric("kv_cache_compression_level") == 2


def test_a_repeated_prompt_reports_its_cached_tokens_within_its_salt(server):
    def cached(salt):
        reply = server.complete([9] * 100, max_tokens=1, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) > 0 for salt in ("ada", "ada", "bob")] == [False, True, False]
