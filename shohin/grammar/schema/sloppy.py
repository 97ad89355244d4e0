"""What the author of a malformed schema meant."""

import json
from typing import Any

from shohin.grammar.budget import spend
from shohin.grammar.schema.document import KEYWORDS, is_malformed, with_subschemas

_NAMES = {
    "string": ("str", "text"),
    "integer": ("int", "long"),
    "number": ("float", "double"),
    "boolean": ("bool",),
    "array": ("list", "tuple"),
    "object": ("dict", "map"),
    "null": ("none",),
}
_TYPES = {alias: name for name, aliases in _NAMES.items() for alias in (name, *aliases)}


def as_meant(schema: Any) -> Any:
    """A well-formed schema. What cannot be made sense of is left out."""
    spend(4)
    if isinstance(schema := _decoded(schema), bool):
        return schema
    if not isinstance(schema, dict):
        schema = {"type": schema}
    if schema and all(_is_property(*each) for each in schema.items()):
        schema = {"type": "object", "properties": schema}
    found: dict[str, Any] = {}
    for keyword, value in schema.items():
        readings = (value, _decoded(value), [value] if isinstance(value, str | dict) else value or {})
        for reading in readings if value is not None or keyword == "const" else ():
            if not is_malformed(keyword, reading):
                found[keyword] = reading
                break
    for keyword in ("enum", "anyOf", "oneOf", "items"):
        if found.get(keyword) == []:
            del found[keyword]
    if types := _types(found.pop("type", [])):
        found["type"] = types
    if "enum" in found and len(types) == 1:
        _match_enum(found, types[0])
    if required := _required(found):
        found["required"] = required
    return with_subschemas(found, as_meant)


def _is_property(key: str, value: Any) -> bool:
    """Properties are often listed with no `properties` around them."""
    return key not in KEYWORDS and not key.startswith("x-") and isinstance(value, dict) and "type" in value


def _decoded(value: Any) -> Any:
    """Numbers and booleans are often quoted."""
    try:
        decoded = json.loads(value.lower()) if isinstance(value, str) else value
    except ValueError:
        return value
    return decoded if isinstance(decoded, int | float) and abs(decoded) < float("inf") else value


def _types(given: str | list[Any]) -> list[str]:
    """None at all if one is unknown, as "any" is."""
    names = [str(each).strip().lower() for each in (given.split("|") if isinstance(given, str) else given)]
    return [_TYPES[name] for name in names] if all(name in _TYPES for name in names) else []


def _match_enum(schema: dict[str, Any], kind: str) -> None:
    """Values that are not of the stated type would leave nothing to write."""
    values = schema["enum"]
    if kind == "array" and not any(isinstance(each, list) for each in values):
        items = schema.get("items")
        schema["items"] = {"enum": schema.pop("enum"), **(items if isinstance(items, dict) else {})}
    elif kind == "string":
        schema["enum"] = [json.dumps(each) if isinstance(each, int | float) else each for each in values]
    else:
        schema["enum"] = list(map(_decoded, values))


def _required(schema: dict[str, Any]) -> list[str]:
    """Draft 3 has `required: true` in the property itself."""
    listed = [name for name in schema.pop("required", []) if isinstance(name, str)]
    properties = schema.get("properties", {}).items()
    return listed + [
        name for name, each in properties if isinstance(each, dict) and each.get("required") is True
    ]
