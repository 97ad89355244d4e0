"""What `run` and `chat` take beside the engine's settings and the generation options."""

from typing import Annotated

import msgspec
from msgspec import Meta

from shohin.chat.reasoning import Effort


class ChatSettings(msgspec.Struct, frozen=True, kw_only=True):
    system: Annotated[str | None, Meta(description="A system message.")] = None
    reasoning_effort: Annotated[
        Effort | None, Meta(description="How hard a thinking model thinks. Default: its own.")
    ] = None
    markdown: Annotated[bool, Meta(description="In a chat on a terminal, render answers as Markdown.")] = True
    verbose: Annotated[bool, Meta(description="After each answer, give its tokens and speed.")] = False
