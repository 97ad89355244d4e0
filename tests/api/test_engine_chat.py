"""A chat through the library, with a scripted model."""

import re

import pytest

from shohin import Engine, ModelError, RequestError
from shohin.kernels.reference import ReferenceBackend
from tests.support.messages import PARTICULAR_TEMPLATE, chat, result, said
from tests.support.model_files import CHATML, IM_END, TAGS, write_tiny_model
from tests.support.server import ScriptedDevice
from tests.support.tools import HERMES_TEMPLATE, SMALL, closed, tagged

pytestmark = pytest.mark.anyio

HELLO = chat("user:Hello")


def weather(city: str) -> str:
    """The weather in a city."""
    return f"Rain in {city}"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def scripted(tmp_path_factory, monkeypatch):
    """Gives an engine with this template, and `engine.will_say`."""
    device = ScriptedDevice()
    monkeypatch.setattr(ReferenceBackend, "load", device.load)

    def make(template, **settings):
        folder = tmp_path_factory.mktemp("scripted")  # the device keeps the last file open
        path = write_tiny_model(folder / "tiny.gguf", template=template, **SMALL)
        engine = Engine(path, backend="reference", kv_memory="16MiB", **settings)

        def will_say(text):
            pieces = re.findall("|".join([*TAGS, "."]).encode(), text.encode(), re.S)
            device.script.clear()
            device.script.extend([*map(list(engine.language.tokenizer.token_bytes).index, pieces), IM_END])

        engine.will_say = will_say
        return engine

    return make


@pytest.mark.parametrize("template", [HERMES_TEMPLATE, CHATML], ids=["in the template", "generic"])
async def test_a_round_trip_with_a_python_function(scripted, template):
    turn = f"<think>hm</think>Looking.\n{tagged('weather', city='Oslo')}\n{tagged('weather', city='Kyōto')}"
    async with scripted(template) as engine:
        engine.will_say(turn)
        answer = await engine.chat(HELLO, tools=[weather])
        assert (answer.reasoning, answer.text, answer.choices[0].finish_reason) == (
            "hm",
            "Looking.",
            "tool_calls",
        )
        results = [result(call.id, weather(**call.arguments)) for call in reversed(answer.tool_calls)]
        seen = engine.language.spell(
            engine.tokenize_chat([*HELLO, answer.message, *results], tools=[weather])
        )
        assert re.search(
            "The weather in a city.*Looking.*Oslo.*Kyōto.*Rain in Oslo.*Rain in Kyōto", seen, re.S
        )

        engine.will_say(turn)
        async with engine.stream_chat(HELLO, tools=[weather]) as stream:
            deltas = [delta async for delta in stream]
        assert list(stream.prompt_tokens) == engine.tokenize_chat(HELLO, tools=[weather])
        assert "".join(delta.text for delta in deltas) == "Looking."
        for index, whole in enumerate(answer.tool_calls):
            pieces = [call for delta in deltas for call in delta.tool_calls if call.index == index]
            assert "".join(piece.arguments_json for piece in pieces) == whole.arguments_json
            assert len({(piece.id, piece.name) for piece in pieces}) == 1 < len(pieces)


async def test_each_choice_must_call_the_function_that_is_named(scripted):
    def ring(loudly: bool): ...

    async with scripted(HERMES_TEMPLATE) as engine:
        options = {"tools": [weather, ring], "tool_choice": ring, "reasoning_effort": "none"}
        answer = await engine.chat(HELLO, n=3, seed=1, **options)
    made = [call for choice in answer.choices for call in choice.tool_calls]
    assert [(call.index, call.name, type(call.arguments["loudly"])) for call in made] == [
        (0, "ring", bool)
    ] * 3
    assert len({call.id for call in made}) == 3


