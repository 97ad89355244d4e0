"""Calls whose arguments stand between tags."""

import json

import pytest

from shohin.chat.tools.formats import XML
from tests.chat.tools.test_language import read, spec
from tests.grammar.sampling import accepts
from tests.support.tools import WRITE, closed, in_xml, tool

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def arguments(schema, **texts):
    """None if the model may not write them."""
    tools, said = [tool("f", schema, strict=True)], "Sure.\n\n" + in_xml("f", **texts)
    if not accepts(spec(form=XML, tools=tools), said):
        return None
    prose, [[name, written]], cut_off = whole = read(XML, [said], tools=tools)
    assert read(XML, list(said), tools=tools) == whole and (prose, name, cut_off) == ("Sure.", "f", False)
    return written


@pytest.mark.parametrize(
    ("schema", "values", "refused"),
    [
        (TEXT, {each: each for each in ("42", "null", "", "\n a\n\n", '"\\n é', "</parameter>x")}, []),
        (WHOLE, {"42": 42}, ["4.5", '"4"', "", " 4"]),
        ({"type": "boolean"}, {"true": True, "False": False}, ["yes", "None"]),
        (TEXT | {"nullable": True}, {"None": None, "null": None, "nullify": "nullify", "4": "4"}, []),
        ({}, {"4": 4, "[1]": [1], "[1] a": "[1] a", '{"a": "b"}': {"a": "b"}, '"a"': '"a"'}, []),
        ({"anyOf": [TEXT, WHOLE | {"maximum": 5}]}, {"5": 5, "6": "6"}, []),
        ({"anyOf": [TEXT, closed(a=WHOLE)]}, {'{"a": 1}': {"a": 1}, '{"b": 1}': '{"b": 1}'}, []),
        ({"enum": ['a"b', "c\nd", 1]}, {'a"b': 'a"b', "c\nd": "c\nd", "1": 1}, ['a\\"b', "c"]),
        (TEXT | {"maxLength": 2}, {'"\n': '"\n', "é日": "é日"}, ["abc"]),
        (TEXT | {"pattern": r"^\\\d$"}, {"\\1": "\\1"}, ["\\\\1"]),
        (TEXT | {"format": "date"}, {"2024-02-29": "2024-02-29"}, ["2023-02-29"]),
        (WHOLE | {"multipleOf": 7}, {"14": 14}, ["15"]),
        ({"type": "array", "items": TEXT}, {'["a\\n</parameter>\\n"]': ["a\n</parameter>\n"]}, ["a", "[1]"]),
    ],
)
def test_the_schema_gives_a_value_its_type(schema, values, refused):
    for text, value in values.items():
        assert arguments(closed(it=schema), it=text) == json.dumps({"it": value}, ensure_ascii=False)
    assert not any(arguments(closed(it=schema), it=text) for text in refused)


def test_types_follow_earlier_arguments_and_patterns_of_keys():
    tagged = {"oneOf": [closed(kind={"const": "word"}, it=TEXT), closed(kind={"const": "count"}, it=WHOLE)]}
    assert arguments(tagged, kind="word", it="7") == '{"kind": "word", "it": "7"}'
    assert arguments(tagged, kind="count", it="7") == '{"kind": "count", "it": 7}'
    keyed = {"patternProperties": {"^n": WHOLE}, "additionalProperties": TEXT}
    assert arguments(keyed, n1="7", s1="7") == '{"n1": 7, "s1": "7"}'


@pytest.mark.parametrize("length", [252, 256])
def test_types_are_still_known_after_a_long_value(length):
    schema = closed(text=TEXT | {"maxLength": 50_000}, rows={"type": "array"}, count=WHOLE, word=TEXT)
    given = {"text": "é\n" * (length // 2), "rows": ["a" * length], "count": 1, "word": "1"}
    assert json.loads(arguments(schema, **given | {"rows": json.dumps(given["rows"])})) == given


def test_a_string_is_streamed_and_a_cut_call_is_never_whole():
    said = in_xml("write_file", text="one\n<two>")
    assert read(XML, [said[: said.index("wo>")]], tools=[WRITE])[1] == [["write_file", '{"text": "one\\n<t']]
    for end in range(len("<tool_"), len(said)):
        prose, calls, cut_off = read(XML, list(said[:end]), cut_short=True, tools=[WRITE])
        assert (prose, cut_off) == ("", True)
        assert all('{"text": "one\\n<two>"}'.startswith(written) for _, written in calls)


def test_an_empty_string_may_have_one_newline_and_calls_may_follow_each_other():
    said = in_xml("write_file", text="").replace("\n\n", "\n") + "\n" + in_xml("now")
    tools = [WRITE, tool("now")]
    assert accepts(spec(form=XML, tools=tools), said)
    assert read(XML, list(said), tools=tools) == ("", [["write_file", '{"text": ""}'], ["now", "{}"]], False)
