"""POST /v1/responses, checked against the types of OpenAI's SDK."""

import json
import random

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from shohin.api.http.responses.tools import FreeText
from tests.support.server import RESPONSES, events_in
from tests.support.tools import FORECAST, WEATHER, tagged

TOOLS = [{"type": "function", **each["function"]} for each in (WEATHER, FORECAST)]
CALL = tagged("weather", city="Oslo")
EVERYTHING = f"<think>Hm.</think>Looking.\n{CALL}\n{tagged('weather_forecast', days=2)}"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def gist(response):
    return [
        (item.type, item.status, item.arguments if item.type == "function_call" else item.content[0].text)
        for item in response.output
    ]


def test_a_stream_announces_and_closes_everything_and_ends_with_the_whole(agent):
    agent.will_say(EVERYTHING)
    whole = Response.model_validate(agent.http.post(RESPONSES, json={"input": "Hi", "tools": TOOLS}).json())
    assert gist(whole) == [
        ("reasoning", "completed", "Hm."),
        ("message", "completed", "Looking."),
        ("function_call", "completed", '{"city": "Oslo"}'),
        ("function_call", "completed", '{"days": 2}'),
    ]
    assert (whole.status, whole.usage.output_tokens_details.reasoning_tokens) == ("completed", 5)

    agent.will_say(EVERYTHING)
    text = agent.http.post(RESPONSES, json={"input": "Hi", "tools": TOOLS, "stream": True}).text
    events = list(map(EVENT.validate_python, events_in(text)))
    created, progress, *inner, last = events
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [line for line in text.split("\n") if line.startswith("event")] == [
        f"event: {e.type}" for e in events
    ]
    assert (created.type, created.response.output, progress.type) == (
        "response.created",
        [],
        "response.in_progress",
    )
    assert (last.type, gist(last.response)) == ("response.completed", gist(whole))
    assert last.response.shohin_metrics["grammar_constrained"] and last.response.kv_precision == "fp16"
    assert [event.output_index for event in inner] == sorted(event.output_index for event in inner)
    bodies = ["reasoning_text", "output_text", "function_call_arguments", "function_call_arguments"]
    for index, (item, body) in enumerate(zip(last.response.output, bodies, strict=True)):
        own = [event for event in inner if event.output_index == index]
        kinds = [f"{body}.delta", f"{body}.done"]
        kinds = kinds if item.type == "function_call" else ["content_part.added", *kinds, "content_part.done"]
        expected = [f"response.{kind}" for kind in ("output_item.added", *kinds, "output_item.done")]
        assert list(dict.fromkeys(event.type for event in own)) == expected
        assert {event.item_id for event in own[1:-1]} == {item.id} and own[-1].item == item
        assert "".join(getattr(event, "delta", "") for event in own) == gist(whole)[index][2]


def test_output_can_be_sent_back_as_input(agent):
    agent.will_say(EVERYTHING)
    with agent.client.responses.stream(model="any", input="Hi", tools=TOOLS) as stream:
        first = stream.get_final_response()
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
        for call in first.output[2:]
    ]
    items = [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}, *first.output, *results]
    agent.device.steps.clear()
    agent.will_say("Fine.")
    assert (
        agent.client.responses.create(model="any", instructions="Be brief.", input=items).output_text
        == "Fine."
    )
    assert agent.seen().startswith("<|im_start|>system\nBe brief.")
    assert f"assistant\n<think>Hm.</think>Looking.{CALL}<tool_call>" in agent.seen()
    assert agent.seen().count("tool\nsunny") == 2


def test_structured_output_and_a_named_tool_are_enforced(agent):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    fields = {"model": "any", "input": "Hi", "reasoning": {"effort": "none"}}
    assert isinstance(agent.client.responses.parse(**fields, text_format=Verdict).output_parsed, Verdict)
    named = {"type": "function", "name": "weather_forecast"}
    subset = {"type": "allowed_tools", "mode": "required", "tools": [named]}
    for choice in named, subset:
        [call] = agent.client.responses.create(
            **fields, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False
        ).output
        assert call.name == "weather_forecast" and 1 <= json.loads(call.arguments)["days"] <= 7


def test_a_cut_off_call_is_incomplete(agent):
    agent.will_say(CALL)
    *_, last = agent.client.responses.create(
        model="any", input="Hi", tools=TOOLS, max_output_tokens=47, stream=True
    )
    assert (last.type, last.response.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )
    assert gist(last.response) == [("function_call", "incomplete", '{"city": "Os')]


def test_a_failure_in_mid_stream_is_an_event_that_the_sdk_raises(agent):
    body = {"model": "any", "input": "Hi", "stream": True}
    agent.will_say("ab!")  # the constraint rules the last token out, which fails this request alone
    *_, error, _, _, _, failed = map(
        EVENT.validate_python, events_in(agent.http.post(RESPONSES, json=body | {"regex": "abc"}).text)
    )
    assert (error.type, failed.type, failed.response.error.message) == (
        "error",
        "response.failed",
        error.message,
    )
    agent.will_say("ab!")
    with pytest.raises(openai.APIError, match="constraint"):
        list(agent.client.responses.create(**body, extra_body={"regex": "abc"}))


