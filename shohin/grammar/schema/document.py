"""A schema's subschemas, each with its path, and the references between them."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from shohin.errors import RequestError
from shohin.grammar.budget import TooComplex, spend

MAX_SCHEMA_CHARACTERS = 1_000_000
MAX_SCHEMA_DEPTH = 100

_ONE = {"additionalProperties", "additionalItems", "contains", "else", "if", "items", "not", "propertyNames"}
_ONE |= {"then", "unevaluatedItems", "unevaluatedProperties"}
_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_MAPS = {"$defs", "definitions", "dependentSchemas", "patternProperties", "properties"}
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Contains", "Items", "Length", "Properties")}
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys([*_LISTS, "enum", "required"], (list,)),
    **dict.fromkeys([*_MAPS, "dependencies", "dependentRequired"], (dict,)),
    **dict.fromkeys([*_COUNTS, "minimum", "maximum", "multipleOf"], (int, float)),
    **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], (int, float, bool)),
    **dict.fromkeys(["$ref", "$id", "$anchor", "format", "pattern"], (str,)),
    "type": (str, list),
    **dict.fromkeys(["nullable", "uniqueItems"], (bool,)),
}
KEYWORDS = frozenset([*_ONE, *_TYPES, "const", "default"])


class Node:
    def __init__(self, schema: Any, path: str = "#", base: str = "https://schema.invalid/") -> None:
        spend(10)
        self.schema, self.path, self.base = schema, path, base
        self._children: dict[str | int, Node] = {}
        self.uri = None
        if isinstance(schema, dict) and isinstance(schema.get("$id"), str):
            self.uri = self.absolute("$id").removesuffix("#")
            self.base = self.uri.partition("#")[0]

    def __getitem__(self, key: str | int) -> "Node":
        if key not in self._children:
            step = str(key).replace("~", "~0").replace("/", "~1")
            self._children[key] = Node(self.schema[key], f"{self.path}/{step}"[-300:], self.base)
        return self._children[key]

    def __iter__(self) -> Iterator["Node"]:
        keys = self.schema if isinstance(self.schema, dict) else range(len(self.schema))
        return (self[key] for key in keys)

    def absolute(self, keyword: str) -> str:
        uri: str = self.schema[keyword]
        try:
            return self.base + uri if uri.startswith("#") else urljoin(self.base, uri)
        except ValueError:
            raise self.error(keyword, "is not a URI") from None

    def error(self, keyword: str, problem: str) -> RequestError:
        return RequestError(f"JSON Schema: {keyword!r} at {self.path!r} {problem}", param="json_schema")

    def check(self) -> None:
        """Refuse a malformed schema, before anything relies on its keywords' types."""
        if not isinstance(self.schema, dict | bool):
            raise RequestError(
                f"JSON Schema: {self.path!r} is not an object or a boolean", param="json_schema"
            )
        for keyword, value in self.schema.items() if isinstance(self.schema, dict) else ():
            if is_malformed(keyword, value):
                raise self.error(keyword, f"cannot be {json.dumps(value)[:40]}")


class Claim(NamedTuple):
    """That a value satisfies a schema, or that it does not."""

    node: Node
    holds: bool = True

    def __invert__(self) -> "Claim":
        return Claim(self.node, not self.holds)


IMPOSSIBLE = Claim(Node(False))


class Document:
    def __init__(self, schema: Any) -> None:
        _check_depth(schema)
        self.root = Node(schema)
        self._named = {self.root.base: self.root}
        nodes = [self.root]
        for node in nodes:
            if not isinstance(node.schema, dict):
                continue
            for keyword, value in node.schema.items():
                if keyword == "$id" and node.uri:
                    self._named.setdefault(node.uri, node)
                elif keyword in ("$anchor", "$dynamicAnchor"):
                    self._named[f"{node.base}#{value}"] = node
                elif keyword in _ONE and isinstance(value, dict):
                    nodes.append(node[keyword])
                elif isinstance(value, dict | list) and (keyword in _LISTS | _MAPS or keyword == "items"):
                    nodes += node[keyword]

    def follow(self, node: Node) -> Node:
        """The target of the node's `$ref`. Nothing is ever fetched."""
        uri = node.absolute("$ref")
        resource, _, fragment = uri.partition("#")
        try:
            if fragment and not fragment.startswith("/"):
                return self._named[uri]
            target = self._named[resource]
            for step in unquote(fragment).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target.schema, list) else key]
        except (LookupError, TypeError, ValueError):
            raise node.error(
                "$ref", f"names {node.schema['$ref'][:80]!r}, which is not in this schema"
            ) from None
        return target


def is_malformed(keyword: str, value: Any) -> bool:
    return bool(
        (keyword in _TYPES and type(value) not in _TYPES[keyword])
        or (keyword in _COUNTS and (value < 0 or value % 1))
        or (keyword == "multipleOf" and value <= 0)
    )


def with_subschemas(schema: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """A copy, with each schema that stands directly inside changed."""
    found = dict(schema)
    for keyword, value in schema.items():
        if isinstance(value, list) and (keyword in _LISTS or keyword == "items"):
            found[keyword] = list(map(change, value))
        elif isinstance(value, dict) and keyword in _MAPS:
            found[keyword] = {name: change(each) for name, each in value.items()}
        elif keyword in _ONE:
            found[keyword] = change(value)
    return found


def _check_depth(schema: Any) -> None:
    level = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        spend(len(level) // 2)
        containers = [each for each in level if isinstance(each, dict | list)]
        level = [
            inner for each in containers for inner in (each.values() if isinstance(each, dict) else each)
        ]
    if level:
        raise TooComplex(f"it is nested more than {MAX_SCHEMA_DEPTH} deep")
