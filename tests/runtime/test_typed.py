"""What a model may write for a type, and what that is read as."""

import dataclasses
import enum
from typing import Annotated, Literal, TypedDict

import msgspec
import pydantic
import pytest

from shohin.grammar import Spec
from shohin.runtime.typed import OutputType
from tests.grammar.sampling import accepts

Colour = enum.Enum("Colour", {"RED": "red", "BLUE": "blue"})


class Struct(msgspec.Struct):
    name: str


@dataclasses.dataclass
class Data:
    name: str


class Keys(TypedDict):
    name: str


class Model(pydantic.BaseModel):
    name: str


class Open(Model, extra="allow"):
    pass


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


def allows(kind, text):
    return accepts(Spec(**OutputType(kind).constrain({})), text)


@pytest.mark.parametrize("kind", [Struct, Data, Keys, Model])
def test_keys_that_the_type_would_discard_are_ruled_out_at_any_depth(kind):
    for outer, around in ((kind, "%s"), (list[kind], "[%s]"), (dict[str, kind | None], '{"any":%s}')):
        assert allows(outer, around % '{"name":"Ada"}')
        assert not allows(outer, around % '{"name":"Ada","age":3}')


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (Open, '{"name":"Ada","age":3}', "{}"),
        (dict, '{"age":3}', "[]"),
        (set[str], '["a","b"]', "[1]"),
        (tuple[Model, frozenset[int]], '[{"name":""},[1,2]]', '[{"name":""},["a"]]'),
        (set[Colour], '["blue","red"]', '["red","red"]'),
        (Annotated[int, pydantic.Field(gt=3)], "4", "3"),
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], '{"kind":"dog"}', "{}"),
    ],
)
def test_other_types(kind, good, bad):
    assert allows(kind, good) and not allows(kind, bad)
