"""A request for a response."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta

from shohin.api.http.dialogue import DialogueRequest
from shohin.api.http.shaping import OutputFormat
from shohin.chat.options import Verbosity
from shohin.chat.reasoning import Effort
from shohin.chat.tools.toolbox import Json

_ECHOED = Meta(description="Repeated in the response, and not used.")


class TextOptions(msgspec.Struct):
    format: OutputFormat | None = None
    verbosity: Verbosity | None = None


class ReasoningOptions(msgspec.Struct):
    effort: Annotated[Effort | None, Meta(description="Sets a thinking budget.")] = None
    summary: Annotated[str | None, Meta(description="Not used: the reasoning comes whole.")] = None


class ResponseRequest(DialogueRequest, kw_only=True):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(["access_programs", "background_options", "conversation", "image"], ()),
        **dict.fromkeys(["moderation", "prompt", "storage_routing"], ()),
        **dict.fromkeys(["background", "echo", "logprobs", "top_logprobs"], (False,)),
        "context_management": ([],),
        "n": (1,),
    }

    input: Annotated[
        str | list[Json], Meta(description="Text, or items: messages, reasoning, calls, outputs, references.")
    ] = msgspec.field(default_factory=list)
    instructions: Annotated[str | None, Meta(description="A system message.")] = None
    previous_response_id: Annotated[
        str | None, Meta(description="A stored response, whose conversation comes before the input.")
    ] = None
    store: Annotated[bool, Meta(description="Keep the response in memory, for later requests.")] = True
    max_output_tokens: Annotated[
        Annotated[int, Meta(ge=0)] | None, Meta(description="Takes the place of max_tokens.")
    ] = None
    max_tool_calls: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Meta(description="A limit on hosted tools, which are never called."),
    ] = None
    text: TextOptions = msgspec.field(default_factory=TextOptions)
    reasoning: ReasoningOptions = msgspec.field(default_factory=ReasoningOptions)
    include: Annotated[tuple[str, ...], Meta(description="Adds nothing: reasoning comes in the clear.")] = ()
    truncation: Annotated[
        Literal["auto", "disabled"], Meta(description="Input that does not fit is refused either way.")
    ] = "disabled"
    metadata: Annotated[Json, _ECHOED] = msgspec.field(default_factory=dict)
    prompt_cache_key: Annotated[str | None, _ECHOED] = None
    safety_identifier: Annotated[str | None, _ECHOED] = None
    user: Annotated[str | None, _ECHOED] = None

    @property
    def items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
