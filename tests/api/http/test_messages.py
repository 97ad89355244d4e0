"""POST /v1/messages, through Anthropic's SDK."""

from contextlib import contextmanager

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from tests.support.server import HELLO, PATIENCE, events_in
from tests.support.tools import FORECAST, WEATHER, tagged

MESSAGES = "/v1/messages"
TOOLS = [
    {"name": tool["function"]["name"], "input_schema": tool["function"]["parameters"]}
    for tool in (WEATHER, FORECAST)
]
CALL = tagged("weather", city="Oslo")
EVERYTHING = f"Hm.</think>Looking.\n{CALL}\n{tagged('weather_forecast', days=2)}"
ASKED = {"model": "any", "max_tokens": 200, "messages": HELLO}
THINKING = {"thinking": {"type": "adaptive"}}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


@contextmanager
def sdk(server, key="unused"):
    plain = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    with anthropic.Anthropic(
        base_url=server.url, api_key=key, max_retries=0, timeout=PATIENCE, http_client=plain
    ) as client:
        yield client.messages


@pytest.fixture
def messages(agent):
    with sdk(agent) as opened:
        yield opened


def gist(message):
    return [
        (block.name, block.input) if block.type == "tool_use" else getattr(block, block.type)
        for block in message.content
    ]


def test_a_stream_adds_up_to_the_whole_message(agent, messages):
    body = ASKED | THINKING | {"tools": TOOLS}
    agent.will_say(EVERYTHING)
    whole = Message.model_validate(agent.http.post(MESSAGES, json=body).json())
    assert gist(whole) == [
        "Hm.",
        "Looking.",
        ("weather", {"city": "Oslo"}),
        ("weather_forecast", {"days": 2}),
    ]
    assert (whole.stop_reason, whole.usage.output_tokens_details.thinking_tokens) == ("tool_use", 4)

    agent.will_say(EVERYTHING)
    with messages.stream(**body) as stream:
        final = stream.get_final_message()
    assert (gist(final), final.stop_reason, final.usage) == (gist(whole), "tool_use", whole.usage)
    assert final.content[0].signature == whole.content[0].signature != ""

    agent.will_say(EVERYTHING)
    events = map(
        EVENT.validate_python, events_in(agent.http.post(MESSAGES, json=body | {"stream": True}).text)
    )
    steps = dict.fromkeys((event.type, getattr(event, "index", None)) for event in events)
    blocks = [(f"content_block_{stage}", index) for index in range(4) for stage in ("start", "delta", "stop")]
    assert list(steps) == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]


def test_a_round_trip_makes_the_prompt_that_a_chat_does(agent, messages):
    agent.will_say(EVERYTHING)
    first = messages.create(**ASKED, **THINKING, tools=TOOLS)
    weather, forecast = (block.id for block in first.content[2:])
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    results = [
        {"type": "tool_result", "tool_use_id": forecast, "content": [picture], "is_error": True},
        {"type": "tool_result", "tool_use_id": weather, "content": "sunny"},
        {
            "type": "document",
            "title": "Notes",
            "source": {"type": "text", "media_type": "text/plain", "data": "Dry."},
        },
    ]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1", "Be brief.")]
    history = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    agent.device.steps.clear()
    agent.will_say("Fine.")
    second = messages.create(**ASKED | {"messages": history}, system=system)
    assert (gist(second), second.stop_reason) == (["Fine."], "end_turn")
    assert agent.seen().startswith("<|im_start|>system\nBe brief.<|im_end|>")
    assert f"assistant\n<think>Hm.</think>Looking.{CALL}<tool_call>" in agent.seen()
    assert "tool\nsunny<|im_end|>\n<|im_start|>tool\nThe tool failed:\n(image left out" in agent.seen()
    assert "user\nNotes\nDry.<|im_end|>\n<|im_start|>assistant\n<think></think>" in agent.seen()
    counted = messages.count_tokens(model="any", messages=history, system=system)
    assert counted.input_tokens == second.usage.input_tokens


