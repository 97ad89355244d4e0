"""A request's tools and its `tool_choice`, checked."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

import msgspec
from msgspec import Meta

from shohin.errors import RequestError
from shohin.runtime.fields import explain

MAX_TOOLS_BYTES = 1_000_000

Json = dict[str, Any]
Mode = Literal["none", "auto", "required"]
Shape = TypeVar("Shape")


class Function(msgspec.Struct):
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:-]{1,128}$(?!\n)")]
    description: str | None = None
    parameters: Json | Annotated[list[None], Meta(max_length=0)] | None = None  # PHP writes {} as []
    strict: bool | None = None


class Parameters(NamedTuple):
    schema: bytes  # as JSON
    strict: bool


class Tool(msgspec.Struct):
    function: Function
    type: Literal["function"] = "function"


class _Allowed(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Tool], Meta(min_length=1)]


class _Named(msgspec.Struct, tag="function"):
    function: Function


class _Subset(msgspec.Struct, tag="allowed_tools"):
    allowed_tools: _Allowed


class Toolbox(msgspec.Struct, frozen=True):
    """What the model is shown, and what it may call."""

    shown: Sequence[Json]  # as they were sent, since the order of their keys shapes the prompt
    parameters: Mapping[str, Parameters]  # of each tool that may be called
    mode: Mode
    parallel: bool
    withheld: bool = False  # there are tools, but none may be called

    @classmethod
    def parse(cls, tools: Sequence[Json], choice: str | Json, *, parallel: bool = True) -> Self:
        """`tools` and `choice` are shaped as in a chat request."""
        try:
            size = len(msgspec.json.encode(tools))
        except UnicodeEncodeError:
            mended = json.loads(mend(json.dumps(tools, ensure_ascii=False, default=str)))
            return cls.parse(mended, choice, parallel=parallel)
        except (TypeError, RecursionError):
            raise RequestError("tools: they are not JSON, or are nested too deeply", param="tools") from None
        if size > MAX_TOOLS_BYTES:
            raise RequestError(f"tools: they take more than {MAX_TOOLS_BYTES:,} bytes", param="tools")
        schemas: dict[str, Parameters] = {}
        checked: list[Tool] = convert(tools, list[Tool], "tools")
        for tool in checked:
            if (name := tool.function.name) in schemas:
                raise RequestError(f"tools: two are named {name!r}", param="tools")
            schemas[name] = Parameters(
                msgspec.json.encode(tool.function.parameters or {}), bool(tool.function.strict)
            )
        mode: Mode
        match convert(choice, Mode | _Named | _Subset, "tool_choice"):
            case _Named(function):
                mode, names, parallel = "required", [function.name], False
            case _Subset(allowed):
                mode, names = allowed.mode, [tool.function.name for tool in allowed.tools]
            case plain:
                mode, names = plain, list(schemas)
        for name in names:
            if name not in schemas:
                raise RequestError(f"tool_choice: no tool is named {name!r}", param="tool_choice")
        if mode == "required" and not names:
            raise RequestError("tool_choice: a call is required, but there are no tools", param="tool_choice")
        if mode == "none" or not names:
            return cls((), {}, "none", parallel, withheld=bool(tools))
        return cls(tools, {name: schemas[name] for name in names}, mode, parallel)


def mend(text: str) -> str:
    """A client that cuts a text to length may cut an emoji in half."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def convert(value: object, shape: type[Shape] | Any, param: str, place: str | None = None) -> Shape:
    """`value`, which stands at `place` in the field `param`, as a `shape`."""
    try:
        converted: Shape = msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        path, problem = explain(error)
        raise RequestError(f"{place or param}{path}: {problem}", param=param) from None
    return converted
