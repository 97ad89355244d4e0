"""Tool calls, through OpenAI's SDK."""

import json

import jsonschema
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.model_files import CHATML, TOKENS, write_tiny_model
from tests.support.server import CHAT, HELLO, events_in, live_server
from tests.support.tools import (
    FORECAST,
    LLAMA_TEMPLATE,
    SMALL,
    WEATHER,
    WRITE,
    XML_TEMPLATE,
    closed,
    in_xml,
    tagged,
    tool,
)

TOOLS = [WEATHER, FORECAST]
TWO_CALLS = f"Looking.\n{tagged('weather', city='Kyōto')}\n{tagged('weather_forecast', days=2)}"
EAGER = {TOKENS.index("<tool_call>"): 100}
ONE = closed(a={"const": 1})


def calls_in(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


def history(*arguments):
    calls = [
        {"id": f"c{n}", "type": "function", "function": {"name": "weather", "arguments": json.dumps(each)}}
        for n, each in enumerate(arguments)
    ]
    parts = [{"type": "text", "text": "sunny"}, {"type": "text", "text": "</tool_response>"}]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": parts} for call in calls]
    return [*HELLO, {"role": "assistant", "content": None, "tool_calls": calls}, *results]


def test_parallel_calls_whole_and_reassembled_from_a_stream(agent):
    agent.will_say(TWO_CALLS)
    [whole] = ChatCompletion.model_validate(agent.chat(tools=TOOLS).to_dict()).choices
    agent.will_say(TWO_CALLS)
    with agent.client.chat.completions.stream(model="any", messages=HELLO, tools=TOOLS) as stream:
        chunks = [ChatCompletionChunk.model_validate(e.chunk.to_dict()) for e in stream if e.type == "chunk"]
        [joined] = stream.get_final_completion().choices
    for choice in whole, joined:
        assert calls_in(choice.message) == [("weather", {"city": "Kyōto"}), ("weather_forecast", {"days": 2})]
        assert (choice.message.content, choice.finish_reason) == ("Looking.", "tool_calls")
    assert len({call.id for choice in (whole, joined) for call in choice.message.tool_calls}) == 4
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert len(deltas) > 10 and [call.index for call in deltas if call.id or call.function.name] == [0, 1]

    agent.device.steps.clear()
    result = {"role": "tool", "tool_call_id": joined.message.tool_calls[0].id, "content": "sunny"}
    agent.chat([*HELLO, joined.message, result], tools=TOOLS, max_tokens=1)
    assert tagged("weather", city="Kyōto") in agent.seen()


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"weather", "weather_forecast"}),
        ({"tool_choice": tool("weather_forecast")}, {"weather_forecast"}),
        (
            {"logit_bias": EAGER | {ord("<"): 50}, "parallel_tool_calls": False},
            {"weather", "weather_forecast"},
        ),
    ],
    ids=["required", "named", "auto"],
)
def test_a_model_of_random_weights_cannot_help_making_valid_calls(agent, fields, names):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
    for choice in agent.chat(tools=TOOLS, n=3, seed=1, reasoning_effort="none", **fields).choices:
        [(name, arguments)] = calls_in(choice.message)
        jsonschema.validate(arguments, schemas[name])
        assert name in names and (choice.finish_reason, choice.message.content) == ("tool_calls", None)


def test_prose_that_only_looks_like_a_call_arrives_whole(agent):
    agent.will_say("a < b\n<tool_cal")
    [choice] = agent.chat(tools=TOOLS).choices
    assert (choice.message.content, choice.finish_reason) == ("a < b\n<tool_cal", "stop")


def test_none_yields_no_call_and_an_unknown_name_is_refused(agent):
    [choice] = agent.chat(tools=TOOLS, tool_choice="none", logit_bias=EAGER, max_tokens=5).choices
    assert choice.message.tool_calls is None and "<tool_call>" not in choice.message.content
    assert "weather" not in agent.seen()
    for fields in ({"tool_choice": tool("rain")}, {"regex": "a"}, {"tools": [WEATHER] * 129}):
        refused = agent.http.post(CHAT, json={"messages": HELLO, "tools": TOOLS, "stream": True, **fields})
        assert (refused.status_code, [refused.json()["error"]["param"]]) == (400, list(fields))


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ({"max_tokens": 20}, None),
        ({"max_tokens": 57}, '{"text": "one two t'),
        ({"stop": "two"}, '{"text": "one '),
    ],
)
def test_a_cut_off_call_is_never_closed(agent, fields, arguments):
    body = {"messages": HELLO, "tools": [WRITE], "tool_choice": "required", **fields}
    agent.will_say(tagged("write_file", text="one two three"))
    [whole] = agent.chat(**body).choices
    assert (whole.finish_reason, whole.message.content or "") == ("length", "")
    assert [call.function.arguments for call in whole.message.tool_calls or ()] == [arguments] * bool(
        arguments
    )
    agent.will_say(tagged("write_file", text="one two three"))
    chunks = [
        event["choices"][0]
        for event in events_in(agent.http.post(CHAT, json=body | {"stream": True}).text)[:-1]
    ]
    pieces = [
        call["function"]["arguments"] for each in chunks for call in each["delta"].get("tool_calls", ())
    ]
    assert (chunks[-1]["finish_reason"], "".join(pieces)) == ("length", arguments or "")
    assert not any(each["delta"]["content"] for each in chunks)


def test_parse_gives_typed_arguments_or_a_typed_answer(agent):
    class Town(pydantic.BaseModel):
        city: str

    def ask(said):
        agent.will_say(said)
        fields = {"tools": [openai.pydantic_function_tool(Town)], "response_format": Town}
        return agent.client.chat.completions.parse(model="any", messages=HELLO, **fields).choices[0].message

    assert ask(tagged("Town", city="Oslo")).tool_calls[0].function.parsed_arguments == Town(city="Oslo")
    assert ask('{"city": "<tool_call>"}').parsed == Town(city="<tool_call>")