@pytest.mark.parametrize(
    ("said", "fields", "expected"),
    [
        ("one; two", {"stop_sequences": ["; "]}, (["one"], "stop_sequence", "; ")),
        ("one; two", {"max_tokens": 2}, (["on"], "max_tokens", None)),
        (CALL, {"max_tokens": 47, "tools": TOOLS}, ([("weather", {})], "max_tokens", None)),
        ("", {}, ([], "end_turn", None)),
    ],
)
def test_endings(agent, messages, said, fields, expected):
    agent.will_say(said)
    message = messages.create(**ASKED | fields)
    assert (gist(message), message.stop_reason, message.stop_sequence) == expected


def test_a_last_message_of_the_assistant_is_continued(agent, messages):
    agent.will_say(" two")
    begun = [{"role": "assistant", "content": "So:"}, {"role": "assistant", "content": "one,"}]
    assert gist(messages.create(**ASKED | {"messages": HELLO + begun})) == [" two"]
    assert "assistant\nSo:\none, two" in agent.seen()


def test_choices_formats_and_budgets_are_enforced(messages):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    assert isinstance(messages.parse(**ASKED, output_format=Verdict).parsed_output, Verdict)
    for choice in (
        {"type": "tool", "name": "weather_forecast"},
        {"type": "any", "disable_parallel_tool_use": True},
    ):
        [(name, given)] = gist(messages.create(**ASKED, tools=TOOLS[1:], tool_choice=choice))
        assert name == "weather_forecast" and 1 <= given["days"] <= 7
    eager = {"max_tokens": 6, "extra_body": {"logit_bias": {ord("a"): 100}}}
    thinking = {"type": "enabled", "budget_tokens": 3}
    assert gist(messages.create(**ASKED | eager, thinking=thinking)) == ["aaa", "aa"]


def test_hosted_tools_are_left_out_with_a_notice(agent):
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    reply = agent.http.post(f"{MESSAGES}?beta=true", json=ASKED | {"max_tokens": 1, "tools": [hosted]})
    assert (reply.status_code, reply.headers["x-shohin-ignored"]) == (200, "tools.web_search_20250305")


def test_blocks_count_as_messages_do(agent):
    messages = [{"role": "user", "content": [{"type": "text", "text": ""}] * 4097}]
    assert "4097 blocks" in agent.http.post(MESSAGES, json={"messages": messages}).json()["error"]["message"]


def test_a_thread_is_refused_so_that_no_history_is_lost(agent):
    reply = agent.http.post(MESSAGES, json={**ASKED, "thread": {"type": "create"}})
    assert (reply.status_code, reply.json()["error"]["details"]) == (
        400,
        {"error_code": "thread_unsupported_request"},
    )


def test_cached_tokens_are_counted_apart(server):
    asked = ASKED | {"max_tokens": 1, "system": "z" * 100}
    with sdk(server) as messages:
        cold = messages.create(**asked).usage
        with messages.stream(**asked) as stream:
            warm = next(iter(stream)).message.usage
    assert (cold.cache_read_input_tokens, warm.cache_read_input_tokens) == (0, 128)
    assert warm.input_tokens == cold.input_tokens - 128


def test_errors_have_anthropics_shape(start):
    server = start(api_key="sesame", context_length=64)
    with sdk(server) as messages, pytest.raises(anthropic.AuthenticationError) as caught:
        messages.create(**ASKED)
    assert ErrorResponse.model_validate(caught.value.body).error.type == "authentication_error"
    with sdk(server, "sesame") as messages:
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as caught:
            messages.create(**ASKED, system="z" * 100, stream=True)
        assert caught.value.body["request_id"] == caught.value.request_id
        with pytest.raises(anthropic.BadRequestError, match="no tool is named"):
            messages.count_tokens(model="any", messages=HELLO, tool_choice={"type": "tool", "name": "f"})
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            messages.batches.list()
        server.will_say("ab!")  # the constraint rules the last token out, which fails this request alone
        with pytest.raises(anthropic.APIStatusError, match="api_error"):
            list(messages.create(**ASKED, stream=True, extra_body={"regex": "abc"}))
