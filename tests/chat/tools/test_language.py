"""Whatever the grammar lets a model write, the reader turns into valid calls."""

import json
import random
import re

import jsonschema
import pytest

from shohin.chat.tools.formats import HERMES, LLAMA, XML
from shohin.chat.tools.grammar import tool_language
from shohin.chat.tools.reader import CallReader
from shohin.chat.tools.toolbox import Toolbox
from shohin.errors import RequestError
from shohin.grammar import Spec, lexemes
from shohin.grammar.language import from_schema
from tests.grammar.sampling import COMPILER, STOP, TEXTS, VOCABULARY, accepts, encode
from tests.support.tools import FORECAST, WEATHER, WRITE, closed, in_xml, tagged, tool

NESTED = tool(
    "nested",
    closed(rows={"type": "array", "maxItems": 2, "items": closed(a={"maxLength": 3, "type": "string"})}),
)
TOOLS = [WEATHER, FORECAST, NESTED, tool("now")]
each_format = pytest.mark.parametrize("form", [HERMES, LLAMA, XML], ids=["hermes", "llama", "xml"])
PARIS = tagged("weather", city="Paris")


def spec(choice="auto", form=HERMES, tools=TOOLS, answer=None, **options):
    return Spec(constraints=[tool_language(Toolbox.parse(tools, choice, **options), form, answer)])


def read(form, texts, cut_short=False, choice="auto", tools=TOOLS, **options):
    """The prose, each call's name and arguments, and whether the last was cut off."""
    reader, prose, calls = CallReader(form, Toolbox.parse(tools, choice), **options), "", []
    for kind, piece in [
        *(each for text in texts for each in reader.feed(text)),
        *reader.end(cut_short=cut_short),
    ]:
        if kind == "content":
            prose += piece
        elif kind == "name":
            calls.append([piece, ""])
        else:
            calls[-1][1] += piece
    return prose, calls, reader.is_cut_off


@pytest.mark.parametrize("choice", ["auto", "required"])
@each_format
def test_a_random_model_makes_valid_calls_however_its_text_is_split(form, choice):
    schemas = {each["function"]["name"]: each["function"]["parameters"] or {"const": {}} for each in TOOLS}
    chance = random.Random(0)
    for _ in range(15):
        prose = chance.choice(["", "a <tool <", "x\n\n\n"]) if form.tag and choice == "auto" else ""
        matcher, tokens = COMPILER.matcher(spec(choice, form), max_tokens=10**4), encode(prose + form.trigger)
        assert all(map(matcher.consume, tokens))
        while not matcher.is_complete:
            tokens.append(int(chance.choice(VOCABULARY.tokens_in(matcher.mask()))))
            assert matcher.consume(tokens[-1])
        text = b"".join(TEXTS[token] for token in tokens if token < STOP).decode()
        whole = said, calls, cut_off = read(form, [text], choice=choice)
        assert read(form, list(text), choice=choice) == whole
        assert calls and not cut_off and said == prose.removesuffix("\n\n")
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), schemas[name])


def test_arguments_may_quote_any_markup():
    text = 'a "}" \\ {</tool_call>\n<tool_call>\\'
    said = "Sure.\n" + tagged("write_file", text=text) + "\n" + PARIS
    assert accepts(spec(tools=[WRITE, WEATHER]), said)
    expected = [["write_file", json.dumps({"text": text})], ["weather", '{"city": "Paris"}']]
    assert read(HERMES, list(said)) == read(HERMES, [said]) == ("Sure.", expected, False)


def test_a_call_that_is_cut_anywhere_leaves_no_markup_and_is_not_whole():
    for end in range(len("<tool_"), len(PARIS)):
        prose, calls, cut_off = read(HERMES, ["Hm.\n" + PARIS[:end]], cut_short=True)
        assert (prose, cut_off) == ("Hm.", True)
        assert all('{"city": "Paris"}'.startswith(arguments) for _, arguments in calls)
    for option in {"choice": "required"}, {"first_only": True}:
        assert read(HERMES, ["<"], cut_short=True, **option) == ("", [], True)
    assert read(HERMES, ["a <"], cut_short=True) == ("a <", [], False)
    assert read(HERMES, ["It is <tool_call"]) == ("It is <tool_call", [], False)
    assert read(HERMES, list("a <\n\nb <to\n")) == ("a <\n\nb <to\n", [], False)


def test_each_choice_allows_only_what_it_says():
    days = tagged("weather_forecast", days=2)
    texts = ["Hello", PARIS, days, f"{PARIS}\n{days}", f"Hm.\n{PARIS}", tagged("weather"), tagged("rain")]

    def allowed(*arguments, **options):
        return [index for index, text in enumerate(texts) if accepts(spec(*arguments, **options), text)]

    assert allowed("auto") == [0, 1, 2, 3, 4]
    assert allowed("auto", parallel=False) == [0, 1, 2, 4]
    assert allowed("required") == [1, 2, 3]
    assert allowed("none") == [0]
    assert allowed(tool("weather")) == [1]
    assert allowed({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [FORECAST]}}) == [
        0,
        2,
    ]


