"""POST /v1/chat/completions."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta

from shohin.api.engine import Engine, Stream
from shohin.api.http.body import Fields
from shohin.api.http.choices import ChoiceGeneration
from shohin.api.http.dialogue import DialogueRequest, check_counts
from shohin.api.http.service import Service
from shohin.api.http.shaping import OutputFormat, apply_effort, apply_format
from shohin.chat.options import Verbosity
from shohin.chat.reasoning import Effort
from shohin.chat.tools.toolbox import Json
from shohin.errors import RequestError
from shohin.runtime.results import IMPOSSIBLE_LOGPROB, Choice, Delta, FinishReason, TokenLogprob, ToolCall


class ChatRequest(DialogueRequest, kw_only=True):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(["audio", "moderation", "web_search_options"], ()),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
    }

    messages: Annotated[
        list[Json],
        Meta(min_length=1, description="Each has a role, and content that is text or a list of parts."),
    ]
    max_completion_tokens: Annotated[
        Annotated[int, Meta(ge=0)] | None, Meta(description="Takes the place of max_tokens.")
    ] = None
    response_format: OutputFormat | None = None
    reasoning_effort: Annotated[Effort | None, Meta(description="Sets a thinking budget.")] = None
    verbosity: Annotated[Verbosity | None, Meta(description="Asks for shorter or longer answers.")] = None
    continue_final_message: Annotated[
        bool, Meta(description="Go on with the last message, which is the assistant's.")
    ] = False
    add_generation_prompt: Annotated[
        bool, Meta(description="False only beside continue_final_message, where vLLM asks for it.")
    ] = True

    def chat_options(self) -> Fields:
        if not (self.add_generation_prompt or self.continue_final_message):
            problem = "it can be false only with continue_final_message"
            raise RequestError(f"add_generation_prompt: {problem}", param="add_generation_prompt")
        own = {
            "reasoning_effort": self.reasoning_effort,
            "verbosity": self.verbosity,
            "continue_final_message": self.continue_final_message,
        }
        return super().chat_options() | own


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


class ChatCall(msgspec.Struct, omit_defaults=True):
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
    tool_calls: list[ChatCall] = []


class ChatChoice(msgspec.Struct):
    index: int
    message: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason
    stop_reason: str | None


class ChatChunkChoice(msgspec.Struct, omit_defaults=True):
    index: int
    delta: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None
    stop_reason: str | None = None


class ChatGeneration(ChoiceGeneration[ChatRequest]):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, fields: Fields, service: Service) -> None:
        check_counts(fields, "messages", service.settings)
        super().__init__(ChatRequest, fields, service)
        self._calls = [0] * self.options.n  # begun so far, in each choice

    def translate(self) -> None:
        self.set_option("max_tokens", self.request.max_completion_tokens, "max_completion_tokens")
        apply_format(self, self.request.response_format, "response_format")
        apply_effort(self, self.request.reasoning_effort, "reasoning_effort")

    def streams(self, engine: Engine, options: Fields) -> Sequence[AbstractAsyncContextManager[Stream]]:
        return [engine.stream_chat(self.request.messages, **self.request.chat_options(), **options)]

    def begin(self, streams: Sequence[Stream]) -> Sequence[ChatChunkChoice]:
        # The SDK's accumulator needs to meet the choices in order, whichever of them speaks first.
        opening = ChatMessage("", "assistant")
        return [ChatChunkChoice(index, opening, None, None) for index in range(self.options.n)]

    def whole_choice(self, index: int, choice: Choice, logprobs: ChatLogprobs | None) -> ChatChoice:
        calls = [
            ChatCall(CalledFunction(call.arguments_json, call.name), None, call.id, "function")
            for call in choice.tool_calls
        ]
        thought = choice.reasoning or None
        message = ChatMessage(choice.text or (None if calls else ""), "assistant", thought, thought, calls)
        return ChatChoice(index, message, logprobs, choice.finish_reason, choice.stop_reason)

    def chunk_choice(self, index: int, delta: Delta, logprobs: ChatLogprobs | None) -> ChatChunkChoice | None:
        thought, ending = delta.reasoning or None, delta.finish_reason
        if not (delta.text or thought or delta.tool_calls or delta.logprobs or ending):
            return None
        said = ChatMessage(delta.text, None, thought, thought)
        for call in delta.tool_calls:
            said.tool_calls.append(self._piece(index, call))
        return ChatChunkChoice(index, said, logprobs, ending, delta.stop_reason)

    def _piece(self, index: int, call: ToolCall) -> ChatCall:
        if call.index < self._calls[index]:
            return ChatCall(CalledFunction(call.arguments_json), call.index)
        self._calls[index] += 1
        return ChatCall(CalledFunction(call.arguments_json, call.name), call.index, call.id, "function")

    def logprobs(self, index: int, scored: Sequence[TokenLogprob]) -> ChatLogprobs:
        return ChatLogprobs(
            [ChosenToken(*_entry(each), [Candidate(*_entry(other)) for other in each.top]) for each in scored]
        )


def _entry(token: TokenLogprob) -> tuple[str, float, list[int]]:
    return token.text, IMPOSSIBLE_LOGPROB if token.logprob is None else token.logprob, list(token.bytes)
