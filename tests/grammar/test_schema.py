import datetime
import ipaddress
import itertools
import json
import random
import uuid
from decimal import Decimal

import jsonschema
import pytest

from shohin.errors import RequestError
from shohin.grammar import Recognizer, Spec
from tests.grammar.sampling import COMPILER, accepts, at_every_budget
from tests.support.tools import closed

SCALARS = [None, True, False, 0, 1, 2, 3, -1, 6, 10, 1.5, -0.5, "", "a", "b", "ab", "ba", "é\n", "abc"]
VALUES = [*SCALARS, [], {}, [[]], [1, 2, 3], ["a", 1, "a"]]
VALUES += [[each] for each in SCALARS[::2]] + [[1, each] for each in SCALARS[::3]]
VALUES += [{key: each} for key in "abc" for each in SCALARS[::3]]
VALUES += [{"a": 1, key: each} for key in "bc" for each in SCALARS[::4]]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_schema(rng, depth=2):
    def inner():
        return random_schema(rng, depth - 1)

    plain = {
        "type": lambda: rng.sample(TYPES, rng.randint(1, 3)),
        "enum": lambda: rng.sample(VALUES, 4),
        "required": lambda: rng.sample("ab", rng.randint(1, 2)),
        "pattern": lambda: rng.choice(["a", "^a", "b$", "^[ab]*$"]),
        "multipleOf": lambda: rng.choice([2, 3, 0.5, 10]),
        "dependentRequired": lambda: {"a": ["b"]},
        "minProperties": lambda: 1,
    }
    for keyword in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        plain[keyword] = lambda: rng.choice([-1, -0.5, 0, 1.5, 2, 10])
    for keyword in ("minLength", "maxLength", "minItems", "maxItems", "maxProperties", "maxContains"):
        plain[keyword] = lambda: rng.randint(0, 2)
    nested = dict.fromkeys(["not", "items", "contains", "additionalProperties", "propertyNames"], inner)
    nested |= dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], lambda: [inner(), inner()])
    nested |= dict.fromkeys(["properties", "patternProperties", "dependentSchemas"], lambda: {"a": inner()})
    keywords = rng.sample(list(plain.items()), rng.randint(1, 2))
    keywords += rng.sample(list(nested.items()), rng.randint(0, 2)) if depth else []
    keywords += (
        [(keyword, inner) for keyword in ("if", "then", "else")] if depth and rng.random() < 0.15 else []
    )
    return {keyword: make() for keyword, make in keywords}


def accepts_in_some_order(spec, value):
    orders = map(dict, itertools.permutations(value.items())) if isinstance(value, dict) else [value]
    return any(accepts(spec, json.dumps(each, ensure_ascii=False)) for each in orders)


@pytest.mark.parametrize("seed", range(30))
def test_random_schemas_agree_with_jsonschema(seed):
    schema = random_schema(random.Random(seed))
    spec, validator = Spec(json_schema=schema), jsonschema.Draft202012Validator(schema)
    valid = [value for value in VALUES if validator.is_valid(value)]
    try:
        accepted = [value for value in VALUES if accepts_in_some_order(spec, value)]
    except RequestError as error:
        assert "is not supported where" in str(error) or (error.code == "unsatisfiable" and not valid)
        return
    assert json.dumps(accepted) == json.dumps(valid)
    for text in itertools.islice(at_every_budget(spec), 0, None, 3):
        validator.validate(json.loads(text))


