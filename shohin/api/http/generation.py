"""What the routes that generate have in common. Each is a `Generation` that knows its own JSON."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager
from statistics import fmean
from typing import ClassVar, Generic, TypeVar
from uuid import uuid4

import msgspec

from shohin.api.engine import Engine, Stream
from shohin.api.http.body import Fields, parse
from shohin.api.http.exchange import current_exchange
from shohin.api.http.foreign import LACKING, respell
from shohin.api.http.service import ModelName, Service
from shohin.errors import RequestError
from shohin.runtime.kv_policy import KvCacheLevel
from shohin.runtime.options import GenerationOptions
from shohin.runtime.results import GenerationMetrics

# Fields that cannot change an answer.
BOOKKEEPING = frozenset(
    {"metadata", "prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    | {"safety_identifier", "service_tier", "store", "user"}
)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class GenerationRequest(msgspec.Struct, kw_only=True):
    """The fields beside those of `GenerationOptions`, which reach the engine under their own names."""

    # Fields for features that the route lacks, each with the values that ask for nothing.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]]

    model: ModelName = ""
    stream: bool = False
    stream_options: StreamOptions | None = None


Request = TypeVar("Request", bound=GenerationRequest)


class Generation(ABC, Generic[Request]):
    """One request."""

    id_prefix: ClassVar[str]
    keep_alive: float | None = None  # seconds for which its model is to stay loaded afterwards

    def __init__(self, shape: type[Request], fields: Fields, service: Service) -> None:
        self.service = service
        # `spellings` has the request's own name for each option.
        self.request, self._given, self.spellings = _split(shape, fields, service)
        self.id = self.id_prefix + uuid4().hex
        self.created = int(time.time())
        self.entry = service.find(Engine, self.request.model)
        self.model = self.entry.name
        self.translate()
        defaults = dict(self.entry.offer.defaults)
        if self._given.get("ignore_eos"):  # the two clash, and a client answers only for what it sent
            defaults.pop("thinking_budget", None)
        if self._given.get("thinking_budget") is not None:
            defaults.pop("ignore_eos", None)
        with self._in_its_own_words():
            self.options = GenerationOptions.parse({**defaults, **self._given})

    @abstractmethod
    def translate(self) -> None:
        """Turn the route's own fields into generation options, with `set_option`."""

    @abstractmethod
    def streams(self, engine: Engine, options: Fields) -> Sequence[AbstractAsyncContextManager[Stream]]:
        """One for each prompt."""

    @abstractmethod
    async def collect(self, streams: Sequence[Stream]) -> msgspec.Struct: ...

    @abstractmethod
    async def relay(self, streams: Sequence[Stream]) -> bytes:
        """Write the events, except for the last ones, which are returned."""

    def set_option(self, name: str, value: object, spelling: str) -> None:
        if value is not None:
            self._given[name], self.spellings[name] = value, spelling

    def was_given(self, option: str) -> bool:
        return option in self._given

    @contextmanager
    def _in_its_own_words(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            error.param = self.spellings.get(error.param or "", error.param)
            raise

    async def respond(self) -> msgspec.Struct | bytes:
        """The whole reply, or the last bytes of a stream that has been written."""
        options = msgspec.structs.asdict(self.options) | {"request_id": current_exchange.get().request_id}
        options["when_full"] = "refuse"
        async with (
            self.service.borrow(Engine, self.entry, self.keep_alive) as engine,
            AsyncExitStack() as stack,
        ):
            # Every prompt is validated and admitted before a header is sent.
            with self._in_its_own_words():
                streams = [await stack.enter_async_context(each) for each in self.streams(engine, options)]
            return await (self.relay(streams) if self.request.stream else self.collect(streams))


def metrics_of(streams: Sequence[Stream]) -> GenerationMetrics:
    """Of several prompts, which run side by side."""
    all_metrics = [stream.metrics for stream in streams]
    return GenerationMetrics(
        tokens_per_second=sum(each.tokens_per_second for each in all_metrics),
        acceptance_rate=fmean(each.acceptance_rate for each in all_metrics),
        ttft_ms=min(each.ttft_ms for each in all_metrics),
        grammar_constrained=all_metrics[0].grammar_constrained,
        speculative_iterations=sum(each.speculative_iterations for each in all_metrics),
    )


def kv_precision_of(streams: Sequence[Stream]) -> KvCacheLevel:
    return max((stream.kv_precision for stream in streams), key=lambda level: level.ordinal)


def _split(shape: type[Request], fields: Fields, service: Service) -> tuple[Request, Fields, dict[str, str]]:
    """The route's own fields, the generation options, and the name under which each was given."""
    known = {*shape.__struct_fields__, *GenerationOptions.__struct_fields__, *BOOKKEEPING}
    fields, spellings = respell(fields, known)
    lacking = {name: harmless for name, harmless in LACKING.items() if name not in known}
    fields = service.sieve.keep(fields, known, lacking | dict(shape.unsupported))
    own = {name: fields.pop(name) for name in shape.__struct_fields__ if name in fields}
    return parse(shape, own), {name: fields[name] for name in fields.keys() - BOOKKEEPING}, spellings
