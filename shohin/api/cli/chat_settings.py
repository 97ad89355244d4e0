"""What `run` and `chat` take beside the engine's settings and the generation options."""

from typing import Annotated

import msgspec
from msgspec import Meta

from shohin.chat.options import ReasoningEffort


class ChatSettings(msgspec.Struct, frozen=True, kw_only=True):
    system: Annotated[str | None, Meta(description="A system message.")] = None
    reasoning_effort: ReasoningEffort = None
    markdown: Annotated[bool, Meta(description="In a chat on a terminal, render answers as Markdown.")] = True
    verbose: Annotated[bool, Meta(description="After each answer, give its tokens and speed.")] = False