TREE = closed(name={"type": "string", "maxLength": 5}, children={"type": "array", "items": {"$ref": "#"}})
PETS = {"oneOf": [closed(kind={"const": "cat"}, lives={"maximum": 9}), closed(kind={"const": "dog"})]}
EXPRESSION = {
    "oneOf": [{"type": "integer"}, closed(neg={"$ref": "#"}), closed(a={"$ref": "#"}, b={"$ref": "#"})]
}
SCHEMAS = [
    {"type": "object"},
    TREE,
    PETS,
    closed(a={}, long={"$ref": "#"}, b={"const": "hello"}, c=False, d={}) | {"required": ["b", "d"]},
    EXPRESSION,
    closed(age={"type": "integer", "minimum": 18, "maximum": 120}, tags={"type": "array", "minItems": 2}),
    {"type": "object", "properties": {"long": closed(first_name={}, last_name={})}, "minProperties": 1},
    {"type": "string", "pattern": "[0-9]-x", "minLength": 6, "maxLength": 50_000},
    {"type": "array", "items": {"enum": ["a", "b", 1, None]}, "uniqueItems": True, "minItems": 3},
    {"anyOf": [{"type": "integer", "multipleOf": 7, "minimum": 1}, {"type": "integer", "minimum": 1000}]},
    {
        "allOf": [{"properties": {"a": {}}}],
        "required": ["a"],
        "type": "object",
        "unevaluatedProperties": False,
    },
]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_output_is_valid_at_every_budget(schema):
    for text in at_every_budget(Spec(json_schema=schema), 20):
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("name", "parse", "example"),
    [
        ("date", datetime.date.fromisoformat, "2024-02-29"),
        ("date-time", datetime.datetime.fromisoformat, "1999-12-31T23:59:59.5+01:00"),
        ("time", datetime.time.fromisoformat, "08:30:00Z"),
        ("uuid", uuid.UUID, str(uuid.UUID(int=77**19))),
        ("ipv4", ipaddress.IPv4Address, "192.0.2.255"),
        ("ipv6", ipaddress.IPv6Address, "2001:db8::1"),
        ("email", lambda text: text.index("@"), "first.last@example.org"),
    ],
)
def test_formats_can_be_parsed(name, parse, example):
    spec = Spec(json_schema={"type": "string", "format": name})
    assert accepts(spec, json.dumps(example))
    for text in at_every_budget(spec, 6):
        parse(json.loads(text))


