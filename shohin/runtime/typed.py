"""Answers that are instances of the caller's own types."""

import json
from collections.abc import Callable
from typing import Any, Generic, TypeVar, get_args

import msgspec

from shohin.errors import RequestError, ShohinError
from shohin.runtime.results import Result

Value = TypeVar("Value")


class OutputError(ShohinError):
    """An answer is not a whole instance. `value` is what it was closed to, or None if that is not valid."""

    def __init__(self, message: str, value: object = None, result: Result | None = None) -> None:
        super().__init__(message)
        self.value = value
        self.result = result


class OutputType(Generic[Value]):
    """A type built from pydantic's, or any that msgspec can decode."""

    def __init__(self, kind: type[Value]) -> None:
        self._name = getattr(kind, "__name__", str(kind))
        self._decode: Callable[[str], Value]
        try:
            if _needs_pydantic(kind):
                from pydantic import TypeAdapter

                adapter = TypeAdapter(kind)
                schema, self._decode = adapter.json_schema(), adapter.validate_json
            else:
                schema, self._decode = msgspec.json.schema(kind), msgspec.json.Decoder(kind).decode
        except (TypeError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise RequestError(f"{self._name} has no JSON Schema: {cause}", param="json_schema") from None
        self._schema = _for_writing(schema)

    def constrain(self, options: dict[str, Any]) -> dict[str, Any]:
        for name, harmless in (("json_schema", None), ("n", 1), ("echo", False)):
            if options.get(name) not in (None, harmless):
                raise RequestError(f"{name}: it cannot go with an answer of a given type", param=name)
        return options | {"json_schema": self._schema}

    def read(self, answer: str, result: Result) -> Value:
        try:
            value = self._decode(answer)
        except (ValueError, msgspec.MsgspecError) as error:
            cause = " ".join(str(error).split())
            raise OutputError(f"the answer is not a valid {self._name}: {cause}", None, result) from error
        if result.choices[0].finish_reason == "length":
            raise OutputError(f"the {self._name} was closed early, for lack of tokens", value, result)
        return value


def _needs_pydantic(kind: Any) -> bool:
    """msgspec would refuse pydantic's models, and pass over its `Field`s and validators."""
    if hasattr(kind, "__pydantic_validator__") or getattr(kind, "__module__", "").startswith("pydantic"):
        return True
    return any(map(_needs_pydantic, get_args(kind)))


def _for_writing(schema: dict[str, Any]) -> Any:
    """A type's schema tells what it can read, which is more than a model should write."""
    from shohin.grammar.schema.writer import MAX_UNIQUE_VALUES

    def few_values(items: dict[str, Any]) -> bool:
        items = schema.get("$defs", {}).get(items.get("$ref", "").rpartition("/")[2], items)
        return 0 < len(items.get("enum", ())) <= MAX_UNIQUE_VALUES

    def adjust(part: dict[str, Any]) -> dict[str, Any]:
        if part.get("type") == "object" and "properties" in part:
            part.setdefault("additionalProperties", False)  # the type would discard other keys
        if part.get("uniqueItems") is True and not few_values(part.get("items", {})):
            del part["uniqueItems"]  # it cannot be enforced, and a set drops repeats itself
        if "oneOf" in part and "discriminator" in part:
            part["required"] = [part["discriminator"]["propertyName"]]  # even where it has a default
        return part

    return json.loads(msgspec.json.encode(schema), object_hook=adjust)
