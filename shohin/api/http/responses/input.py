"""Items, as the messages of a chat."""

from typing import Any, Literal

import msgspec

from shohin.api.http.responses.tools import function_name
from shohin.chat.tools.toolbox import Json, convert

_BRINGING_TOOLS = ("additional_tools", "tool_search_output")
_CALLS = ("function_call", "custom_tool_call")


class _Text(msgspec.Struct):
    text: str


class _Message(msgspec.Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Any]


class _Reasoning(msgspec.Struct, tag="reasoning"):
    content: list[_Text] | None = None
    summary: list[_Text] | None = None


class _Call(msgspec.Struct, kw_only=True):
    call_id: str
    name: str
    namespace: str | None = None


class _FunctionCall(_Call, tag="function_call"):
    arguments: str


class _CustomCall(_Call, tag="custom_tool_call"):
    input: str


class _Output(msgspec.Struct, tag="function_call_output"):
    output: Any
    call_id: str | None = None
    name: str | None = None


class _CustomOutput(_Output, tag="custom_tool_call_output"):
    pass


class _Tools(msgspec.Struct):
    tools: list[Json]


_Item = _Message | _Reasoning | _FunctionCall | _CustomCall | _Output | _CustomOutput


def _is_of_a_hosted_tool(kind: str) -> bool:
    """A call or its output, from another server."""
    call = kind.removesuffix("_output")
    return (call.endswith("_call") and call not in _CALLS) or kind.startswith("mcp_")


class Transcript:
    """Items that the assistant wrote in a row make one turn."""

    def __init__(self, instructions: str | None, history: list[Json], items: list[Json]) -> None:
        self.messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
        self.tools: list[Json] = []  # that items have added
        self.left_out: list[str] = []
        for index, item in enumerate(history + items, -len(history)):
            kind, place = item.get("type") or "message", f"input[{index}]"
            if kind in _BRINGING_TOOLS:
                added: _Tools = convert(item, _Tools, "input", place)
                self.tools += added.tools
            elif _is_of_a_hosted_tool(str(kind)):
                self.left_out.append(f"input.{kind}")
            else:
                self._add(convert(item | {"type": kind}, _Item, "input", place))

    def _add(self, item: _Item) -> None:
        match item:
            case _Output(output, call_id, name):
                self.messages.append(
                    {"role": "tool", "tool_call_id": call_id, "name": name, "content": output}
                )
            case _Message(role, content) if role != "assistant":
                self.messages.append({"role": role, "content": content})
            case _Message(_, content):
                self._turn(lacking="content")["content"] = content
            case _Reasoning(content, summary):
                thought = "\n".join(part.text for part in content or summary or ())
                if thought:
                    self._turn(lacking="role")["reasoning_content"] = thought
            case _Call():
                arguments = item.arguments if isinstance(item, _FunctionCall) else {"input": item.input}
                function = {"name": function_name(item.name, item.namespace), "arguments": arguments}
                self._turn().setdefault("tool_calls", []).append({"id": item.call_id, "function": function})

    def _turn(self, lacking: str = "") -> Json:
        """The assistant's turn that the messages end with, or a new one if that has the key `lacking`."""
        messages = self.messages
        if not messages or messages[-1]["role"] != "assistant" or lacking in messages[-1]:
            messages.append({"role": "assistant"})
        return messages[-1]
