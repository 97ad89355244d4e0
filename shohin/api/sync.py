"""The engine and the encoder for code that has no event loop, or must not wait on its own."""

import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Generic, Self, TypeVar, cast, overload

from prometheus_client import CollectorRegistry

from shohin.api.encoder import Embeddings, Encoder, Ranking
from shohin.api.engine import Engine, MapInput, Messages, in_order
from shohin.api.portal import Portal
from shohin.api.stream import Stream, SyncStream
from shohin.errors import EngineError
from shohin.models.encoder import Task
from shohin.runtime.language import Language
from shohin.runtime.results import Delta, Result, WorkloadStats
from shohin.runtime.typed import Value

__all__ = ["SyncEncoder", "SyncEngine", "SyncStream"]

Inner = TypeVar("Inner", Engine, Encoder)


class Streaming:
    """A request that `with` gives as a `SyncStream`, and that `for` reads delta by delta.

    Either validates and admits it. Leaving the block or the loop cancels it.
    """

    def __init__(self, block: AbstractContextManager[SyncStream]) -> None:
        self._block = block

    def __enter__(self) -> SyncStream:
        return self._block.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._block.__exit__(*exception)

    def __iter__(self) -> Iterator[Delta]:
        with self as stream:
            yield from stream


class _Blocking(Generic[Inner]):
    """The life of a model that runs on a loop of its own."""

    def __init__(self, make: Callable[[], Inner]) -> None:
        """Each opening gets a new one, since one whose loading was interrupted may still be closing."""
        self._make: Callable[[], Inner] = make
        self._portal: Portal[Inner] | None = None
        self._is_closed = False
        self._changing = threading.RLock()

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def open(self) -> Self:
        """Load the model, unless it is loaded. The first call does so too."""
        with self._changing:
            self._is_closed = False
            self._opened()
        return self

    def close(self) -> None:
        """End any open request, and release the model. Dropping the object does so too, as does exiting."""
        with self._changing:
            portal, self._portal, self._is_closed = self._portal, None, True
        if portal is not None:  # outside the lock, which a caller's constraint may want as its step ends
            portal.close()

    @property
    def model_name(self) -> str:
        return self._opened().held.model_name

    @property
    def context_length(self) -> int:
        return self._opened().held.context_length

    @property
    def metrics_registry(self) -> CollectorRegistry:
        return self._opened().held.metrics_registry

    def _call(self, method: Callable[..., Awaitable[Value]], /, *arguments: Any, **options: Any) -> Value:
        portal = self._opened()
        return portal.call(partial(method, portal.held, *arguments, **options))

    def _opened(self) -> Portal[Inner]:
        with self._changing:
            if self._is_closed:
                raise EngineError("the engine is closed")
            if self._portal is None:
                self._portal = Portal(self._make())
                weakref.finalize(self, self._portal.dismiss)
            return self._portal


class SyncEngine(_Blocking[Engine]):
    """`Engine` with calls that block. It takes the same arguments, and any number of threads may use it.

    `with` loads the model and releases it. Without that, the first call loads it, and `close` releases it.
    KeyboardInterrupt cancels the request that was being waited for, and the engine goes on.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **arguments: Any) -> None:
        super().__init__(partial(Engine, model, **arguments))
        self.settings = self._make().settings

    @property
    def healthy(self) -> bool:
        """Whether the model is loaded and all the engine's actors are alive."""
        return (portal := self._portal) is not None and portal.held.healthy

    @property
    def language(self) -> Language:
        """The tokenizer and template, for the command line. Not a stable interface."""
        return self._opened().held.language

    def workload_stats(self) -> WorkloadStats:
        portal = self._opened()
        return portal.read(portal.held.workload_stats)

    def chat(self, messages: Messages, **options: Any) -> Result:
        return self._call(Engine.chat, messages, **options)

    def complete(self, prompt: str | Sequence[int], **options: Any) -> Result:
        return self._call(Engine.complete, prompt, **options)

    def chat_as(self, kind: type[Value], messages: Messages, **options: Any) -> Value:
        return cast(Value, self._call(Engine.chat_as, kind, messages, **options))

    def complete_as(self, kind: type[Value], prompt: str | Sequence[int], **options: Any) -> Value:
        return cast(Value, self._call(Engine.complete_as, kind, prompt, **options))

    def tokenize_chat(self, messages: Messages, **options: Any) -> list[int]:
        return self._opened().held.tokenize_chat(messages, **options)

    def stream_chat(self, messages: Messages, **options: Any) -> Streaming:
        return Streaming(self._stream(lambda engine: engine.stream_chat(messages, **options)))

    def stream_complete(self, prompt: str | Sequence[int], **options: Any) -> Streaming:
        return Streaming(self._stream(lambda engine: engine.stream_complete(prompt, **options)))

    @overload
    def map(
        self, inputs: Iterable[MapInput], **options: Any
    ) -> Generator[Result | Exception, None, None]: ...

    @overload
    def map(
        self, inputs: Iterable[MapInput], kind: type[Value], **options: Any
    ) -> Generator[Value | Exception, None, None]: ...

    def map(
        self, inputs: Iterable[MapInput], kind: type | None = None, **options: Any
    ) -> Generator[Any, None, None]:
        """As `Engine.map`, but a generator. Closing or dropping it cancels what is under way."""
        portal = self._opened()
        yield from in_order(portal.held, inputs, kind, **options).blocking(portal, inputs)

    @contextmanager
    def _stream(self, begin: Callable[[Engine], AbstractAsyncContextManager[Stream]]) -> Iterator[SyncStream]:
        portal = self._opened()
        with portal.enter(begin(portal.held)) as stream:
            yield SyncStream(stream, portal)


class SyncEncoder(_Blocking[Encoder]):
    """`Encoder` with calls that block, as `SyncEngine` is to `Engine`."""

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        super().__init__(partial(Encoder, model, **arguments))
        self.settings = self._make().settings

    @property
    def task(self) -> Task:
        return self._opened().held.task

    @property
    def dimensions(self) -> int:
        return self._opened().held.dimensions

    def describe(self) -> dict[str, Any]:
        return self._opened().held.describe()

    def embed(self, inputs: str | Iterable[str | Sequence[int]], **options: Any) -> Embeddings:
        return self._call(Encoder.embed, inputs, **options)

    def rerank(self, query: str, documents: Iterable[str], **options: Any) -> Ranking:
        return self._call(Encoder.rerank, query, documents, **options)