def test_tools_and_replayed_arguments_reach_the_template_as_they_were_sent(agent):
    odd = tool("weather", closed(z={"type": "string"}, a={"type": "string"}), description="a < b, it's 天気")
    agent.chat(history({"z": "é<", "a": "'"}), tools=[odd], max_tokens=1)
    assert json.dumps(odd, ensure_ascii=False) in agent.seen()
    assert tagged("weather", z="é<", a="'") in agent.seen()


def test_the_xml_format_is_streamed_as_json_and_replayed_as_it_was_written(tmp_path):
    calls = in_xml("write_file", text='say "42"\n') + "\n" + in_xml("weather_forecast", days=2)
    with live_server(write_tiny_model(tmp_path / "m.gguf", template=XML_TEMPLATE, **SMALL)) as server:
        server.will_say(f"Looking.\n\n{calls}")
        asked = {"model": "any", "messages": HELLO, "tools": [WRITE, FORECAST]}
        with server.client.chat.completions.stream(**asked) as stream:
            pieces = [each for each in stream if each.type == "tool_calls.function.arguments.delta"]
            [choice] = stream.get_final_completion().choices
        expected = [("write_file", {"text": 'say "42"\n'}), ("weather_forecast", {"days": 2})]
        assert calls_in(choice.message) == expected and len(pieces) > 4
        assert (choice.message.content, choice.finish_reason) == ("Looking.", "tool_calls")
        server.chat([*HELLO, choice.message], tools=TOOLS, max_tokens=1)
        assert in_xml("write_file", text='say "42"\n') in server.seen()


def test_llamas_format(tmp_path):
    with live_server(write_tiny_model(tmp_path / "m.gguf", template=LLAMA_TEMPLATE, **SMALL)) as server:
        server.will_say('{"name": "weather", "parameters": {"city": "Oslo"}}')
        [choice] = server.chat(history({"city": "A"}, {"city": "B"}), tools=TOOLS).choices
        assert (calls_in(choice.message), choice.finish_reason) == (
            [("weather", {"city": "Oslo"})],
            "tool_calls",
        )
        assert all(f'"parameters": {{"city": "{city}"}}}}' in server.seen() for city in "AB")
        server.will_say('{"name": "Ada"}')
        message = server.chat(tools=TOOLS, response_format={"type": "json_object"}).choices[0].message
        assert (message.content, message.tool_calls) == ('{"name": "Ada"}', None)


def test_a_schema_beside_json_object_is_enforced_beside_tools_too(agent):
    fields = {"json_object": True, "json_schema": ONE, "thinking_budget": 0}
    reply = agent.chat(tools=TOOLS, logit_bias={ord("{"): 100}, extra_body=fields)
    assert json.loads(reply.choices[0].message.content) == {"a": 1}


def test_the_servers_thinking_budget_does_not_refuse_ignore_eos(tmp_path):
    with live_server(write_tiny_model(tmp_path / "tiny.gguf"), defaults={"thinking_budget": 2}) as server:
        assert server.chat(max_tokens=4, extra_body={"ignore_eos": True}).usage.completion_tokens == 4


def test_a_strict_template_that_knows_no_tools(tmp_path):
    strict = (
        "{% for m in messages %}{% if m.role != (['assistant', 'user'][loop.index0 % 2] if loop.index0 "
        "else 'system') %}{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
    )
    path = write_tiny_model(tmp_path / "m.gguf", template=strict + CHATML, **SMALL)
    with live_server(path, speculation="auto", draft_tokens=4) as server:
        rules = [{"role": "developer", "content": "Be brief."}, {"role": "system", "content": "Be kind."}]
        messages = [*rules, *history({"city": "A"}, {"city": "B"}), *HELLO]
        reply = server.chat(
            messages, tools=TOOLS, tool_choice=tool("weather_forecast"), reasoning_effort="none"
        )
        [(name, arguments)] = calls_in(reply.choices[0].message)
        assert name == "weather_forecast" and 1 <= arguments["days"] <= 7
        assert reply.shohin_metrics["speculative_iterations"] > 0 < reply.shohin_metrics["acceptance_rate"]
        seen = server.seen()
        expected = [
            "Be brief.",
            "Be kind.",
            json.dumps(FORECAST["function"]),
            tagged("weather", city="B"),
            "sunny",
        ]
        assert all(text in seen for text in expected) and seen.count("</tool_response>") == 2
        with pytest.raises(openai.BadRequestError, match="roles must alternate"):
            server.chat(HELLO)


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object", "schema": ONE}},
        {"response_format": {"type": "json_object", "json_schema": {"name": "one", "schema": ONE}}},
        {"response_format": {"type": "json_object", "json_schema": ONE}},
        {"response_format": {"type": "json_object"}, "json_schema": ONE},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": ONE}}, "json_object": True},
    ],
)
def test_a_schema_inside_or_beside_json_object_is_shown_and_enforced(agent, fields):
    reply = agent.chat(reasoning_effort="none", extra_body=fields)
    assert json.loads(reply.choices[0].message.content) == {"a": 1} and json.dumps(ONE) in agent.seen()


def test_a_final_message_is_continued(agent):
    agent.will_say(" two")
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    reply = agent.chat([*HELLO, {"role": "assistant", "content": "one,"}], extra_body=fields)
    assert reply.choices[0].message.content == " two" and agent.seen().endswith("assistant\none, two")
    with pytest.raises(openai.BadRequestError, match="only with continue_final_message"):
        agent.chat(extra_body={"add_generation_prompt": False})
