"""A request for a response, and the same in the terms of a chat."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from shohin.api.http.dialogue import DialogueRequest
from shohin.api.http.shaping import OutputFormat
from shohin.chat.reasoning import Effort
from shohin.chat.tools.toolbox import Json, convert


class TextOptions(msgspec.Struct):
    format: OutputFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(msgspec.Struct):
    effort: Annotated[Effort | None, Meta(description="Sets a thinking budget.")] = None


class ResponseRequest(DialogueRequest, kw_only=True):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(["access_programs", "background_options", "conversation", "image"], ()),
        **dict.fromkeys(["max_tool_calls", "moderation", "previous_response_id", "prompt"], ()),
        **dict.fromkeys(["background", "echo", "logprobs", "top_logprobs"], (False,)),
        "context_management": ([],),
        "include": ([], ["reasoning.encrypted_content"]),  # reasoning comes in the clear
        "n": (1,),
        "storage_routing": (),
        "truncation": ("disabled",),
    }

    input: Annotated[
        str | Annotated[list[Json], Meta(min_length=1)],
        Meta(description="Text, or items: messages, reasoning, function calls and their outputs."),
    ]
    instructions: Annotated[str | None, Meta(description="A system message.")] = None
    max_output_tokens: Annotated[
        Annotated[int, Meta(ge=0)] | None, Meta(description="Takes the place of max_tokens.")
    ] = None
    text: TextOptions = msgspec.field(default_factory=TextOptions)
    reasoning: ReasoningOptions = msgspec.field(default_factory=ReasoningOptions)

    def chat_options(self) -> Json:
        choice = self.tool_choice
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed: list[Json] = convert(choice.get("tools"), list[Json], "tool_choice")
            subset = {"mode": choice.get("mode"), "tools": list(map(_nested, allowed))}
            choice = {"type": "allowed_tools", "allowed_tools": subset}
        elif isinstance(choice, dict):
            choice = _nested(choice)
        tools = list(map(_nested, self.tools))
        own = {"tools": tools, "tool_choice": choice, "reasoning_effort": self.reasoning.effort}
        return super().chat_options() | own

    def messages(self) -> list[Json]:
        """Items that the assistant wrote in a row make one turn."""
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, given in enumerate(items):
            item: _Item = convert({"type": "message"} | given, _Item, "input", f"input[{index}]")
            match item:
                case _Output(call_id, output):
                    messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
                case _Message(role, content) if role != "assistant":
                    messages.append({"role": role, "content": content})
                case _Message(_, content):
                    _turn(messages, lacking="content")["content"] = content
                case _Reasoning(content, summary):
                    thought = "\n".join(part.text for part in content or summary or ())
                    _turn(messages, lacking="role")["reasoning_content"] = thought
                case _Call(call_id, name, arguments):
                    call = {
                        "id": call_id,
                        "type": "function",
                        "function": {"name": name, "arguments": arguments},
                    }
                    _turn(messages).setdefault("tool_calls", []).append(call)
        return messages


class _Text(msgspec.Struct):
    text: str


class _Message(msgspec.Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Any]


class _Reasoning(msgspec.Struct, tag="reasoning"):
    content: list[_Text] | None = None
    summary: list[_Text] | None = None


class _Call(msgspec.Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str


class _Output(msgspec.Struct, tag="function_call_output"):
    call_id: str
    output: str | list[Any]


_Item = _Message | _Reasoning | _Call | _Output


def _turn(messages: list[Json], lacking: str = "") -> Json:
    """The assistant's turn that the messages end with, or a new one if that already has the key `lacking`."""
    if not messages or messages[-1]["role"] != "assistant" or lacking in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _nested(tool: Json) -> Json:
    """A chat request keeps a function's fields under a key of their own."""
    function = {key: value for key, value in tool.items() if key != "type" and value is not None}
    return {"type": tool.get("type"), "function": function}
