import enum
import functools
import threading
from dataclasses import dataclass
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from shohin import RequestError
from shohin.chat.tools.functions import describe_function


class Soil(enum.Enum):
    CLAY = "clay"


@dataclass
class Pot:
    litres: int


class Branch(pydantic.BaseModel):
    length: int


class Tree(pydantic.BaseModel):
    branches: list[Branch]


class Node(pydantic.BaseModel):
    children: "list[Node]"


def test_a_function_is_described_by_its_signature_and_docstring():
    async def weather(
        city: Annotated[str, "Its English name"], *rest, unit: "Literal['C', 'F']" = "C", **more
    ):
        """The weather in a city.

        It is a day old.
        """

    parameters = {
        "city": {"type": "string", "description": "Its English name"},
        "unit": {"enum": ["C", "F"], "default": "C"},
    }
    assert describe_function(weather)["function"] == {
        "name": "weather",
        "description": "The weather in a city.\n\nIt is a day old.",
        "parameters": {"type": "object", "properties": parameters, "required": ["city"]},
    }


def test_the_callers_own_types_become_schemas_that_hold():
    def plant(tree: Tree, pot: Pot | None, soil: Soil, node: Node, note=None): ...

    check = jsonschema.Draft202012Validator(describe_function(plant)["function"]["parameters"]).is_valid
    good = {"tree": {"branches": [{"length": 1}]}, "pot": None, "soil": "clay", "node": {"children": []}}
    assert check(good) and check(good | {"pot": {"litres": 1}, "note": [1]})
    wrong = {"tree": {"branches": [{}]}, "pot": {}, "soil": "sand", "node": {"children": [1]}}
    assert not any(check(good | {name: value}) for name, value in wrong.items())


def positional(a, /): ...
def opaque(thread: threading.Thread): ...
def unknown(a: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (positional, "a cannot be given by name"),
        (opaque, "Thread"),
        (unknown, "Missing"),
        (functools.partial(opaque), "no name"),
    ],
)
def test_what_cannot_be_described_is_refused(function, cause):
    with pytest.raises(RequestError, match=cause):
        describe_function(function)
