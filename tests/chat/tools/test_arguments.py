"""What a tool's schema lets a model write, however the schema was written."""

import itertools
import json

import pytest

from shohin.chat.tools import arguments
from shohin.chat.tools.formats import HERMES, XML
from shohin.errors import RequestError
from shohin.grammar import Compiler
from tests.chat.tools.test_language import spec
from tests.grammar.sampling import COMPILER, VOCABULARY, accepts
from tests.support.tools import closed, in_xml, tagged, tool

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
UUID = {"type": "string", "format": "uuid"}


def allows(schema, given, **fields):
    """Both notations must agree."""
    tools = [tool("f", schema, **fields)]
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in given.items()}
    allowed = accepts(spec(tools=tools), tagged("f", **given))
    assert accepts(spec(form=XML, tools=tools), in_xml("f", **texts)) == allowed
    return allowed


@pytest.mark.parametrize("strict", [False, True])
def test_arguments_come_in_any_order_but_only_once(strict):
    schema = {"properties": dict.fromkeys("abc", WHOLE), "required": ["b"]}
    for count in range(4):
        for keys in itertools.permutations("abc", count):
            assert allows(schema, dict.fromkeys(keys, 1), strict=strict) == ("b" in keys)
    twice = tagged("f", b=1, a=2, c=3).replace('"c"', '"a"')
    assert not accepts(spec(tools=[tool("f", schema, strict=strict)]), twice)


def test_so_do_the_members_of_an_inner_object_and_of_a_very_wide_one():
    assert allows(closed(at=closed(x=WHOLE, y=WHOLE)), {"at": {"y": 1, "x": 2}})
    wide = {"properties": {f"k{n}": WHOLE for n in range(80)}, "required": ["k79"]}
    assert allows(wide, {"k62": 1, "k79": 1, "k70": 1, "k0": 1}) and not allows(wide, {"k0": 1})


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "items": TEXT, "uniqueItems": True}, ["a", "b"], [1]),
        ({"type": "string", "pattern": r"(a)\1", "maxLength": 3}, "aa", "aaaa"),
        ({"type": "string", "pattern": "(?<=a)b", "minLength": 2}, "ab", "b"),
        ({"type": "string", "format": "regex", "maxLength": 2}, "a+", "a+b"),
        ({"type": "integer", "multipleOf": 1009, "minimum": 5}, 1009, 0),
        ({"type": "object", "minProperties": 2}, {"a": 1, "b": 2}, []),
        ({"type": "integer", "$ref": "other.json"}, 1, []),
        ({"type": "integer", "not": {"multipleOf": 1009}}, 1, []),
        (
            {
                "oneOf": [
                    closed(a=UUID) | {"additionalProperties": True},
                    {"properties": {"b": UUID}, "required": ["b"], "type": "object"},
                ]
            },
            {"b": "0" * 8 + "-0000" * 4 + "0" * 8},
            {"b": "x"},
        ),
        (
            {
                "type": "object",
                "patternProperties": {r"(a)\1": {}},
                "additionalProperties": False,
                "required": ["aa"],
            },
            {"aa": 1},
            {},
        ),
        ({"type": "integer", "minimum": 2, "maximum": 1}, 3, []),
        ({"type": "INTEGER", "minimum": "5", "maximum": None}, 5, 4),
        ({"type": "int | None"}, None, []),
        ({"type": ["list"], "items": "int", "minItems": 1.5}, [1], ["a"]),
        ("bool", True, 1),
        ({"type": "dict", "properties": {"a": {"type": "int", "required": True}}}, {"a": 1}, {}),
        ({"type": "object", "properties": [], "required": "a"}, {"a": 1}, {}),
        ({"type": "Integer", "enum": ["1", "2"]}, 2, 3),
        ({"type": "list", "enum": ["a", "b"]}, ["b"], ["c"]),
        ({"type": "int", "enum": []}, 1, []),
    ],
)
def test_only_a_strict_tool_is_refused_and_any_other_keeps_what_can_be_enforced(schema, good, bad):
    assert allows(closed(it=schema), {"it": good}) and not allows(closed(it=schema), {"it": bad})
    with pytest.raises(RequestError, match="tools: 'f': "):
        COMPILER.matcher(spec(tools=[tool("f", closed(it=schema), strict=True)]), max_tokens=999)


@pytest.mark.parametrize("schema", [None, {}, [], {"type": "object", "properties": []}])
def test_a_tool_without_parameters_gets_none(schema):
    assert allows(schema, {}) and not allows(schema, {"a": 1})


def test_a_schema_that_is_too_complex_keeps_its_names_and_types():
    tangle = [{"anyOf": [{"required": [f"{n}a"]}, {"required": [f"{n}b"]}]} for n in range(40)]
    schema = closed(count=WHOLE, knot={"allOf": tangle})
    assert allows(schema, {"count": 1, "knot": {}}) and not allows(schema, {"count": [], "knot": {}})


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[\w-.]+$", "a-b.c", "é"),
        (r"^[.-\d]\W$", "-é", "/é"),
        (r"^[^]{2}$", "\n]", "a"),
        (r"^a[]?$", "a", "a]"),
        (r"^[[a&&b]$", "&", "c"),
        (r"^\u{1F600}\ud83d\ude00\cI$", "😀😀\t", "😀"),
        (r"^(?<year>\d{2})\D$", "26٣", "٣٣a"),
    ],
)
def test_patterns_are_javascripts(pattern, good, bad):
    schema = closed(it={"type": "string", "pattern": pattern})
    assert allows(schema, {"it": good}) and not allows(schema, {"it": bad})


@pytest.mark.parametrize("form", [HERMES, XML], ids=["hermes", "xml"])
def test_changing_one_tool_compiles_no_other_again(form, monkeypatch):
    compiled, seal = [], arguments.seal
    monkeypatch.setattr(arguments, "seal", lambda source: compiled.append(source.key) or seal(source))
    compiler = Compiler(VOCABULARY)
    for keys in (["kept", "old", "also"], ["kept", "new", "also"]):
        tools = [tool(key, closed(**{key: WHOLE})) for key in keys]
        compiler.matcher(spec(form=form, tools=tools), max_tokens=999)
    assert [json.loads(text)["required"] for text in compiled] == [["kept"], ["old"], ["also"], ["new"]]


def test_properties_with_nothing_around_them_are_properties():
    assert allows({"city": TEXT}, {"city": "Oslo"}) and not allows({"days": WHOLE}, {"days": "many"})
    assert allows(closed(a={"not": TEXT}), {"a": 1})


def test_a_tool_may_lack_its_type_or_hold_half_an_emoji():
    tools = [{"function": {"name": "f", "parameters": closed(mood={"const": "glad \ud83d"})}}]
    assert accepts(
        spec(tools=tools), '<tool_call>\n{"name": "f", "arguments": {"mood": "glad \ufffd"}}\n</tool_call>'
    )


def test_a_tool_that_is_not_json_is_refused():
    with pytest.raises(RequestError, match="tools: they are not JSON"):
        spec(tools=[tool("f", {"default": object()})])
