import functools
import gc
import json

import pytest

from shohin.errors import RequestError
from shohin.grammar import Recognizer, Spec
from shohin.grammar.expressions import Rule
from shohin.grammar.language import from_schema, start_rule
from shohin.grammar.lark import to_lark
from shohin.grammar.lexemes import separate_lexemes
from tests.grammar.sampling import COMPILER, accepts
from tests.support.tools import closed


def nest(wrap, depth, innermost):
    return functools.reduce(wrap, range(depth), innermost)


def chain(length, body):
    rules = (f"r{index} ::= " + body.replace("@", f"r{index + 1}") for index in range(length))
    return "root ::= r0\n" + "\n".join(rules) + f'\nr{length} ::= "x" | "(" root ")"'


def tool(index):
    text = (
        {"type": "string", "maxLength": 50_000} if index % 2 else {"type": "string", "pattern": f"id{index}"}
    )
    count = {"type": "integer", "minimum": 0, "maximum": 100 + index}
    return closed(name={"const": f"tool_{index}"}, arguments=closed(inner=closed(text=text), count=count))


TOO_MUCH = {
    "long grammar": lambda: Spec(grammar='root ::= "a"' + ' | "a"' * 200_000),
    "many rules": lambda: Spec(grammar=chain(30_000, '"a" @ "b"')),
    "long chain of rules": lambda: Spec(grammar=chain(5_000, '"a" @ "b"')),
    "deep groups": lambda: Spec(grammar="root ::= " + "(" * 100_000),
    "stacked counts": lambda: Spec(grammar='root ::= "a"' + "{2}" * 100_000),
    "doubling rules": lambda: Spec(grammar=chain(60, "@ @")),
    "deep regex": lambda: Spec(regex="(" * 20_000 + ")" * 20_000),
    "long regex": lambda: Spec(regex="a" * 2_000_000),
    "multiplied counts": lambda: Spec(regex="((a{1000}){1000}){1000}"),
    "many case-blind sets": lambda: Spec(
        regex="(?i)" + "".join(f"[{chr(256 + n)}-\uffff]" for n in range(9000))
    ),
    "many lookaheads": lambda: Spec(regex="".join(f"(?=.*a{n}b)" for n in range(40)) + ".*"),
    "many choices": lambda: Spec(choice=[str(n) for n in range(500_000)]),
    "deep schema": lambda: Spec(json_schema=nest(lambda inner, _: {"items": inner}, 5000, {})),
    "deep schema text": lambda: Spec(json_schema='{"items":' * 90_000),
    "wide schema": lambda: Spec(json_schema={"properties": {str(n): {} for n in range(50_000)}}),
    "long minimum": lambda: Spec(json_schema={"type": "string", "minLength": 10**6}),
    "large divisor": lambda: Spec(json_schema={"multipleOf": 997, "not": {"multipleOf": 991}}),
    "many alternatives": lambda: Spec(
        json_schema={
            "allOf": [{"anyOf": [{"required": [f"{n}a"]}, {"required": [f"{n}b"]}]} for n in range(40)]
        }
    ),
}

STRINGS = {"type": "array", "maxItems": 1000, "items": {"type": "string", "maxLength": 1000}}
LARGE = {
    "sixty tools": (
        lambda: Spec(json_schema={"oneOf": [tool(index) for index in range(60)]}),
        '{"name":"tool_8","arguments":{"inner":{"text":"an id8"},"count":108}}',
    ),
    "lists of lists": (lambda: Spec(json_schema={**STRINGS, "items": STRINGS}), '[["a","b"],[]]'),
    "a dozen oneOf": (
        lambda: Spec(
            json_schema=nest(lambda inner, n: {"oneOf": [inner, {"const": n}]}, 12, {"type": "null"})
        ),
        "7",
    ),
    "many properties": (
        lambda: Spec(json_schema={"properties": {f"key{n}": {"type": "integer"} for n in range(300)}}),
        json.dumps({"key3": 1, "key299": 2, "other": "x"}),
    ),
    "long enum": (lambda: Spec(json_schema={"enum": [f"city {n}" for n in range(5000)]}), '"city 4999"'),
    "chain of rules": (lambda: Spec(grammar=chain(400, '"a" @ | "b"')), "aaab"),
    "chain too deep for a usual stack": (lambda: Spec(grammar=chain(4000, "@")), "(x)"),
    "case-blind words": (lambda: Spec(regex="(?i)" + "|".join(f"w{n}ord" for n in range(500))), "W77ORD"),
    "no real limit": (lambda: Spec(json_schema={"maxItems": 2**31, "maxLength": 2**31}), '["a"]'),
    "ambiguous": (lambda: Spec(grammar='root ::= root " "? root | "(" root ")" | "a"'), "a" * 60),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_oversized_input_is_refused(name):
    with pytest.raises(RequestError, match=r"too complex|longer than|nested") as caught:
        COMPILER.matcher(TOO_MUCH[name](), max_tokens=10**6)
    assert len(str(caught.value)) < 200


def test_json_needs_no_lexeme_broken_up():
    start = start_rule(from_schema({"anyOf": [tool(1), tool(2), {"maximum": 5}]}))
    assert to_lark(separate_lexemes(start)).count("\n") <= to_lark(start).count("\n")


@pytest.mark.parametrize("name", LARGE)
def test_large_input_compiles(name):
    spec, example = LARGE[name]
    assert accepts(spec(), example)


def test_a_grammar_in_use_does_not_keep_others_that_share_a_part_with_it():
    def recognizer(word):
        return Recognizer(f'root ::= "-"? pair "{word}"\npair ::= "(" pair ")" | [0-9]+')

    def live_rules():
        gc.collect()
        return sum(type(each) is Rule for each in gc.get_objects())

    in_use = recognizer("kept")
    before = live_rules()
    for number in range(5):
        assert recognizer(f"gone{number}").feed("-(1)gone")
    assert live_rules() <= before
    assert in_use.feed("(2)kept")
