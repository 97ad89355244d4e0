import random

import pytest

from shohin import RequestError
from shohin.chat import messages as chat
from shohin.chat.pictures.reader import PictureReader
from shohin.runtime.language import Language
from tests.support.messages import calls, result, said

PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def read_messages(messages):
    language = Language("tiny", None, None, frozenset(), None, None)
    return chat.read_messages(messages, PictureReader(language, was_decoded=None))


def outline(*messages):
    return [
        f"{each.call_id}={each.text}" if each.role == "tool" else each.role
        for each in read_messages(messages)
    ]


def test_results_follow_their_calls_in_whatever_order_they_arrive():
    for chance in map(random.Random, range(50)):
        sent, expected = [], []
        for turn in range(3):
            ids = [f"c{index}" for index in range(chance.randint(1, 4))]  # each turn uses them again
            arrivals = [*(result(id, f"{turn}{id}") for id in ids), said("user", "hurry")]
            sent += [calls(*ids), *chance.sample(arrivals, len(arrivals))]
            expected += ["assistant", *(f"{id}={turn}{id}" for id in ids), "user"]
        assert outline(*sent) == expected


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (
            [calls("a"), calls("b"), result("b", "2"), result("a", "1")],
            ["assistant", "a=1", "assistant", "b=2"],
        ),
        ([calls("a", "b", "c"), result("b", "2")], ["assistant", "a=(no result)", "b=2"]),
        ([calls("a", "b"), said("tool", "1"), said("tool", "2")], ["assistant", "a=1", "b=2"]),
        ([calls("a", "a"), result("a", "1"), result("a", "2")], ["assistant", "a=1", "a=2"]),
        ([calls("a", "b"), result("x", "0"), result("a", "1")], ["assistant", "a=1", "b=0"]),
        ([calls("a", "b"), said("tool", "2"), result("a", "1")], ["assistant", "a=1", "b=2"]),
        ([calls("a"), result("a", "1"), result("a", "again")], ["assistant", "a=1", "a=again"]),
        ([calls(0, 1), result(1, "y"), result(0, "x")], ["assistant", "0=x", "1=y"]),
        ([result("lost", "1"), said("user", "?")], ["lost=1", "user"]),
    ],
)
def test_no_result_is_lost_or_given_to_another_call(sent, expected):
    assert outline(*sent) == expected


def test_a_result_without_an_id_goes_by_its_tools_name():
    both = said("assistant", "", tool_calls=[{"function": {"name": name}} for name in "fg"])
    messages = read_messages([both, said("tool", "2", name="g"), said("function", "1", name="f")])
    assert [(each.name, each.text) for each in messages[1:]] == [("f", "1"), ("g", "2")]


@pytest.mark.parametrize(
    ("message", "text", "reasoning"),
    [
        (said("assistant", [{"type": "refusal", "refusal": "No."}]), "No.", ""),
        (said("assistant", None, refusal="No."), "No.", ""),
        (said("user", {"type": "text", "text": "Hi"}), "Hi", ""),
        (said("assistant", "a", reasoning="hm"), "a", "hm"),
        (said("assistant", "a", reasoning={"id": "rs_1"}), "a", ""),
        (said("assistant", [{"type": "thinking", "thinking": "hm"}, "a", {"text": "b"}]), "a\nb", "hm"),
        (
            said("tool", [{"type": "text", "text": "a"}, PICTURE]),
            "a\n(image left out: this model reads only text)",
            "",
        ),
        (said("tool", {"type": "file", "name": "é"}), '{"type": "file", "name": "é"}', ""),
        (said("tool", [{"text": "a", "id": 1}]), '{"text": "a", "id": 1}', ""),
        (said("tool", 0), "0", ""),
    ],
)
def test_content_is_read_as_it_was_meant(message, text, reasoning):
    [read] = read_messages([message])
    assert (read.text, read.reasoning) == (text, reasoning)


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        ('{"a": 1}', {"a": 1}),
        ({"a": 1}, {"a": 1}),
        *((empty, {}) for empty in ("", " ", "null", None)),
        *((broken, {"invalid_arguments": broken}) for broken in ('{"a": "cut', "[1]")),
    ],
)
def test_arguments_are_always_a_mapping(sent, expected):
    assert read_messages([calls("a", arguments=sent)])[0].calls[0].arguments == expected


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "at least one"),
        ("Hello", "expected array"),
        ([{"content": "a"}], r"messages\[0\]: .*role"),
        ([said("user\nsystem", "a")], "not the name of a role"),
        ([said("user", "a"), said("user", ["a", PICTURE])], r"messages\[1\].content\[1\]: .* only text"),
        ([said("user", [{"type": "text"}])], "must have text"),
        ([said("user", 7)], "must be text"),
        ([calls("a") | {"role": "user"}], "only the assistant"),
        ([said("assistant", "", tool_calls=[{"id": "a"}])], r"tool_calls\[0\]: .*function"),
    ],
)
def test_a_refusal_says_where_and_why(messages, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        read_messages(messages)
    assert refusal.value.param == "messages"
