"""The one definition of what a chat takes beside its messages and `GenerationOptions`."""

from typing import Any, Literal

import msgspec

from shohin.chat.reasoning import Effort
from shohin.chat.tools.toolbox import Json

Verbosity = Literal["low", "medium", "high"]


class ChatOptions(msgspec.Struct, frozen=True, kw_only=True):
    """`Engine.chat` and `Engine.stream_chat` take these by name. They are shaped as in OpenAI's chat API."""

    tools: tuple[Any, ...] = ()  # each may also be a Python function
    tool_choice: Any = "auto"  # may also be one of those functions
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json = {}
