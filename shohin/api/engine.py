"""A model, served to any number of concurrent callers on asyncio or trio."""

import os
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, Self, overload
from uuid import UUID

from prometheus_client import CollectorRegistry
from structlog.contextvars import get_contextvars

from shohin.actors.device import Device
from shohin.actors.supervisor import Supervisor, open_supervisor
from shohin.actors.worker import run_apart
from shohin.api.ordered import InOrder
from shohin.api.stream import Stream
from shohin.chat.calls import CallSplitter
from shohin.chat.dialect import Dialect
from shohin.chat.options import ChatOptions
from shohin.chat.turn import Turn
from shohin.errors import EngineError, RequestError
from shohin.kernels.backend import Progress, no_progress
from shohin.runtime.admission import Prompt
from shohin.runtime.gap import Gap
from shohin.runtime.language import Language
from shohin.runtime.logs import get_log
from shohin.runtime.options import GenerationOptions
from shohin.runtime.request_id import TRACE_FIELDS, RequestId, trace_fields
from shohin.runtime.results import Result, WorkloadStats
from shohin.runtime.settings import EngineSettings
from shohin.runtime.trail import Trail
from shohin.runtime.typed import OutputType, Value

__all__ = ["Device", "Engine", "Stream"]

Messages = str | Sequence[Mapping[str, Any]]  # a string is one message of the user's
MapInput = Messages | Sequence[int] | Mapping[str, Any]
MapInputs = Iterable[MapInput] | AsyncIterable[MapInput]

_log = get_log("shohin.request")
_NOT_OPEN = "the engine is not open; use it inside `async with`"
_BESIDE_GENERATION = {"constraints", "request_id", "traceparent", "when_full"}


