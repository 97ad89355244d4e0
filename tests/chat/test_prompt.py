"""Whatever a template is particular about, the model is shown every message."""

import json

import pytest

from shohin import RequestError
from tests.support.messages import PARTICULAR_TEMPLATE, calls, chat, result, said
from tests.support.tools import LLAMA_TEMPLATE, WEATHER, closed


def template(rule=""):
    return "{% for m in messages %}" + rule + "{{ m.role }}:{{ m.content }};{% endfor %}"


def refusing(condition):
    return template("{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}")


def dropping(condition):
    return template("{% if " + condition + " %}{% continue %}{% endif %}")


ANY = template()
TALK = chat("developer:a", "System:b", "assistant:c", "assistant:d", "user:e", "developer:f", "user:g")
LATER_SYSTEM = "m.role == 'system' and not loop.first"
OUT_OF_TURN = "m.role != ['user', 'assistant'][loop.index0 % 2]"
SCHEMA = closed(code={"type": "string", "description": "The gate's code."})


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (ANY, "system:a;system:b;assistant:c;assistant:d;user:e;system:f;user:g;"),
        (
            refusing("'developer' == 1"),
            "developer:a;system:b;assistant:c;assistant:d;user:e;developer:f;user:g;",
        ),
        (
            refusing("m.role == 'developer'"),
            "system:a;system:b;assistant:c;assistant:d;user:e;system:f;user:g;",
        ),
        (refusing(LATER_SYSTEM), "system:a\n\nb;assistant:c;assistant:d;user:e;user:f;user:g;"),
        (dropping(LATER_SYSTEM), "system:a\n\nb;assistant:c;assistant:d;user:e;user:f;user:g;"),
        (dropping("m.role == 'system'"), "user:a;user:b;assistant:c;assistant:d;user:e;user:f;user:g;"),
        (refusing(OUT_OF_TURN), "user:a\n\nb;assistant:c\n\nd;user:e\n\nf\n\ng;"),
    ],
)
def test_roles_are_fitted_to_the_template(prompt, source, expected):
    assert prompt(source, TALK) == expected


def test_a_user_is_supplied_where_the_template_wants_one(prompt):
    assert prompt(refusing(OUT_OF_TURN), chat("assistant:Hi", "user:a")) == "user:;assistant:Hi;user:a;"
    assert "system\na<|im_end|>\n<|im_start|>user\n<|im_end|>" in prompt(
        PARTICULAR_TEMPLATE, chat("system:a")
    )


def test_a_later_system_message_leaves_the_earlier_prompt_as_it_was(prompt):
    first = chat("system:a", "user:b")
    later = [*first, said("assistant", "c", reasoning="hm"), *chat("developer:d", "user:e")]
    rest = "hm\n</think>\n\nc<|im_end|>\n<|im_start|>user\nd"
    assert prompt(PARTICULAR_TEMPLATE, later).startswith(prompt(PARTICULAR_TEMPLATE, first) + rest)


def test_an_unknown_role_is_rendered_or_refused(prompt):
    messages = chat("user:a", "narrator:b")
    assert prompt(ANY, messages) == "user:a;narrator:b;"
    for strictness in refusing, dropping:
        with pytest.raises(RequestError, match="has no role 'narrator'"):
            prompt(strictness("m.role not in ('user', 'assistant')"), messages)


def test_tools_reach_a_template_that_has_neither_them_nor_a_system_role(prompt):
    messages = [*chat("user:a"), calls("1", "2"), result("2", "late"), result("1", "early"), *chat("user:b")]
    text = prompt(refusing(OUT_OF_TURN), messages, tools=[WEATHER])
    assert json.dumps(WEATHER["function"]) in text
    assert text.endswith("early\n</tool_response>\n<tool_response>\nlate\n</tool_response>\n\nb;")


def test_where_a_call_must_stand_alone_its_result_follows_it_and_the_prose_is_kept(prompt):
    messages = [
        *chat("user:a"),
        calls("1", "2", content="Looking."),
        result("2", "late"),
        result("1", "early"),
    ]
    turns = prompt(LLAMA_TEMPLATE, messages, tools=[WEATHER]).split("<|im_start|>")[2:-1]
    call = 'assistant\n{"name": "f", "parameters": {}}'
    expected = ["assistant\nLooking.", call, "tool\nearly", call, "tool\nlate"]
    assert [turn.removesuffix("<|im_end|>\n") for turn in turns] == expected


