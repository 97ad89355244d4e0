"""A schema as a list of alternatives, each of one JSON type and with all its conditions side by side."""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import msgspec

from shohin.errors import RequestError
from shohin.grammar.budget import spend
from shohin.grammar.expressions import Expr
from shohin.grammar.schema.document import IMPOSSIBLE, Claim, Node
from shohin.grammar.schema.numbers import Bound

KINDS = ("null", "true", "false", "number", "string", "array", "object")

Claims = tuple[Claim, ...]
_T = TypeVar("_T")


class Items(NamedTuple):
    """The items from `start` up to `stop` meet the claim."""

    claim: Claim
    start: int
    stop: int | None = None


class Tally(NamedTuple):
    """So many of the items from `start` on meet the claim."""

    claim: Claim
    low: int
    high: int | None
    start: int = 0


class Members(NamedTuple):
    """The members meet the claim, if their keys match `pattern` and nothing that is spared."""

    claim: Claim
    pattern: str | None = None
    spared_names: frozenset[str] = frozenset()
    spared_patterns: tuple[str, ...] = ()


class Shape(msgspec.Struct, frozen=True, cache_hash=True):
    kind: str
    low: int = 0  # characters, items or members
    high: int | None = None
    values: frozenset[Any] | None = None  # the only strings or Decimals allowed
    texts: tuple[Expr, ...] = ()  # a string's or number's spelling matches them all
    bounds: tuple[Bound, ...] = ()
    items: tuple[Items, ...] = ()
    tallies: tuple[Tally, ...] = ()
    unique: tuple[Node, ...] = ()  # the schemas that ask for it
    properties: tuple[tuple[str, Claim], ...] = ()
    required: tuple[str, ...] = ()
    members: tuple[Members, ...] = ()
    names: Claims = ()
    counted: tuple[Node, ...] = ()  # the schemas that set a least number of members
    refusals: tuple[RequestError, ...] = ()  # raised only if this alternative turns out to be needed

    def claims_at(self, index: int) -> Claims:
        spend(len(self.items) // 8)
        return tuple(
            claim for claim, start, stop in self.items if start <= index and (stop is None or index < stop)
        )


FREE = {kind: Shape(kind) for kind in KINDS}
EVERYTHING = list(FREE.values())
_LISTED = Shape.__struct_fields__[Shape.__struct_fields__.index("texts") :]


def only(kind: str, **conditions: Any) -> list[Shape]:
    """A value of this kind that meets the conditions."""
    return [Shape(kind, **conditions)]


def provided(kind: str, **conditions: Any) -> list[Shape]:
    """Any value, provided that it meets the conditions if it is of this kind."""
    return [Shape(kind, **conditions) if each == kind else FREE[each] for each in KINDS]


def distinct(things: Iterable[_T]) -> tuple[_T, ...]:
    return tuple(dict.fromkeys(things))


def union(alternatives: Iterable[list[Shape]]) -> list[Shape]:
    shapes = dict.fromkeys(shape for each in alternatives for shape in each)
    spend(len(shapes))
    return [shape for shape in shapes if shape == FREE[shape.kind] or FREE[shape.kind] not in shapes]


def intersection(alternatives: Iterable[list[Shape]]) -> list[Shape]:
    found = EVERYTHING
    for shapes in alternatives:
        spend(len(found) * len(shapes) // 16)
        pairs = ((one, other) for one in found for other in shapes if one.kind == other.kind)
        found = union([[shape for pair in pairs if (shape := _merge(*pair))]])
    return found


def _merge(one: Shape, other: Shape) -> Shape | None:
    """None if the two plainly contradict each other."""
    if FREE[one.kind] in (one, other):
        return one if other == FREE[one.kind] else other
    listed = {name: distinct(getattr(one, name) + getattr(other, name)) for name in _LISTED}
    spend(12 + sum(map(len, listed.values())) // 2)
    low = max(one.low, other.low)
    high = min((each for each in (one.high, other.high) if each is not None), default=None)
    limited = [each for each in (one.values, other.values) if each is not None]
    values = frozenset.intersection(*limited) if limited else None
    absent = {name for name, claim in listed["properties"] if claim == IMPOSSIBLE}
    if (high is not None and high < low) or values == frozenset() or absent.intersection(listed["required"]):
        return None
    return Shape(one.kind, low, high, values, **listed)