@pytest.mark.parametrize(
    ("more", "is_open"),
    [
        ({}, False),
        ({"additionalProperties": True}, True),
        ({"required": ["b"]}, True),
        ({"patternProperties": {"^b": {}}}, True),
        ({"minProperties": 2}, True),
        ({"anyOf": [{"required": ["a"]}, {"properties": {"b": {}}}]}, True),
        ({"allOf": [{}]}, False),
        ({"oneOf": [{"required": ["a"]}, {"required": ["c"]}]}, False),
        ({"required": ["c"]}, False),
    ],
)
def test_an_undeclared_argument_is_ruled_out_unless_the_schema_may_want_it(more, is_open):
    tools = [tool("f", {"properties": {"a": {"type": "integer"}}, **more})]
    assert accepts(spec(tools=tools), tagged("f", a=1, b=2)) == is_open
    assert accepts(spec(form=XML, tools=tools), in_xml("f", a=1, b=2)) == is_open


def test_an_answer_without_tags_is_a_call_only_from_its_start():
    assert accepts(spec(form=LLAMA), "Use {braces}.") and not accepts(spec(form=LLAMA), '\n{"a": 1}')
    assert read(LLAMA, list("\nUse {braces}.")) == ("\nUse {braces}.", [], False)


def test_an_answer_in_json_is_closed_in_time_but_a_call_beside_it_is_not():
    either = spec(tools=[WRITE], answer=from_schema(closed(text={"type": "string"})))
    for opening, steered in (('{"text": "', True), (tagged("write_file", text="|").split("|")[0], False)):
        tokens = encode(opening)
        matcher = COMPILER.matcher(either, max_tokens=len(tokens) + 20)
        assert all(map(matcher.consume, tokens))
        assert all(map(matcher.consume, [ord("a")] * 20)) != steered
    quoting = json.dumps({"text": PARIS})
    assert read(HERMES, list(quoting), first_only=True) == (quoting, [], False)


def test_sixty_tools_compile_with_a_long_bound_and_an_unanchored_pattern():
    tools = [
        tool(f"tool_{n}", closed(**{f"key_{n}": {"type": "string"}, "n": {"type": "integer"}}))
        for n in range(58)
    ]
    tools.append(tool("long", closed(file=closed(text={"type": "string", "maxLength": 50_000}))))
    tools.append(tool("digits", closed(code={"type": "string", "pattern": "[0-9]{3}"})))
    many = spec(tools=tools)
    assert accepts(many, tagged("long", file={"text": "a\n" * 300}))
    assert accepts(many, tagged("digits", code="ab123c")) and not accepts(
        many, tagged("digits", code="ab12c")
    )


@each_format
def test_no_lexeme_is_broken_into_bytes_which_would_make_masks_slow(form, monkeypatch):
    monkeypatch.delattr(lexemes, "_split")
    text = {"type": "string"}
    mixed = {
        "any": {},
        "short": {**text, "maxLength": 50_000, "nullable": True},
        "either": {"anyOf": [{"enum": ["all"]}, {"type": "array", "items": text}, {"type": "number"}]},
        "text": text,
    }
    tools = [*TOOLS, tool("mixed", {"properties": mixed, "additionalProperties": {"type": "array"}})]
    for answer in (None, from_schema(closed(a=text)))[: 1 + bool(form.tag)]:
        assert COMPILER.matcher(spec(form=form, tools=tools, answer=answer), max_tokens=999)


@pytest.mark.parametrize(
    ("tools", "choice", "complaint"),
    [
        (
            [tool("odd", closed(a={"$dynamicRef": "#a"}), strict=True)],
            "auto",
            "'odd': JSON Schema: '$dynamicRef' at '#/properties/a'",
        ),
        (
            [WEATHER, tool("odd", closed(a=False), strict=True)],
            "auto",
            "'odd': parameters: no text satisfies it",
        ),
        ([tool("odd", {"type": "string"}, strict=True)], "auto", "'odd': parameters: no text satisfies it"),
        ([tool("odd", {"properties": []}, strict=True)], "auto", "'properties' at '#' cannot be []"),
        ([WEATHER, WEATHER], "auto", "two are named 'weather'"),
        ([WEATHER, tool("a\n")], "auto", "tools[1].function.name"),
        ([tool("big", description="a" * 10**6)], "auto", "more than 1,000,000 bytes"),
        ([WEATHER], tool("rain"), "no tool is named 'rain'"),
        ([WEATHER], "any", "tool_choice: invalid"),
    ],
)
def test_a_refusal_names_its_cause(tools, choice, complaint):
    with pytest.raises(RequestError, match=re.escape(complaint)):
        COMPILER.matcher(spec(choice, tools=tools), max_tokens=100)
