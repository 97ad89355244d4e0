"""The one definition of what a chat takes beside its messages and `GenerationOptions`."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from shohin.chat.reasoning import Effort
from shohin.chat.tools.toolbox import Json

Verbosity = Literal["low", "medium", "high"]
ReasoningEffort = Annotated[
    Effort | None, Meta(description="How hard a thinking model thinks. Default: its own.")
]


class ChatOptions(msgspec.Struct, frozen=True, kw_only=True):
    """`Engine.chat` and `Engine.stream_chat` take these by name. They are shaped as in OpenAI's chat API."""

    tools: Annotated[
        tuple[Any, ...], Meta(description="What the model may call: OpenAI's tools, or Python functions.")
    ] = ()
    tool_choice: Annotated[
        Any, Meta(description="Whether it must call: auto, required or none, or else which tool.")
    ] = "auto"
    parallel_tool_calls: Annotated[bool, Meta(description="Allow more than one call in an answer.")] = True
    reasoning_effort: ReasoningEffort = None
    verbosity: Annotated[
        Verbosity | None, Meta(description="Ask for brief or thorough answers, in the system message.")
    ] = None
    continue_final_message: Annotated[
        bool, Meta(description="Go on with the last message, which is the assistant's.")
    ] = False
    chat_template_kwargs: Annotated[Json, Meta(description="Variables for the chat template.")] = {}
    images: Annotated[
        Any, Meta(description="Pictures for the user's last message: paths, files' bytes or Pillow images.")
    ] = ()
