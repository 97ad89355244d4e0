"""What the chat and completion routes have in common. Each is a `Generation` that knows its own JSON."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar
from uuid import uuid4

import anyio
import msgspec
from msgspec import Meta

from shohin.api.engine import Engine, Stream
from shohin.api.http.body import Fields, parse
from shohin.api.http.events import DONE, event, open_event_stream
from shohin.api.http.exchange import current_exchange
from shohin.api.http.service import Service
from shohin.errors import RequestError
from shohin.runtime.options import GenerationOptions
from shohin.runtime.results import Choice, Delta, Usage

# Fields that cannot change an answer.
BOOKKEEPING = frozenset(
    {"metadata", "parallel_tool_calls", "prediction", "prompt_cache_key", "prompt_cache_options"}
    | {"prompt_cache_retention", "safety_identifier", "service_tier", "store", "user"}
)
# Fields for features that the server lacks, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "best_of": (1,),
    "chat_template_kwargs": ({},),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "verbosity": ("medium",),
    "web_search_options": (),
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class GenerationRequest(msgspec.Struct, kw_only=True):
    """The fields beside those of `GenerationOptions`, which reach the engine under their own names."""

    model: Annotated[str, Meta(description="Any name: the server has one model, which the reply names.")] = ""
    stream: bool = False
    stream_options: StreamOptions | None = None


class PromptTokensDetails(msgspec.Struct):
    cached_tokens: int


class TokenUsage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails

    @classmethod
    def total(cls, usages: Sequence[Usage]) -> Self:
        prompt = sum(usage.prompt_tokens for usage in usages)
        completion = sum(usage.completion_tokens for usage in usages)
        cached = sum(usage.cached_tokens for usage in usages)
        return cls(prompt, completion, prompt + completion, PromptTokensDetails(cached))


WireChoice = TypeVar("WireChoice")
Request = TypeVar("Request", bound=GenerationRequest)


class Reply(msgspec.Struct, Generic[WireChoice], omit_defaults=True):
    """A whole answer, or one event of a stream."""

    id: str
    object: str
    created: int
    model: str
    choices: list[WireChoice]
    usage: TokenUsage | None = None


class Generation(ABC, Generic[Request]):
    """One request. Choice `i` of prompt `p` has the index `p * n + i`."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, shape: type[Request], fields: Fields, service: Service) -> None:
        self.request, options = _split(shape, fields)
        self.options = GenerationOptions.parse({**service.defaults, **options, **self.renamed_options()})
        self._service = service
        self._id = f"{self.id_prefix}-{uuid4().hex}"
        self._created = int(time.time())
        self._model = service.engine.model_name

    @abstractmethod
    def renamed_options(self) -> Mapping[str, object]:
        """The generation options that this route spells in its own way."""

    @abstractmethod
    def streams(self, engine: Engine, options: Fields) -> Sequence[AbstractAsyncContextManager[Stream]]:
        """One for each prompt."""

    @abstractmethod
    def whole_choice(self, index: int, choice: Choice) -> msgspec.Struct: ...

    @abstractmethod
    def chunk_choice(self, index: int, delta: Delta) -> msgspec.Struct: ...

    def opening_choices(self) -> Sequence[msgspec.Struct]:
        """What a stream says before its first delta."""
        return ()

    async def respond(self) -> Reply[Any] | bytes:
        """The whole reply, or the last bytes of a stream that has been written."""
        options = msgspec.structs.asdict(self.options) | {"request_id": current_exchange.get().request_id}
        with self._service.admit() as engine:
            async with AsyncExitStack() as stack:
                # Every prompt is validated and admitted before a header is sent.
                streams = [await stack.enter_async_context(each) for each in self.streams(engine, options)]
                return await (self._relay(streams) if self.request.stream else self._collect(streams))

    async def _collect(self, streams: Sequence[Stream]) -> Reply[Any]:
        choices: dict[int, msgspec.Struct] = {}

        async def collect(stream: Stream, first_index: int) -> None:
            for index, choice in enumerate((await stream.result()).choices, first_index):
                choices[index] = self.whole_choice(index, choice)

        await self._for_each(streams, collect)
        usage = TokenUsage.total([stream.usage for stream in streams])
        ordered = [choices[index] for index in sorted(choices)]
        return Reply(self._id, self.whole_object, self._created, self._model, ordered, usage)

    async def _relay(self, streams: Sequence[Stream]) -> bytes:
        unsent = [self._chunk([choice]) for choice in self.opening_choices()]

        async def relay(stream: Stream, first_index: int) -> None:
            while deltas := await stream.receive():  # all that are waiting, which share one write
                for delta in deltas:
                    if delta.text or delta.logprobs or delta.finish_reason:
                        unsent.append(self._chunk([self.chunk_choice(first_index + delta.index, delta)]))
                if data := b"".join(unsent):
                    unsent.clear()
                    await write(data)

        async with open_event_stream(self._service.settings.keep_alive) as write:
            await self._for_each(streams, relay)
        if self.request.stream_options and self.request.stream_options.include_usage:
            return self._chunk([], TokenUsage.total([stream.usage for stream in streams])) + DONE
        return DONE

    async def _for_each(
        self, streams: Sequence[Stream], read: Callable[[Stream, int], Coroutine[Any, Any, None]]
    ) -> None:
        async with anyio.create_task_group() as tasks:
            for position, stream in enumerate(streams):
                tasks.start_soon(read, stream, position * self.options.n)

    def _chunk(self, choices: list[msgspec.Struct], usage: TokenUsage | None = None) -> bytes:
        return event(Reply(self._id, self.chunk_object, self._created, self._model, choices, usage))


def _split(shape: type[Request], fields: Fields) -> tuple[Request, Fields]:
    """Sort the fields into the route's own and the generation options, and refuse any other by name."""
    own, options = {}, {}
    for name, value in fields.items():
        if name in shape.__struct_fields__:
            own[name] = value
        elif name in GenerationOptions.__struct_fields__:
            options[name] = value
        elif name in UNSUPPORTED:
            if value not in UNSUPPORTED[name]:
                message = f"{name}: this server does not support it"
                raise RequestError(message, param=name, code="unsupported_parameter")
        elif name not in BOOKKEEPING:
            name = name[:100]
            nearest = get_close_matches(name, shape.__struct_fields__ + GenerationOptions.__struct_fields__)
            hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
            raise RequestError(f"unknown field {name!r}{hint}", param=name, code="unknown_parameter")
    return parse(shape, own), options