@pytest.mark.parametrize(
    "field",
    [
        {"previous_response_id": "resp_1"},
        {"input": [{"type": "compaction", "encrypted_content": "x"}]},
        {"input": []},
        {"include": ["message.output_text.logprobs"]},
        {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "x"}]}]},
        {"input": "long " * 1000},
        {"tools": [{"type": "namespace", "name": "a", "tools": [{"type": "custom"}]}]},
        {"tool_choice": {"type": "web_search"}},
        {"tool_choice": {"type": "allowed_tools"}},
        {"text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": 5}}}},
        {"n": 2},
    ],
    ids=lambda field: str(field)[:40],
)
def test_what_cannot_be_done_is_refused_by_name(agent, field):
    refused = agent.http.post(RESPONSES, json={"input": "Hi", "stream": True, **field})
    assert (refused.status_code, [refused.json()["error"]["param"]]) == (400, list(field))


def streamed(agent, **fields):
    """The events, as the SDK's strict types."""
    text = agent.http.post(RESPONSES, json={"input": "Hi", "stream": True, **fields}).text
    return list(map(EVENT.validate_python, events_in(text)))


def test_a_tool_in_a_namespace_is_called_and_sent_back_by_its_own_name(agent):
    group = {"type": "namespace", "name": "sky", "description": "Of the sky.", "tools": TOOLS}
    call = tagged("sky.weather", city="Oslo")
    agent.will_say(call)
    [item] = streamed(agent, tools=[group, TOOLS[0]])[-1].response.output
    assert (item.type, item.namespace, item.name) == ("function_call", "sky", "weather")
    assert agent.seen().count("Of the sky.") == 1

    agent.device.steps.clear()
    choice = {"type": "function", "name": "weather_forecast"}
    fields = {"tools": [group], "tool_choice": choice, "reasoning": {"effort": "none"}}
    [forced] = agent.client.responses.create(model="any", input=[item.to_dict()], **fields).output
    assert (forced.namespace, forced.name) == ("sky", "weather_forecast") and call in agent.seen()


def test_a_custom_tool_takes_free_text(agent):
    text = 'print("é")\n'
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [{"type": "custom", "name": "run", "format": grammar}]
    agent.will_say(tagged("run", input=text))
    events = streamed(agent, tools=tools)
    [item] = events[-1].response.output
    assert (item.type, item.name, item.input) == ("custom_tool_call", "run", text)
    assert "".join(event.delta for event in events if event.type.endswith("input.delta")) == text
    assert "start: /.+/" in agent.seen()

    agent.device.steps.clear()
    output = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "done"}
    tools[0]["format"] = {"type": "grammar", "syntax": "regex", "definition": "a{3}|b{2}"}
    fields = {
        "tools": tools,
        "tool_choice": {"type": "custom", "name": "run"},
        "reasoning": {"effort": "none"},
    }
    [forced] = agent.client.responses.create(model="any", input=[item.to_dict(), output], **fields).output
    assert forced.input in ("aaa", "bb")
    assert tagged("run", input=text) in agent.seen() and "tool\ndone" in agent.seen()


def test_free_text_is_the_same_however_its_json_is_cut():
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices('au"\\\n\x01é🌱 }', k=8))
        written = json.dumps({"input": text}, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
        cuts = sorted(rng.sample(range(len(written)), 8))
        reader = FreeText()
        pieces = [
            reader.feed(written[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)
        ]
        assert "".join(pieces) == text


def test_hosted_tools_are_left_out_with_a_notice(agent):
    searched = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    added = {"type": "additional_tools", "role": "developer", "tools": TOOLS[:1]}
    items = [searched, {"type": "shell_call_output"}, added, {"role": "user", "content": "Hi"}]
    body = {"input": items, "tools": [{"type": "web_search"}]}
    agent.will_say(CALL)
    reply = agent.http.post(RESPONSES, json=body)
    assert (
        reply.headers["x-shohin-ignored"]
        == "tools.web_search, input.web_search_call, input.shell_call_output"
    )
    assert reply.json()["output"][0]["name"] == "weather" and "web_search" not in agent.seen()


def test_a_response_repeats_its_request(agent):
    fields = {
        "instructions": "Be kind.",
        "max_output_tokens": 1,
        "max_tool_calls": 2,
        "metadata": {"run": "7"},
        "prompt_cache_key": "k",
        "reasoning": {"effort": "low", "summary": "auto"},
        "safety_identifier": "s",
        "store": False,
        "temperature": 0.5,
        "text": {"format": {"type": "text"}, "verbosity": "low"},
        "user": "ada",
    }
    response = streamed(agent, **fields)[-1].response.to_dict()
    assert {name: response[name] for name in fields} == fields
    assert "system\nBe kind.\n\nKeep your answers brief." in agent.seen()
