"""POST /v1/completions."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from shohin.api.engine import Engine, Stream
from shohin.api.http.body import Fields
from shohin.api.http.choices import ChoiceGeneration
from shohin.api.http.generation import GenerationRequest
from shohin.api.http.offsets import TextOffsets
from shohin.api.http.service import Service
from shohin.api.http.shaping import OutputFormat, apply_format
from shohin.errors import RequestError
from shohin.runtime.results import Choice, Delta, FinishReason, TokenLogprob

MAX_CHOICES = 128


class CompletionRequest(GenerationRequest, kw_only=True):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"best_of": (1,)}

    prompt: Annotated[
        str | Annotated[list[int | str | list[int]], Meta(min_length=1)],
        Meta(description="Text or token ids, or a list of several such prompts."),
    ]
    suffix: Annotated[str, Meta(description="The text after the answer, which fills the gap.")] = ""
    logprobs: Annotated[
        Annotated[int, Meta(ge=0, le=20)] | None,
        Meta(description="Report each token's log-probability, and this many likeliest tokens."),
    ] = None
    response_format: OutputFormat | None = None


class CompletionLogprobs(msgspec.Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float | None] | None]
    text_offset: list[int]


class CompletionChoice(msgspec.Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None
    stop_reason: str | None


class CompletionGeneration(ChoiceGeneration[CompletionRequest]):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, fields: Fields, service: Service) -> None:
        super().__init__(CompletionRequest, fields, service)
        self._prompts: Sequence[Any] = ()
        self._offsets: dict[int, TextOffsets] = {}

    def translate(self) -> None:
        apply_format(self, self.request.response_format, "response_format")
        if self.request.logprobs is not None:
            self.set_option("logprobs", True, "logprobs")
            self.set_option("top_logprobs", self.request.logprobs, "logprobs")

    def streams(self, engine: Engine, options: Fields) -> Sequence[AbstractAsyncContextManager[Stream]]:
        prompt = self.request.prompt
        kinds = {str} if isinstance(prompt, str) else set(map(type, prompt))
        if len(kinds) > 1:
            raise RequestError("prompt: a list must hold items of one kind", param="prompt")
        prompts: Sequence[Any] = [prompt] if isinstance(prompt, str) or kinds == {int} else prompt
        if len(prompts) * self.options.n > MAX_CHOICES:
            message = f"prompt: {len(prompts)} prompts times n make more than {MAX_CHOICES} choices"
            raise RequestError(message, param="prompt")
        self._prompts, self._language = prompts, engine.language
        first = {**options, "suffix": self.request.suffix or None}
        later = first | {"when_full": "join"}  # a request takes one place in the queue
        return [
            engine.stream_complete(each, **(later if index else first)) for index, each in enumerate(prompts)
        ]

    def begin(self, streams: Sequence[Stream]) -> Sequence[msgspec.Struct]:
        self._streams = streams
        return ()

    def whole_choice(
        self, index: int, choice: Choice | Delta, logprobs: CompletionLogprobs | None
    ) -> CompletionChoice:
        return CompletionChoice(index, choice.text, logprobs, choice.finish_reason, choice.stop_reason)

    def chunk_choice(
        self, index: int, delta: Delta, logprobs: CompletionLogprobs | None
    ) -> CompletionChoice | None:
        says_something = delta.text or delta.logprobs or delta.finish_reason
        return self.whole_choice(index, delta, logprobs) if says_something else None

    def logprobs(self, index: int, scored: Sequence[TokenLogprob]) -> CompletionLogprobs:
        return CompletionLogprobs(
            [_name(token) for token in scored],
            [token.logprob for token in scored],
            [
                None if token.logprob is None else {_name(each): each.logprob for each in (*token.top, token)}
                for token in scored
            ],
            [self._offsets_of(index).advance(token.token) for token in scored],
        )

    def _offsets_of(self, index: int) -> TextOffsets:
        if index not in self._offsets:
            language, n = self._language, self.options.n
            position = index // n
            prompt = self._prompts[position]
            text = prompt if isinstance(prompt, str) else language.detokenize(prompt)
            echoed = len(self._streams[position].prompt_tokens) if self.options.echo else 0
            self._offsets |= {position * n + i: TextOffsets(language, text, echoed) for i in range(n)}
        return self._offsets[index]


def _name(token: TokenLogprob) -> str:
    """Part of a character is spelt out, since tokens are the keys of an object and must not collide."""
    try:
        return token.bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)
