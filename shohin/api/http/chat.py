"""POST /v1/chat/completions."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from shohin.api.engine import Engine, Stream
from shohin.api.http.body import Fields
from shohin.api.http.generation import Generation, GenerationRequest
from shohin.api.http.service import Service
from shohin.errors import RequestError
from shohin.runtime.results import IMPOSSIBLE_LOGPROB, Choice, Delta, FinishReason, TokenLogprob


class ChatRequest(GenerationRequest, kw_only=True):
    messages: Annotated[
        list[dict[str, Any]],
        Meta(min_length=1, description="Each has a role, and content that is text or a list of text parts."),
    ]
    max_completion_tokens: Annotated[
        Annotated[int, Meta(ge=0)] | None, Meta(description="Takes the place of max_tokens.")
    ] = None


class Candidate(msgspec.Struct):
    token: str
    logprob: float
    bytes: list[int]


class ChosenToken(Candidate):
    top_logprobs: list[Candidate]


class ChatLogprobs(msgspec.Struct):
    content: list[ChosenToken]
    refusal: None = None


class ChatMessage(msgspec.Struct, omit_defaults=True):
    content: str
    role: Literal["assistant"] | None = None


class ChatChoice(msgspec.Struct):
    index: int
    message: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason


class ChatChunkChoice(msgspec.Struct):
    index: int
    delta: ChatMessage
    logprobs: ChatLogprobs | None = None
    finish_reason: FinishReason | None = None


class ChatGeneration(Generation[ChatRequest]):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, fields: Fields, service: Service) -> None:
        limit = service.settings.max_messages
        if isinstance(messages := fields.get("messages"), list) and len(messages) > limit:
            raise RequestError(f"messages: {len(messages)} are more than {limit}", param="messages")
        super().__init__(ChatRequest, fields, service)

    def renamed_options(self) -> Mapping[str, object]:
        ceiling = self.request.max_completion_tokens
        return {} if ceiling is None else {"max_tokens": ceiling}

    def streams(self, engine: Engine, options: Fields) -> Sequence[AbstractAsyncContextManager[Stream]]:
        return [engine.stream_chat(self.request.messages, **options)]

    def whole_choice(self, index: int, choice: Choice) -> ChatChoice:
        message = ChatMessage(choice.text, "assistant")
        return ChatChoice(index, message, _logprobs(choice.logprobs), choice.finish_reason)

    def opening_choices(self) -> Sequence[ChatChunkChoice]:
        # The SDK's accumulator needs to meet the choices in order, whichever of them speaks first.
        return [ChatChunkChoice(index, ChatMessage("", "assistant")) for index in range(self.options.n)]

    def chunk_choice(self, index: int, delta: Delta) -> ChatChunkChoice:
        return ChatChunkChoice(index, ChatMessage(delta.text), _logprobs(delta.logprobs), delta.finish_reason)


def _logprobs(scored: Sequence[TokenLogprob] | None) -> ChatLogprobs | None:
    if scored is None:
        return None
    return ChatLogprobs(
        [ChosenToken(*_entry(token), [Candidate(*_entry(other)) for other in token.top]) for token in scored]
    )


def _entry(token: TokenLogprob) -> tuple[str, float, list[int]]:
    return token.text, IMPOSSIBLE_LOGPROB if token.logprob is None else token.logprob, list(token.bytes)
