"""Conditions on a value, each with the shapes that meet it and the shapes that fail it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from shohin.grammar.expressions import Expr, complement
from shohin.grammar.schema import numbers
from shohin.grammar.schema.document import IMPOSSIBLE, Claim, Node
from shohin.grammar.schema.shapes import (
    FREE,
    KINDS,
    Items,
    Members,
    Shape,
    Tally,
    intersection,
    only,
    provided,
    union,
)

_TYPES = {"boolean": ("true", "false"), "integer": ("number",)}
_TYPES |= {name: (name,) for name in ("null", "number", "string", "array", "object")}


class Condition(NamedTuple):
    """Each side is worked out only when it is asked for."""

    met: Callable[[], list[Shape]]
    failed: Callable[[], list[Shape]]


def all_of(conditions: Iterable[Condition]) -> Condition:
    return Condition(
        lambda: intersection(each.met() for each in conditions),
        lambda: union(each.failed() for each in conditions),
    )


def any_of(conditions: list[Condition]) -> Condition:
    return Condition(
        lambda: union(each.met() for each in conditions),
        lambda: intersection(each.failed() for each in conditions),
    )


def on_kind(kind: str, met: dict[str, Any], failed: dict[str, Any] | None = None) -> Condition:
    """A condition that only values of one kind can fail."""
    return Condition(lambda: provided(kind, **met), lambda: [] if failed is None else only(kind, **failed))


def spelled_as(kind: str, text: Expr) -> Condition:
    return on_kind(kind, {"texts": (text,)}, {"texts": (complement(text),)})


def cannot_fail(node: Node, keyword: str) -> dict[str, Any]:
    problem = "is not supported where it must fail: under 'not' or 'if', or in overlapping 'oneOf' branches"
    return {"refusals": (node.error(keyword, problem),)}


def of_type(node: Node, names: list[Any]) -> Condition:
    if not all(isinstance(name, str) and name in _TYPES for name in names):
        raise node.error("type", f"must be among {', '.join(sorted(_TYPES))}")
    kinds = {kind for name in names for kind in _TYPES[name]}
    met = [FREE[kind] for kind in KINDS if kind in kinds]
    failed = [FREE[kind] for kind in KINDS if kind not in kinds]
    if "integer" in names and "number" not in names:
        met[met.index(FREE["number"])] = Shape("number", texts=(numbers.WHOLE,))
        failed.append(Shape("number", texts=(numbers.FRACTIONAL,)))
    return Condition(lambda: met, lambda: failed)


def requiring(node: Node, keyword: str, names: list[Any]) -> Condition:
    if not all(isinstance(name, str) for name in names):
        raise node.error(keyword, "must list strings")
    return Condition(
        lambda: provided("object", required=tuple(dict.fromkeys(names))),
        lambda: [Shape("object", properties=((name, IMPOSSIBLE),)) for name in names],
    )


def schema_for(value: list[Any] | dict[str, Any]) -> dict[str, Any]:
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": items, "minItems": len(value), "maxItems": len(value)}
    members = {name: {"const": each} for name, each in value.items()}
    return {"type": "object", "properties": members, "required": list(value), "maxProperties": len(value)}


def listed_items(schema: dict[str, Any]) -> int:
    return len(schema["items"] if isinstance(schema.get("items"), list) else schema.get("prefixItems", ()))


def rest_of_items(node: Node, start: int) -> Condition:
    claim = Claim(node)
    return on_kind("array", {"items": (Items(claim, start),)}, {"tallies": (Tally(~claim, 1, None, start),)})


def other_members(node: Node, schemas: list[dict[str, Any]]) -> Members:
    names = frozenset(name for each in schemas for name in each.get("properties", ()))
    patterns = tuple(pattern for each in schemas for pattern in each.get("patternProperties", ()))
    return Members(Claim(node), None, names, patterns)


def all_members(node: Node, keyword: str, members: Members) -> Condition:
    can_fail = members.claim.node.schema not in (True, {})
    return on_kind(
        "object", {"members": (members,)}, cannot_fail(node, keyword) | {"low": 1} if can_fail else None
    )
