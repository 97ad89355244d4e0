"""Replies that are lists of choices, as those of the chat and completion routes are."""

from abc import abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

import anyio
import msgspec
from msgspec.structs import astuple

from shohin.api.engine import Stream
from shohin.api.http.events import DONE, event, open_event_stream
from shohin.api.http.generation import Generation, Request, kv_precision_of, metrics_of
from shohin.runtime.kv_policy import KvCacheLevel
from shohin.runtime.results import Choice, Delta, GenerationMetrics, TokenLogprob, Usage

WireChoice = TypeVar("WireChoice")

_SLICE = 512  # log-probabilities, which take about a millisecond


class PromptTokensDetails(msgspec.Struct):
    cached_tokens: int


class CompletionTokensDetails(msgspec.Struct):
    reasoning_tokens: int


class TokenUsage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails

    @classmethod
    def total(cls, usages: Sequence[Usage]) -> Self:
        prompt = sum(usage.prompt_tokens for usage in usages)
        completion = sum(usage.completion_tokens for usage in usages)
        cached = PromptTokensDetails(sum(usage.cached_tokens for usage in usages))
        thought = CompletionTokensDetails(sum(usage.reasoning_tokens for usage in usages))
        return cls(prompt, completion, prompt + completion, cached, thought)


class Reply(msgspec.Struct, Generic[WireChoice], omit_defaults=True):
    """A whole answer, or one event of a stream."""

    id: str
    object: str
    created: int
    model: str
    choices: list[WireChoice]
    usage: TokenUsage | None = None
    shohin_metrics: GenerationMetrics | None = None
    kv_precision: KvCacheLevel | None = None


class ChoiceGeneration(Generation[Request]):
    """Choice `i` of prompt `p` has the index `p * n + i`."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    @abstractmethod
    def whole_choice(self, index: int, choice: Choice, logprobs: Any) -> msgspec.Struct: ...

    @abstractmethod
    def chunk_choice(self, index: int, delta: Delta, logprobs: Any) -> msgspec.Struct | None:
        """None if the delta gives nothing to say yet."""

    @abstractmethod
    def logprobs(self, index: int, scored: Sequence[TokenLogprob]) -> msgspec.Struct:
        """For the choice's next tokens. Each list in it has an item for each of them."""

    def begin(self, streams: Sequence[Stream]) -> Sequence[msgspec.Struct]:
        """Get ready to read, and give the choices that a stream sends before its first delta."""
        return ()

    async def collect(self, streams: Sequence[Stream]) -> Reply[Any]:
        self.begin(streams)
        choices: dict[int, msgspec.Struct] = {}

        async def collect(stream: Stream, first_index: int) -> None:
            for index, choice in enumerate((await stream.result()).choices, first_index):
                choices[index] = self.whole_choice(
                    index, choice, await self._logprobs(index, choice.logprobs)
                )

        await self._for_each(streams, collect)
        ordered = [choices[index] for index in sorted(choices)]
        return self._last(self.whole_object, ordered, streams, with_usage=True)

    async def relay(self, streams: Sequence[Stream]) -> bytes:
        unsent = [self._chunk(choice) for choice in self.begin(streams)]
        unfinished = len(streams) * self.options.n
        with_usage = bool(self.request.stream_options and self.request.stream_options.include_usage)

        async def relay(stream: Stream, first_index: int) -> None:
            nonlocal unfinished
            while deltas := await stream.receive():  # all that are waiting, which share one write
                for delta in deltas:
                    index = first_index + delta.index
                    choice = self.chunk_choice(index, delta, await self._logprobs(index, delta.logprobs))
                    unfinished -= delta.finish_reason is not None
                    if choice and (unfinished or with_usage):
                        unsent.append(self._chunk(choice))
                    elif choice:
                        unsent.append(event(self._last(self.chunk_object, [choice], streams, with_usage)))
                if data := b"".join(unsent):
                    unsent.clear()
                    await write(data)

        async with open_event_stream(self.service.settings.keep_alive) as write:
            await self._for_each(streams, relay)
        return event(self._last(self.chunk_object, [], streams, with_usage)) + DONE if with_usage else DONE

    async def _logprobs(self, index: int, scored: Sequence[TokenLogprob] | None) -> msgspec.Struct | None:
        """Many take seconds, so they become JSON a slice at a time. A thread would only fight for the GIL."""
        if scored is None or len(scored) <= 1:
            return None if scored is None else self.logprobs(index, scored)
        whole, step = self.logprobs(index, ()), _SLICE // (2 + self.options.top_logprobs)
        for start in range(0, len(scored), step):
            async with self.service.encoding:
                part = self.logprobs(index, scored[start : start + step])
                for joined, items in zip(astuple(whole), astuple(part), strict=True):
                    if items:
                        joined.append(msgspec.Raw(msgspec.json.encode(items)[1:-1]))
        return whole

    async def _for_each(
        self, streams: Sequence[Stream], read: Callable[[Stream, int], Coroutine[Any, Any, None]]
    ) -> None:
        async with anyio.create_task_group() as tasks:
            for position, stream in enumerate(streams):
                tasks.start_soon(read, stream, position * self.options.n)

    def _chunk(self, choice: msgspec.Struct) -> bytes:
        return event(Reply(self.id, self.chunk_object, self.created, self.model, [choice]))

    def _last(self, kind: str, choices: list[Any], streams: Sequence[Stream], with_usage: bool) -> Reply[Any]:
        reply = Reply(self.id, kind, self.created, self.model, choices)
        reply.shohin_metrics, reply.kv_precision = metrics_of(streams), kv_precision_of(streams)
        if with_usage:
            reply.usage = TokenUsage.total([stream.usage for stream in streams])
        return reply