def test_half_an_emoji_becomes_a_replacement_character(prompt):
    messages = [*chat("user:a\ud83c"), calls("1", arguments='{"b": "\\udf31"}'), result("1", "\ud83c\udf31")]
    text = prompt(ANY, messages)
    assert "a�" in text and '"b": "�"' in text and "🌱" in text


@pytest.mark.parametrize(
    "past",
    [
        said("assistant", "b", reasoning_content="hm"),
        said("assistant", "b", reasoning="hm"),
        said("assistant", "<think>\nhm\n</think>\n\nb"),
    ],
)
def test_past_thinking_is_passed_back_however_the_client_kept_it(prompt, past):
    text = prompt(PARTICULAR_TEMPLATE, [*chat("user:a"), past, *chat("user:c")])
    assert "assistant\n<think>\nhm\n</think>\n\nb<|im_end|>" in text


@pytest.mark.parametrize(
    ("effort", "expected"),
    [("minimal", "low"), ("low", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")],
)
def test_an_effort_becomes_the_nearest_that_the_template_accepts(prompt, effort, expected):
    for options in {"reasoning_effort": effort}, {"chat_template_kwargs": {"reasoning_effort": effort}}:
        text = prompt(PARTICULAR_TEMPLATE, chat("user:a"), **options)
        assert text.startswith(f"[{expected}]") and text.endswith("<think>\n")


def test_an_effort_turns_thinking_on_or_off_unless_the_variable_is_given(prompt):
    source, hello = ANY + "{{ enable_thinking }} {{ reasoning_effort }}", chat("user:a")
    assert prompt(PARTICULAR_TEMPLATE, hello, reasoning_effort="none").endswith("</think>\n\n")
    assert prompt(source, hello) == "user:a; "
    assert prompt(source, hello, reasoning_effort="max") == "user:a;True high"
    given = {"enable_thinking": False}
    assert prompt(source, hello, reasoning_effort="low", chat_template_kwargs=given) == "user:a;False low"


@pytest.mark.parametrize(
    ("final", "ending"),
    [
        (said("assistant", "one, two, "), "assistant\n<think>\n\n</think>\n\none, two, "),
        (said("assistant", "a", reasoning="hm"), "assistant\n<think>\nhm\n</think>\n\na"),
        (said("assistant", "", reasoning="Let me"), "assistant\n<think>\nLet me"),
        (said("assistant", "<think>\nLet me"), "assistant\n<think>\nLet me"),
        (said("assistant", ""), "assistant\n<think>\n"),
    ],
)
def test_a_final_message_is_continued_where_it_stops(prompt, final, ending):
    text = prompt(PARTICULAR_TEMPLATE, [*chat("user:a"), final], continue_final_message=True)
    assert text.endswith("user\na<|im_end|>\n<|im_start|>" + ending)


@pytest.mark.parametrize("final", [said("user", "b"), calls("1"), said("assistant", "", reasoning="unshown")])
def test_what_cannot_be_continued_is_refused(prompt, final):
    with pytest.raises(RequestError) as refusal:
        prompt(ANY, [*chat("user:a"), final], continue_final_message=True)
    assert refusal.value.param == "continue_final_message"


@pytest.mark.parametrize("options", [{"json_schema": SCHEMA}, {"json_schema": json.dumps(SCHEMA, indent=1)}])
def test_the_model_is_shown_its_schema(prompt, options):
    shown = f"Answer in JSON that fits this schema:\n{json.dumps(SCHEMA)};user:b;"
    assert prompt(ANY, chat("user:b"), **options) == "system:" + shown
    assert prompt(ANY, chat("system:a", "user:b"), **options) == "system:a\n\n" + shown
    assert json.dumps(SCHEMA) in prompt(ANY, chat("user:b"), tools=[WEATHER], **options)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (json.dumps(SCHEMA, indent=2), {"json_schema": SCHEMA}),
        (f"Use {SCHEMA['properties']}", {"json_schema": SCHEMA}),
        ("a", {"json_object": True}),
        ("a", {"json_schema": True}),
        ("a", {"json_schema": SCHEMA, "context": 200}),
        ("a", {"json_schema": SCHEMA, "tools": [WEATHER], "tool_choice": "required"}),
    ],
)
def test_a_schema_is_not_shown_twice_or_in_vain(prompt, text, options):
    assert "Answer in JSON" not in prompt(ANY, [said("user", text)], **options)
