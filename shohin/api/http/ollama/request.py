"""Ollama's requests for text, and their fields in our terms."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from shohin.api.http.body import MAX_FIELDS, Fields
from shohin.api.http.foreign import Sieve
from shohin.api.http.generation import GenerationRequest
from shohin.api.http.service import ModelName
from shohin.chat.reasoning import Effort
from shohin.chat.tools.toolbox import Json
from shohin.errors import RequestError

KeepAlive = Annotated[
    float | Annotated[str, Meta(max_length=64)] | None,
    Meta(description="Unload the model once it has been idle for these seconds, or 5m. Negative: never."),
]

_DROPPED_BY_OLLAMA = ("mirostat", "tfs_z")  # it ignores them now, so its clients send them freely
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_AMOUNT = re.compile(rf"({_NUMBER})({'|'.join(_UNITS)})")
_DURATION = re.compile(rf"[-+]?(?:(?P<plain>{_NUMBER})|(?:{_AMOUNT.pattern})+)")


class ModelRequest(msgspec.Struct):
    model: ModelName = ""
    keep_alive: KeepAlive = None


class OllamaRequest(GenerationRequest, kw_only=True):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "n": (1,),
        "echo": (False,),
        "template": ("",),  # in Go's language
        "_debug_render_only": (False,),
    }

    stream: bool = True
    format: Annotated[Literal["", "json"] | Json, Meta(description="json, or a JSON Schema.")] = ""
    options: Annotated[Json, Meta(description="Such as temperature and num_predict.")] = msgspec.field(
        default_factory=dict
    )
    think: bool | Effort | None = None
    keep_alive: KeepAlive = None
    truncate: Annotated[bool, Meta(description="A prompt that does not fit is refused either way.")] = False
    shift: Annotated[bool, Meta(description="An answer ends with the context either way.")] = False

    @property
    def effort(self) -> Effort | None:
        if isinstance(self.think, bool):
            return None if self.think else "none"
        return self.think

    def chat_options(self) -> Fields:
        variables = {"enable_thinking": True} if self.think is True else {}
        return {"reasoning_effort": self.effort, "chat_template_kwargs": variables}


class OllamaChatRequest(OllamaRequest, kw_only=True):
    messages: Annotated[
        list[Json], Meta(description="If the last is the assistant's, it is continued. None loads the model.")
    ] = msgspec.field(default_factory=list)
    tools: list[Json] = msgspec.field(default_factory=list)


class OllamaGenerateRequest(OllamaRequest, kw_only=True):
    prompt: Annotated[str, Meta(description="The user's message. None loads the model.")] = ""
    system: str = ""
    suffix: Annotated[str, Meta(description="The text after the answer, which fills the gap.")] = ""
    raw: Annotated[bool, Meta(description="Continue the prompt as it is, with no template.")] = False
    images: list[str] = msgspec.field(default_factory=list)
    context: Annotated[list[int], Meta(description="That of an earlier reply, to go on from it.")] = (
        msgspec.field(default_factory=list)
    )


def with_options_lifted(fields: Fields, sieve: Sieve) -> Fields:
    """Each of the `options` as a field of the request, which is where other servers have them."""
    if not isinstance(options := fields.get("options"), dict):
        return fields
    if len(options) > MAX_FIELDS:
        raise RequestError(f"options: there are more than {MAX_FIELDS:,}", param="options")
    lifted = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in options.items()
        if value is not None
    }
    sieve.ignore([name for name in _DROPPED_BY_OLLAMA if lifted.pop(name, None) is not None])
    if lifted.get("num_predict") == -2:  # to the end of the context
        lifted["num_predict"] = -1
    return lifted | fields


def seconds_in(keep_alive: float | str | None) -> float | None:
    """Text is a duration as Go writes one, such as 1h30m, or a number."""
    if isinstance(keep_alive, str):
        if not (found := _DURATION.fullmatch(keep_alive)):
            message = f"keep_alive: {keep_alive!r} is not a duration such as 30s, 5m or 1h30m"
            raise RequestError(message, param="keep_alive")
        amounts = [(found["plain"], "s")] if found["plain"] else _AMOUNT.findall(keep_alive)
        size = sum(float(number) * _UNITS[unit] for number, unit in amounts)
        keep_alive = -size if keep_alive.startswith("-") else size
    return math.inf if keep_alive and keep_alive < 0 else keep_alive


def chat_message(sent: Mapping[str, Any]) -> Json:
    """A chat takes `images` as they are, and checks the rest."""
    names = {"thinking": "reasoning_content", "tool_name": "name"}
    return {names.get(key, key): value for key, value in sent.items()}