class Engine:
    """`async with Engine(model, **settings)` loads the model, and leaving the block releases everything.

    `settings` are the fields of `EngineSettings`. While the model loads, `progress(task, done, total)` and
    `notify(line)` are called from another thread. Use an engine from the event loop that opened it.
    It has a `device` of its own, unless it is handed one to share.

    Each request takes the fields of `GenerationOptions` by name, any `constraints` of the caller's own, and
    a `request_id` and a W3C `traceparent` for its logs. It raises RequestError if it is invalid, and
    EngineError if the engine has failed or been closed. If the queue is full it waits for room or, with
    `when_full="refuse"`, raises OverloadedError.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        device: Device | None = None,
        progress: Progress = no_progress,
        notify: Callable[[str], None] | None = None,
        **settings: Any,
    ) -> None:
        values = {"model": model, **settings}
        self.settings = EngineSettings.parse(
            {
                name: os.fspath(value) if isinstance(value, os.PathLike) else value
                for name, value in values.items()
            }
        )
        self._device = Device.for_model(device, self.settings.threads)
        self._progress = progress
        self._notify = notify
        self._exit: AsyncExitStack | None = None
        self._supervisor: Supervisor | None = None
        self._dialect: Dialect | None = None

    async def __aenter__(self) -> Self:
        if self._exit is not None:
            raise EngineError("the engine is already open")
        self._exit = AsyncExitStack()
        try:
            opening = open_supervisor(self.settings, self._device, self._progress, self._notify)
            supervisor = await self._exit.enter_async_context(opening)
            # Finding the dialect runs the template, which may be slow.
            self._dialect = await run_apart("shohin-dialect", Dialect, supervisor.language)
            self._supervisor = supervisor
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        stack, self._exit, self._supervisor, self._dialect = self._exit, None, None, None
        if stack is not None:
            await stack.aclose()

    @property
    def healthy(self) -> bool:
        """Whether the engine is open and all its actors are alive."""
        return self._supervisor is not None and self._supervisor.failure is None

    @property
    def language(self) -> Language:
        """The tokenizer and template, for the server and the command line. Not a stable interface."""
        return self._opened().language

    @property
    def model_name(self) -> str:
        return self.language.model_name

    @property
    def context_length(self) -> int:
        """The most tokens that a prompt and its answer may have together."""
        return self._opened().context_length

    @property
    def metrics_registry(self) -> CollectorRegistry:
        return self._opened().metrics.registry

    def workload_stats(self) -> WorkloadStats:
        return self._opened().metrics.workload()

    async def chat(self, messages: Messages, **options: Any) -> Result:
        """The whole of `stream_chat`."""
        async with self.stream_chat(messages, **options) as stream:
            return await stream.result()

    async def complete(self, prompt: str | Sequence[int], **options: Any) -> Result:
        """The whole of `stream_complete`."""
        async with self.stream_complete(prompt, **options) as stream:
            return await stream.result()

    async def chat_as(self, kind: type[Value], messages: Messages, **options: Any) -> Value:
        """The answer as an instance of a msgspec or pydantic type. Raises OutputError if it is not whole."""
        output = OutputType(kind)
        if options.get("tools"):
            raise RequestError("tools: they cannot go with an answer of a given type", param="tools")
        result = await self.chat(messages, **output.constrain(options))
        return output.read(result.text, result)

    async def complete_as(self, kind: type[Value], prompt: str | Sequence[int], **options: Any) -> Value:
        """As `chat_as`, for text or token ids."""
        output = OutputType(kind)
        async with self.stream_complete(prompt, **output.constrain(options)) as stream:
            result = await stream.result()
        return output.read(self.language.answer_in(result.choices[0], stream.prompt_tokens), result)

    @asynccontextmanager
    async def stream_chat(self, messages: Messages, **options: Any) -> AsyncIterator[Stream]:
        """Answer a conversation. Entering validates and admits the request, and leaving cancels it.

        It also takes the fields of `ChatOptions` by name, such as `tools` and `images`.
        """
        turn = self._turn(messages, options)
        async with self._stream(
            turn.write, turn.options, turn.call_splitters, has_pictures=turn.has_pictures
        ) as stream:
            yield stream

    def tokenize_chat(self, messages: Messages, **options: Any) -> list[int]:
        """The prompt that `stream_chat` would make, however long. This blocks, and is safe on any thread."""
        text = self._turn(messages, options).write(self.context_length).in_full(self.language)
        return self.language.tokenizer.encode(text, add_bos=True, parse_control=True)

    def stream_complete(
        self, prompt: str | Sequence[int], **options: Any
    ) -> AbstractAsyncContextManager[Stream]:
        """Continue text or token ids. Entering validates and admits the request, and leaving cancels it.

        With a `suffix`, the answer fills the gap before it. `files` are the name and text of other files.
        """
        suffix, files = options.pop("suffix", None), options.pop("files", None) or ()
        if suffix is None and not files:
            return self._stream(prompt, options)
        if not (isinstance(prompt, str) and isinstance(suffix, str)):
            raise RequestError("suffix: it and the prompt must both be text", param="suffix")
        return self._stream(Gap(prompt, suffix, files), options)

    @overload
    def map(
        self, inputs: MapInputs, **options: Any
    ) -> AbstractAsyncContextManager[AsyncIterator[Result | Exception]]: ...

    @overload
    def map(
        self, inputs: MapInputs, kind: type[Value], **options: Any
    ) -> AbstractAsyncContextManager[AsyncIterator[Value | Exception]]: ...

    def map(
        self, inputs: MapInputs, kind: type | None = None, **options: Any
    ) -> AbstractAsyncContextManager[AsyncIterator[Any]]:
        """Entering gives an answer for each input, in order. One that fails has its exception in its place.

        An input is what `chat` takes, or a dict of its arguments. With `raw=True` it is for `complete`, and
        with a `kind` the answers are instances of that. `progress_bar=False` keeps stderr quiet.
        """
        return in_order(self, inputs, kind, **options).running(inputs)

    @asynccontextmanager
    async def _stream(
        self,
        prompt: Prompt,
        options: dict[str, Any],
        splitters: Callable[[int], list[CallSplitter]] | None = None,
        *,
        has_pictures: bool = False,
    ) -> AsyncIterator[Stream]:
        request_id = _as_request_id(options.pop("request_id", None))
        context = get_contextvars()
        inherited = {name: value for name, value in context.items() if name in TRACE_FIELDS}
        trace = trace_fields(options.pop("traceparent", None)) or inherited
        supervisor = self._opened()
        model = context.get("model", self.model_name)  # a server may have a name of its own for it
        trail = Trail(_log.bind(request_id=str(request_id), model=model, **trace), str(request_id), trace)
        async with supervisor.submit(prompt, options, trail, has_pictures=has_pictures) as (request, outbox):
            yield Stream(request_id, request, outbox, splitters(request.options.n) if splitters else ())

    def _turn(self, messages: Messages, options: dict[str, Any]) -> Turn:
        if self._dialect is None:
            raise EngineError(_NOT_OPEN)
        listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return Turn(self._dialect, listed, options)

    def _opened(self) -> Supervisor:
        if self._supervisor is None:
            raise EngineError(_NOT_OPEN)
        return self._supervisor


def in_order(
    engine: Engine,
    inputs: MapInputs,
    kind: type | None,
    *,
    raw: bool = False,
    progress_bar: bool = True,
    **options: Any,
) -> InOrder[MapInput, Any]:
    """The work of either engine's `map`. A mistake that would fail every input is raised at once."""
    if isinstance(inputs, str | bytes | Mapping):
        raise RequestError("inputs: give a list of them, or any other iterable", param="inputs")
    others = _BESIDE_GENERATION | {*(("suffix", "files") if raw else ChatOptions.__struct_fields__)}
    GenerationOptions.parse({name: value for name, value in options.items() if name not in others})
    ask: Callable[..., Awaitable[Any]] = engine.complete if raw else engine.chat
    if kind is not None:
        OutputType(kind)
        ask = partial(engine.complete_as if raw else engine.chat_as, kind)
    first = "prompt" if raw else "messages"

    async def answer(given: MapInput) -> Any:
        own = given if isinstance(given, Mapping) else {first: given}
        if first not in own:
            raise RequestError(f"{first}: an input that is a dict must have this key", param=first)
        return await ask(**{**options, **own})

    return InOrder(answer, engine.settings.max_sequences, lambda: engine.healthy, progress_bar=progress_bar)


def _as_request_id(given: RequestId | UUID | str | None) -> RequestId:
    try:
        return RequestId.new() if given is None else RequestId(str(given))
    except ValueError as error:
        raise RequestError(f"request_id: {error}", param="request_id") from None
