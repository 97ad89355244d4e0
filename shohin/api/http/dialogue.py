"""What the chat and responses routes have in common."""

from typing import Annotated

from msgspec import Meta, field

from shohin.api.http.body import Fields
from shohin.api.http.generation import GenerationRequest
from shohin.api.http.settings import ServerSettings
from shohin.chat.tools.toolbox import Json
from shohin.errors import RequestError


class DialogueRequest(GenerationRequest, kw_only=True):
    tools: Annotated[list[Json], Meta(description="Functions that the model may call.")] = field(
        default_factory=list
    )
    tool_choice: Annotated[
        str | Json, Meta(description="none, auto or required; one function; or allowed_tools.")
    ] = "auto"
    parallel_tool_calls: Annotated[bool, Meta(description="Allow more than one call in a turn.")] = True
    chat_template_kwargs: Annotated[
        Json, Meta(description="Variables for the chat template, such as enable_thinking.")
    ] = field(default_factory=dict)

    def chat_options(self) -> Fields:
        """These fields, as `Engine.stream_chat` takes them."""
        names = "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"
        return {name: getattr(self, name) for name in names}


def check_counts(fields: Fields, history: str, settings: ServerSettings) -> None:
    for name, limit in ((history, settings.max_messages), ("tools", settings.max_tools)):
        if isinstance(items := fields.get(name), list) and len(items) > limit:
            raise RequestError(f"{name}: {len(items)} are more than {limit}", param=name)
