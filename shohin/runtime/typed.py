"""Answers that are instances of the caller's own types."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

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
    """A pydantic model, or any type that msgspec can decode."""

    def __init__(self, kind: type[Value]) -> None:
        model: Any = kind
        self._name = getattr(kind, "__name__", str(kind))
        self._decode: Callable[[str], Value]
        try:
            if hasattr(model, "model_json_schema"):
                self._schema, self._decode = model.model_json_schema(), model.model_validate_json
            else:
                self._schema, self._decode = msgspec.json.schema(kind), msgspec.json.Decoder(kind).decode
        except (TypeError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise RequestError(f"{self._name} has no JSON Schema: {cause}", param="json_schema") from None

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