@pytest.mark.parametrize("seed", range(4))
def test_number_bounds_are_exact(seed):
    rng = random.Random(seed)
    low, high = sorted(Decimal(rng.randint(-1200, 1200)).scaleb(-rng.randint(0, 3)) for _ in range(2))
    step = Decimal(rng.choice(["0.001", "0.025", "0.01", "0.003"]))
    recognizer = Recognizer.from_json_schema(
        f'{{"exclusiveMinimum": {low}, "maximum": {high}, "multipleOf": {step}}}'
    )
    for bound, offset in itertools.product([low, high, 0], range(-30, 30)):
        for value in (bound + Decimal(offset) / 1000, bound + Decimal(offset)):
            recognizer.reset()
            accepted = recognizer.feed(f"{value:f}") and recognizer.is_accepting()
            assert accepted == (low < value <= high and value % step == 0), value


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"properties": {"a": {"type": "integer"}}},
            ['{"a":1,"b":"x"}'],
            ['{"\\u0061":"x"}', '{"a":1,"a":"x"}'],
        ),
        (
            {"properties": {"a": {}, "b": {}, "c": {}, "d": {}}, "required": ["b", "d"]},
            ['{"a":1,"b":1,"c":1,"d":1}', '{"b":1,"d":1,"c":1,"e":1,"a":1}'],
            ['{"d":1,"b":1}', '{"c":1,"b":1,"d":1}', '{"b":1,"e":1,"d":1}', '{"a":1,"b":1,"a":1,"d":1}'],
        ),
        ({"required": ["a"], "minProperties": 2}, ['{"a":1,"b":2}'], ['{"a":1,"a":2}', '{"a":1}', "{}"]),
        ({"maxLength": 500}, [json.dumps('\n"😀' * 166)], [json.dumps("\n" * 501), '"\\ud800"']),
        ({"not": {"const": "a"}}, ['"b"'], ['"a"', '"\\u0061"']),
        ({"exclusiveMaximum": 1}, ["0.999999999999999"], ["0.99999999999999999999", "1.0", "1e0"]),
        ({"minimum": 0}, ["6.02e23", "1E+09", "1.5e-7", "0"], ["-1e3", "1e100"]),
        ({"minimum": 1e-6, "maximum": 1}, ["1e-6", "1e-05"], ["1e-7", "1e1", "7e-1"]),
        ({"not": {"minimum": -1}}, ["-2e3", "-2e1"], ["-2e-1", "2e3", "-1e0"]),
        ({"type": "integer", "minimum": 1, "nullable": True}, ["null", "1"], ["0", '"a"']),
        ({"enum": ["a"], "nullable": True}, ["null", '"a"'], ['"b"']),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"const": 1}}, "nullable": True}, ["null", "1"], ["2"]),
        ({"type": "integer", "nullable": False}, ["1"], ["null"]),
        ({"not": {"type": "integer", "nullable": True}}, ['"a"'], ["null", "1"]),
        (
            {
                "oneOf": [
                    {"required": ["a"], "properties": {"a": {"const": c, "nullable": True}}} for c in "xy"
                ]
            },
            ['{"a":"x"}'],
            ['{"a":null}'],
        ),
        ({"type": "number"}, ["-1.5e10"], ["1e999", "01"]),
        ({"minimum": 1, "exclusiveMinimum": True}, ["1.5"], ["1"]),
        ({"pattern": r"^\d\W$"}, ['"1-"', '"1\\n"'], ['"٣-"', '"1é"', '"1-\\n"']),
        ({"pattern": r"^\p{Lu}[\p{L}\p{N}]+$"}, ['"Éa1"'], ['"éa"', '"A-"']),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"enum": [1, "x"]}}, "type": "string"}, ['"x"'], ["1", '"y"']),
        (
            {"type": "array"},
            [json.dumps([[1, {"a": 2}]], indent=4)],
            ["[  1]", "[\n\n1]", "[1 ,2]", " []", "[] "],
        ),
        ({"format": "password", "x-note": 1}, ['"any"'], []),
        ('\ufeff{\r\n"type": "null"}\r\n', ["null"], ["1"]),
    ],
)
def test_corners(schema, good, bad):
    assert [accepts(Spec(json_schema=schema), text) for text in good + bad] == [t in good for t in good + bad]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"a/b": {"uniqueItems": True}}}, "'uniqueItems' at '#/properties/a~1b'"),
        ({"items": {"pattern": r"(a)\1"}}, "'pattern' at '#/items' .* backreferences"),
        ({"$ref": "other.json"}, r"'\$ref' at '#' names 'other.json'"),
        ({"allOf": [{"$ref": "#"}]}, "leads back"),
        ({"not": {"additionalProperties": False}}, "'additionalProperties' at '#/not'"),
        ({"minProperties": 2}, "'minProperties' at '#'"),
        ({"multipleOf": 1009}, "'multipleOf' at '#' has more than 3"),
        ({"format": "regex"}, "'format'"),
        ({"minLength": "3"}, "'minLength' at '#' cannot be \"3\""),
        ({"type": "text"}, "'type'"),
        ({"properties": {"a": 1}}, "'#/properties/a' is not an object"),
        ({"minimum": float("inf")}, "not a finite number"),
        ('{\n"type": }', "line 2 column 9"),
        (closed(a={"$ref": "#"}), "no text satisfies it"),
    ],
)
def test_refusals_name_keyword_and_path(schema, message):
    with pytest.raises(RequestError, match=message):
        COMPILER.matcher(Spec(json_schema=schema), max_tokens=100)


def test_malformed_schemas_raise_nothing_but_request_errors():
    rng = random.Random(0)
    keywords = [
        *jsonschema.Draft202012Validator.VALIDATORS,
        "$id",
        "$anchor",
        "then",
        "dependencies",
        "$defs",
    ]
    junk = [*VALUES, "#", "#/a/0", "//[", "(", {"$ref": "#"}, [{"$ref": "#/not"}], {"(": {}}, 1e308, 10**500]
    refused = 0
    for _ in range(250):
        try:
            Recognizer.from_json_schema({keyword: rng.choice(junk) for keyword in rng.sample(keywords, 2)})
        except RequestError:
            refused += 1
    assert 0 < refused < 250
