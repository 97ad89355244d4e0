"""This protocol's kinds of tool, each as the function that the model is shown."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

import msgspec

from shohin.chat.tools.toolbox import Json, convert
from shohin.errors import RequestError

_CALLABLE = ("function", "custom")
_BEFORE_INPUT = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(r'(?i)(?:[^"\\]|\\u(?:d[89ab]..\\u|(?!d[89ab]))....|\\(?-i:[^u]))*+')


class Callee(NamedTuple):
    name: str
    namespace: str | None = None
    is_custom: bool = False  # it takes free text


class _Kind(msgspec.Struct):
    type: str = "function"


class _Namespace(msgspec.Struct):
    name: str
    tools: list[Json]
    description: str | None = None


class _Format(msgspec.Struct):
    syntax: Literal["lark", "regex"] | None = None
    definition: str = ""


class _Tool(msgspec.Struct):
    name: str
    description: str | None = None
    format: _Format | None = None


class _Allowed(msgspec.Struct):
    tools: Annotated[list[Json], msgspec.Meta(max_length=1024)]
    mode: str = "auto"


class Tools:
    def __init__(self, declared: list[Json], most: int) -> None:
        self._most, self._counted = most, itertools.count(1)
        self.functions: list[Json] = []  # shaped as in a chat
        self.callees: dict[str, Callee] = {}  # by the function's name
        self.left_out: list[str] = []
        for index, tool in enumerate(declared):
            place = f"tools[{index}]"
            if tool.get("type") != "namespace":
                self._add(tool, place)
                continue
            group: _Namespace = convert(tool, _Namespace, "tools", place)
            for at, member in enumerate(group.tools):  # the group is described once, before its first
                self._add(member, f"{place}.tools[{at}]", group.name, None if at else group.description)

    def choice(self, given: str | Json) -> str | Json:
        if isinstance(given, str):
            return given
        if given.get("type") != "allowed_tools":
            if not (named := list(self._named(given))):
                raise RequestError(
                    "tool_choice: it names no tool that can be called here", param="tool_choice"
                )
            return named[0]
        allowed: _Allowed = convert(given, _Allowed, "tool_choice")
        subset = [function for each in allowed.tools for function in self._named(each)]
        if not subset and allowed.mode == "auto":
            return "none"
        return {"type": "allowed_tools", "allowed_tools": {"mode": allowed.mode, "tools": subset}}

    def _named(self, choice: Json) -> Iterator[Json]:
        kind, name = choice.get("type"), choice.get("name")
        if kind == "namespace":
            names = [whole for whole, callee in self.callees.items() if callee.namespace == name]
        elif kind in _CALLABLE:
            exact = function_name(str(name), choice.get("namespace"))
            bare = (whole for whole, callee in self.callees.items() if callee.name == name)
            names = [exact if exact in self.callees else next(bare, exact)]
        else:
            names = []
        return ({"type": "function", "function": {"name": each}} for each in names)

    def _add(self, given: Json, place: str, namespace: str | None = None, preface: str | None = None) -> None:
        if next(self._counted) > self._most:
            raise RequestError(f"tools: there are more than {self._most}", param="tools")
        kind: _Kind = convert(given, _Kind, "tools", place)
        if kind.type not in _CALLABLE:
            self.left_out.append(f"tools.{kind.type}")
            return
        tool: _Tool = convert(given, _Tool, "tools", place)
        name = function_name(tool.name, namespace)
        self.callees[name] = Callee(tool.name, namespace, kind.type == "custom")
        about = "\n\n".join(filter(None, (preface, tool.description)))
        function: Json = {"name": name, "description": about or None}
        if kind.type == "custom":
            function["parameters"] = self._free_text(tool)
        else:
            function |= {key: given.get(key) for key in ("parameters", "strict")}
        shown = {key: value for key, value in function.items() if value is not None}
        self.functions.append({"type": "function", "function": shown})

    def _free_text(self, tool: _Tool) -> Json:
        """Models are trained to call functions, so the text is the one argument of one."""
        text, form = {"type": "string"}, tool.format or _Format()
        if form.syntax == "regex":
            text["pattern"] = f"^(?:{form.definition})$"
        elif form.syntax == "lark":
            text["description"] = f"Text that follows this Lark grammar:\n{form.definition}"
            self.left_out.append(f"tools.{tool.name}.format")
        return {"type": "object", "properties": {"input": text}, "required": ["input"]}


def function_name(name: str, namespace: object) -> str:
    return f"{namespace}.{name}" if namespace else name


class FreeText:
    """A custom tool's input, from the pieces of the arguments that hold it."""

    def __init__(self) -> None:
        self._held = ""
        self._has_begun = False

    def feed(self, piece: str) -> str:
        self._held += piece
        if not self._has_begun and (opening := _BEFORE_INPUT.match(self._held)):
            self._held, self._has_begun = self._held[opening.end() :], True
        if not (self._has_begun and (whole := _WHOLE_CHARACTERS.match(self._held))):
            return ""
        self._held = self._held[whole.end() :]
        return str(json.loads(f'"{whole[0]}"'))
