"""A request for a message, and its options in the terms of a chat."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta

from shohin.api.http.body import Fields
from shohin.api.http.generation import GenerationRequest
from shohin.api.http.shaping import OutputFormat
from shohin.chat.reasoning import Effort
from shohin.chat.tools.toolbox import Json


class Tool(msgspec.Struct):
    name: str = ""
    type: Annotated[str | None, Meta(description="Any but custom is a hosted tool, and is left out.")] = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    @property
    def is_hosted(self) -> bool:
        return self.type not in (None, "custom")

    def function(self) -> Json:
        fields = {"description": self.description, "parameters": self.input_schema, "strict": self.strict}
        given = {key: value for key, value in fields.items() if value is not None}
        return {"type": "function", "function": {"name": self.name, **given}}


class ToolChoice(msgspec.Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(msgspec.Struct, frozen=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None


class OutputConfig(msgspec.Struct, frozen=True):
    effort: Annotated[Effort | None, Meta(description="Sets a budget for thinking that has none.")] = None
    format: OutputFormat | None = None


class Sent(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class MessagesRequest(GenerationRequest, kw_only=True):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(["echo", "logprobs", "top_logprobs"], (False,)),
        **dict.fromkeys(["compaction", "container", "thread"], ()),
        "mcp_servers": ([],),
        "n": (1,),
    }

    messages: Annotated[
        list[Sent], Meta(min_length=1, description="If the last is the assistant's, it is continued.")
    ]
    system: str | list[Json] = ""
    tools: list[Tool] = msgspec.field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice("auto")
    thinking: Thinking = Thinking("disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: Annotated[OutputFormat | None, Meta(description="As output_config.format.")] = None
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)

    @property
    def effort(self) -> Effort | None:
        return "none" if self.thinking.type == "disabled" else self.output_config.effort

    def chat_options(self) -> Fields:
        choice = self.tool_choice
        named = {"type": "function", "function": {"name": choice.name}}
        return {
            "tools": [tool.function() for tool in self.tools if not tool.is_hosted],
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "reasoning_effort": self.effort,
            "chat_template_kwargs": {"enable_thinking": self.effort != "none"} | self.chat_template_kwargs,
        }
