"""Ollama's replies to a request for text. A whole reply is shaped as a stream's last line is."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

import msgspec

from shohin.runtime.results import IMPOSSIBLE_LOGPROB, Delta, TokenLogprob, ToolCall

DoneReason = Literal["stop", "length", "load", "unload"]


class OllamaLogprob(msgspec.Struct, omit_defaults=True):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: "list[OllamaLogprob]" = []


class OllamaFunction(msgspec.Struct):
    index: int
    name: str
    arguments: msgspec.Raw


class OllamaCall(msgspec.Struct):
    id: str
    function: OllamaFunction


class OllamaMessage(msgspec.Struct, omit_defaults=True):
    role: Literal["assistant"]
    content: str
    thinking: str = ""
    tool_calls: list[OllamaCall] = []


class OllamaReply(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Durations are in nanoseconds."""

    model: str
    created_at: datetime
    message: OllamaMessage | None = None  # of /api/chat
    response: str | None = None  # of /api/generate, as are the next two
    thinking: str = ""
    context: list[int] = []
    logprobs: list[msgspec.Raw] = []  # each is an OllamaLogprob
    done: bool
    done_reason: DoneReason | None = None
    total_duration: int | None = None
    load_duration: int | None = None
    prompt_eval_count: int | None = None
    prompt_eval_duration: int | None = None
    eval_count: int | None = None
    eval_duration: int | None = None


@dataclass
class Said:
    """Some of an answer."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[OllamaCall] = field(default_factory=list)
    logprobs: list[msgspec.Raw] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(self.texts) or any(self.thoughts) or bool(self.calls or self.logprobs)


class Listener:
    """Gathers deltas. This protocol has calls only whole, so one is held back until it has ended."""

    def __init__(self) -> None:
        self.done_reason: DoneReason = "stop"
        self._said = Said()
        self._call: list[ToolCall] = []  # its pieces

    def add(self, delta: Delta) -> None:
        self._said.texts.append(delta.text)
        self._said.thoughts.append(delta.reasoning)
        # Encoding each as it comes spares the event loop a long reply's all at once.
        self._said.logprobs += (
            msgspec.Raw(msgspec.json.encode(_scored(each))) for each in delta.logprobs or ()
        )
        for piece in delta.tool_calls:
            if self._call and piece.index != self._call[0].index:
                self._end_call()
            self._call.append(piece)
        if delta.finish_reason == "length":
            self.done_reason = "length"
        if self._call and delta.finish_reason:
            self._end_call()

    def take(self) -> Said:
        said, self._said = self._said, Said()
        return said

    def _end_call(self) -> None:
        pieces, self._call = self._call, []
        with suppress(msgspec.DecodeError):  # one that was cut off is left out
            arguments = msgspec.json.format("".join(each.arguments_json for each in pieces), indent=-1)
            function = OllamaFunction(pieces[0].index, pieces[0].name, msgspec.Raw(arguments))
            self._said.calls.append(OllamaCall(pieces[0].id, function))


def nanoseconds(seconds: float) -> int:
    return max(1, int(seconds * 1e9))  # clients divide by it


def _scored(token: TokenLogprob) -> OllamaLogprob:
    logprob = IMPOSSIBLE_LOGPROB if token.logprob is None else token.logprob
    return OllamaLogprob(token.text, logprob, list(token.bytes), [_scored(each) for each in token.top])
