"""What a person means by a setting's value, in a flag, a variable, a file or a row of its models."""

import json
from functools import cache
from typing import Any

import msgspec
from msgspec import inspect

from shohin.errors import SettingsError
from shohin.runtime.fields import explain

_SWITCHES = {"true": True, "yes": True, "on": True, "1": True}
_SWITCHES |= {"false": False, "no": False, "off": False, "0": False}


@cache
def fields_of(kind: type[msgspec.Struct]) -> tuple[inspect.Field, ...]:
    described = inspect.type_info(kind)
    assert isinstance(described, inspect.StructType)
    return described.fields


def plain_type(kind: inspect.Type) -> inspect.Type:
    """The type without its description, and without `| None`."""
    if isinstance(kind, inspect.Metadata):
        return plain_type(kind.type)
    if isinstance(kind, inspect.UnionType):
        return plain_type(next(each for each in kind.types if not isinstance(each, inspect.NoneType)))
    return kind


def read_value(kind: type[msgspec.Struct], field: inspect.Field, value: Any, source: str) -> Any:
    """`value` as that field of `kind` holds it. A bad one raises a SettingsError that names `source`."""
    plain = plain_type(field.type)
    try:
        value = _from_text(plain, value) if isinstance(value, str) else value
        return getattr(msgspec.convert({field.name: value}, kind, strict=False, str_keys=True), field.name)
    except (ValueError, RecursionError) as error:
        problem = explain(error).problem
        if isinstance(plain, inspect.LiteralType):
            problem = "choose from " + ", ".join(map(str, plain.values))
        raise SettingsError(f"{source}: {problem}") from None


def _from_text(plain: inspect.Type, text: str) -> Any:
    """What a person means by `text`, for a field of this type."""
    match plain:
        case inspect.IntType():
            return int(text) if text.strip().removeprefix("-").isdecimal() else text
        case inspect.FloatType():
            return float(text)
        case inspect.BoolType():
            return _SWITCHES.get(text.strip().lower(), text)
        case inspect.LiteralType():
            return text.strip().lower()
        case inspect.CollectionType():
            return json.loads(text) if text.startswith('["') else [text]
        case inspect.DictType():
            return json.loads(text)
    return text
