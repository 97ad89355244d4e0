"""POST /v1/chat/completions."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta

from shohin.api.engine import Engine, Stream
from shohin.api.http.body import Fields
from shohin.api.http.choices import ChoiceGeneration
from shohin.api.http.dialogue import DialogueRequest, check_counts, new_call_id, template_variables
from shohin.api.http.service import Service
from shohin.api.http.shaping import Effort, OutputFormat, apply_effort, apply_format
from shohin.api.turn import Ending, Turn, TurnReader
from shohin.chat.tools.toolbox import Json, Toolbox
from shohin.runtime.results import IMPOSSIBLE_LOGPROB, Choice, Delta, TokenLogprob


class ChatRequest(DialogueRequest, kw_only=True):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(["audio", "moderation", "web_search_options"], ()),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }

    messages: Annotated[
        list[Json],
        Meta(min_length=1, description="Each has a role, and content that is text or a list of text parts."),
    ]
    max_completion_tokens: Annotated[
        Annotated[int, Meta(ge=0)] | None, Meta(description="Takes the place of max_tokens.")
    ] = None
    response_format: OutputFormat | None = None
    reasoning_effort: Annotated[Effort | None, Meta(description="Sets a thinking budget.")] = None


class Candidate(msgspec.Struct):
    token: str
    logprob: float
    bytes: list[int]


class ChosenToken(Candidate):
    top_logprobs: list[Candidate]


class ChatLogprobs(msgspec.Struct):
    content: list[ChosenToken]
    refusal: None = None


class CalledFunction(msgspec.Struct, omit_defaults=True):
    arguments: str
    name: str | None = None


class ToolCall(msgspec.Struct, omit_defaults=True):
    """In a stream, only a call's first delta has its id, type and name, since clients join repeats."""

    function: CalledFunction
    index: int | None = None
    id: str | None = None
    type: Literal["function"] | None = None


class ChatMessage(msgspec.Struct, omit_defaults=True):
    content: str | None
    role: Literal["assistant"] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # the same, for the clients that know this name
    tool_calls: list[ToolCall] = []


class ChatChoice(msgspec.Struct):
    index: int
    message: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: Ending
    stop_reason: str | None


class ChatChunkChoice(msgspec.Struct, omit_defaults=True):
    index: int
    delta: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: Ending | None
    stop_reason: str | None = None


class ChatGeneration(ChoiceGeneration[ChatRequest]):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, fields: Fields, service: Service) -> None:
        check_counts(fields, "messages", service.settings)
        super().__init__(ChatRequest, fields, service)
        request = self.request
        toolbox = Toolbox.parse(request.tools, request.tool_choice, parallel=request.parallel_tool_calls)
        self._turn = Turn(toolbox, service.call_format, self.options)
        self._readers: list[TurnReader] = []
        self._calls = [0] * self.options.n  # begun so far, in each choice

    def translate(self) -> None:
        self.set_option("max_tokens", self.request.max_completion_tokens, "max_completion_tokens")
        apply_format(self, self.request.response_format, "response_format")
        apply_effort(self, self.request.reasoning_effort, "reasoning_effort")

    def streams(self, engine: Engine, options: Fields) -> Sequence[AbstractAsyncContextManager[Stream]]:
        variables = template_variables(self.request, self.request.reasoning_effort)
        return [self._turn.open(engine, self.request.messages, variables, options)]

    def begin(self, streams: Sequence[Stream]) -> Sequence[ChatChunkChoice]:
        indices = range(self.options.n)
        self._readers = [self._turn.reader(self.service.engine, streams[0]) for _ in indices]
        # The SDK's accumulator needs to meet the choices in order, whichever of them speaks first.
        return [ChatChunkChoice(index, ChatMessage("", "assistant"), None, None) for index in indices]

    def reasoning_tokens(self) -> int:
        return sum(reader.splitter.reasoning_tokens for reader in self._readers)

    def whole_choice(self, index: int, choice: Choice) -> ChatChoice:
        message = self._read(index, choice)
        message.role = "assistant"
        for call in message.tool_calls:
            call.index, message.content = None, message.content or None
        ending = self._readers[index].ending or choice.finish_reason
        return ChatChoice(index, message, _logprobs(choice.logprobs), ending, choice.stop_reason)

    def chunk_choice(self, index: int, delta: Delta) -> ChatChunkChoice | None:
        said, ending = self._read(index, delta), self._readers[index].ending
        if said.content or said.reasoning or said.tool_calls or delta.logprobs or ending:
            return ChatChunkChoice(index, said, _logprobs(delta.logprobs), ending, delta.stop_reason)
        return None

    def _read(self, index: int, delta: Delta | Choice) -> ChatMessage:
        content, thought = "", None
        calls: list[ToolCall] = []
        for kind, text in self._readers[index].feed(delta):
            if kind == "content":
                content += text
            elif kind == "reasoning":
                thought = text
            elif kind == "name":
                calls.append(
                    ToolCall(CalledFunction("", text), self._calls[index], new_call_id(), "function")
                )
                self._calls[index] += 1
            elif calls:
                calls[-1].function.arguments += text
            else:
                calls.append(ToolCall(CalledFunction(text), self._calls[index] - 1))
        return ChatMessage(content, None, thought, thought, calls)


def _logprobs(scored: Sequence[TokenLogprob] | None) -> ChatLogprobs | None:
    if scored is None:
        return None
    return ChatLogprobs(
        [ChosenToken(*_entry(token), [Candidate(*_entry(other)) for other in token.top]) for token in scored]
    )


def _entry(token: TokenLogprob) -> tuple[str, float, list[int]]:
    return token.text, IMPOSSIBLE_LOGPROB if token.logprob is None else token.logprob, list(token.bytes)