@pytest.mark.parametrize(
    ("options", "answer", "expected"),
    [
        ({"stop": ["two", "\n"]}, "three two", ("three ", "stop")),
        ({"regex": "[a-z]+"}, "three", ("three", "stop")),
        ({"json_schema": closed(a={}, b={}), "stop": ","}, '{"a": 1, "b": 2}', ('{"a": 1', "length")),
        ({"tools": [weather], "stop": ","}, "Rain, I think", ("Rain", "stop")),
    ],
)
async def test_output_that_starts_inside_thinking(scripted, options, answer, expected):
    gap = "" if options.keys() & {"regex", "json_schema"} else "\n\n"
    async with scripted(PARTICULAR_TEMPLATE) as engine:
        engine.will_say(f"one,\ntwo\n</think>{gap}{answer}")
        reply = await engine.chat(HELLO, reasoning_effort="high", **options)
    assert (reply.text, reply.choices[0].finish_reason) == expected
    assert (reply.reasoning, reply.usage.reasoning_tokens) == ("one,\ntwo", 10)


async def test_a_call_that_a_stop_string_cuts_does_not_pass_for_whole(scripted):
    async with scripted(HERMES_TEMPLATE) as engine:
        engine.will_say(tagged("weather", city="Oslo"))
        answer = await engine.chat(HELLO, tools=[weather], stop="lo")
        assert (answer.choices[0].finish_reason, answer.choices[0].stop_reason) == ("length", "lo")
        with pytest.raises(ValueError, match="Unterminated"):
            answer.tool_calls[0].arguments  # noqa: B018
        assert "Os" in engine.language.spell(engine.tokenize_chat([*HELLO, answer.message]))


async def test_a_continued_message_goes_on_as_what_it_was(scripted):
    async with scripted(PARTICULAR_TEMPLATE) as engine:
        engine.will_say("\n two")
        answer = await engine.chat([*HELLO, said("assistant", "one,")], continue_final_message=True)
        assert (answer.reasoning, answer.text) == ("", "\n two")
        engine.will_say(" see</think>Yes")
        answer = await engine.chat(
            [*HELLO, said("assistant", "", reasoning="I")], continue_final_message=True
        )
        assert (answer.reasoning, answer.text) == (" see", "Yes")


async def test_a_typed_completion_leaves_out_the_thinking_that_its_prompt_opened(scripted):
    async with scripted(CHATML) as engine:
        engine.will_say('hm</think>"a"')
        assert await engine.complete_as(str, "Hello<think>") == "a"


@pytest.mark.parametrize(
    "options",
    [
        {"reasoning_effort": "great"},
        {"tools": weather},
        {"tool_choice": weather},
        {"echo": True, "tools": [weather]},
        {"regex": "", "tools": [weather]},
        {"chat_template_kwargs": 1},
    ],
)
async def test_a_refusal_names_the_option(scripted, options):
    async with scripted(CHATML) as engine:
        with pytest.raises(RequestError) as refusal:
            await engine.chat(HELLO, **options)
    assert refusal.value.param == next(iter(options))


async def test_a_template_file_replaces_the_template_and_nothing_else(scripted, tmp_path):
    path = tmp_path / "chat.jinja"
    source = "{% for m in messages %}\n{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}\n"
    path.write_text(source, "utf-8-sig", newline="\r\n")
    ends_its_own_way = "{% for m in messages %}{{ m.content }}<|im_start|>{% endfor %}"
    async with scripted(ends_its_own_way) as engine:
        stops = engine.language.stop_tokens
    async with scripted(ends_its_own_way, chat_template=path) as engine:
        assert engine.language.spell(engine.tokenize_chat(HELLO)) == "user: Hello<|im_end|>\n"
        assert engine.language.stop_tokens == stops


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("chatml", None, "No such file"),
        ("a.jinja", "{% for m in messages %}", "invalid"),
        ("a.jinja", "", "not a chat template"),
        ("tokenizer_config.json", '{"chat_template": "{{ messages }}"}', "not a chat template"),
    ],
)
async def test_a_bad_template_file_is_refused_by_name(scripted, tmp_path, name, text, cause):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(ModelError, match=f"{name}: .*{cause}"):
        await scripted(CHATML, chat_template=tmp_path / name).__aenter__()
