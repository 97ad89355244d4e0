"""POST /api/chat and /api/generate."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from datetime import UTC, datetime
from time import perf_counter
from typing import TypeVar

import msgspec

from shohin.api.engine import Engine, Stream
from shohin.api.http.body import Fields, parse
from shohin.api.http.dialogue import check_counts
from shohin.api.http.events import open_stream
from shohin.api.http.generation import Generation
from shohin.api.http.ollama.context import Context
from shohin.api.http.ollama.lines import NDJSON, line
from shohin.api.http.ollama.output import DoneReason, Listener, OllamaMessage, OllamaReply, Said, nanoseconds
from shohin.api.http.ollama.request import (
    ModelRequest,
    OllamaChatRequest,
    OllamaGenerateRequest,
    OllamaRequest,
    chat_message,
    seconds_in,
    with_options_lifted,
)
from shohin.api.http.service import Service
from shohin.api.http.shaping import OutputFormat, apply_effort, apply_format
from shohin.errors import RequestError

Request = TypeVar("Request", bound=OllamaRequest)


class OllamaGeneration(Generation[Request]):
    id_prefix = ""

    def __init__(self, shape: type[Request], fields: Fields, service: Service) -> None:
        self._began = self._loaded = perf_counter()
        super().__init__(shape, with_options_lifted(fields, service.sieve), service)
        self.keep_alive = seconds_in(self.request.keep_alive)
        self._texts: list[str] = []

    @abstractmethod
    def stream(self, engine: Engine, options: Fields) -> AbstractAsyncContextManager[Stream]: ...

    @abstractmethod
    def fill(self, reply: OllamaReply, said: Said) -> None: ...

    def context(self, answer: str) -> list[int]:
        return []

    def translate(self) -> None:
        if (form := self.request.format) != "":
            schema = None if isinstance(form, str) else form
            apply_format(self, OutputFormat("json_object", schema=schema), "format")
        apply_effort(self, self.request.effort, "think")

    def streams(self, engine: Engine, options: Fields) -> Sequence[AbstractAsyncContextManager[Stream]]:
        self._loaded = perf_counter()
        return [self.stream(engine, options)]

    async def collect(self, streams: Sequence[Stream]) -> OllamaReply:
        [stream], listener = streams, Listener()
        while deltas := await stream.receive():
            for delta in deltas:
                listener.add(delta)
        return self._last(listener.take(), stream, listener.done_reason)

    async def relay(self, streams: Sequence[Stream]) -> bytes:
        [stream], listener = streams, Listener()
        silence = line(self._reply(Said()))  # the protocol has no comments
        async with open_stream(NDJSON, self.service.settings.keep_alive, silence) as write:
            while deltas := await stream.receive():
                for delta in deltas:
                    listener.add(delta)
                if said := listener.take():
                    self._texts += said.texts
                    await write(line(self._reply(said)))
        return line(self._last(Said(), stream, listener.done_reason))

    def _reply(self, said: Said, reason: DoneReason | None = None) -> OllamaReply:
        reply = OllamaReply(
            model=self.request.model or self.model,
            created_at=datetime.now(UTC),
            logprobs=said.logprobs,
            done=reason is not None,
            done_reason=reason,
        )
        self.fill(reply, said)
        return reply

    def _last(self, said: Said, stream: Stream, reason: DoneReason) -> OllamaReply:
        reading = stream.metrics.ttft_ms / 1000
        return msgspec.structs.replace(
            self._reply(said, reason),
            context=self.context("".join(self._texts + said.texts)),
            total_duration=nanoseconds(perf_counter() - self._began),
            load_duration=nanoseconds(self._loaded - self._began),
            prompt_eval_count=stream.usage.prompt_tokens,
            prompt_eval_duration=nanoseconds(reading),
            eval_count=stream.usage.completion_tokens,
            eval_duration=nanoseconds(stream.rates.elapsed_seconds - reading),
        )


class OllamaChat(OllamaGeneration[OllamaChatRequest]):
    def __init__(self, fields: Fields, service: Service) -> None:
        super().__init__(OllamaChatRequest, fields, service)
        check_counts(
            {"messages": self.request.messages, "tools": self.request.tools}, "messages", service.settings
        )

    def stream(self, engine: Engine, options: Fields) -> AbstractAsyncContextManager[Stream]:
        request, final = self.request, self.request.messages[-1]
        return engine.stream_chat(
            [chat_message(each) for each in request.messages],
            tools=[tool | {"type": tool.get("type") or "function"} for tool in request.tools],  # Go sends ""
            continue_final_message=str(final.get("role")).lower() == "assistant"
            and not final.get("tool_calls"),
            **request.chat_options(),
            **options,
        )

    def fill(self, reply: OllamaReply, said: Said) -> None:
        reply.message = OllamaMessage("assistant", "".join(said.texts), "".join(said.thoughts), said.calls)


class OllamaGenerate(OllamaGeneration[OllamaGenerateRequest]):
    def __init__(self, fields: Fields, service: Service) -> None:
        super().__init__(OllamaGenerateRequest, fields, service)
        request, earlier = self.request, Context.unpack(self.request.context)
        self._earlier = Context(system=request.system or earlier.system, turns=earlier.turns)
        check_counts({"context": self._earlier.messages()}, "context", service.settings)
        self._is_chat = not (request.raw or request.suffix)
        for name in ("system", "context", "images"):
            if getattr(request, name) and (request.raw or (request.suffix and name == "images")):
                raise RequestError(
                    f"{name}: it cannot go with {'raw' if request.raw else 'suffix'}", param=name
                )

    def stream(self, engine: Engine, options: Fields) -> AbstractAsyncContextManager[Stream]:
        request, earlier = self.request, self._earlier.messages()
        if engine.language.template is None and not (earlier or request.images):
            self._is_chat = False  # a base model
        if not self._is_chat:
            return engine.stream_complete(request.prompt, suffix=request.suffix or None, **options)
        asked = {"role": "user", "content": request.prompt, "images": request.images}
        return engine.stream_chat([*earlier, asked], **request.chat_options(), **options)

    def fill(self, reply: OllamaReply, said: Said) -> None:
        reply.response, reply.thinking = "".join(said.texts), "".join(said.thoughts)

    def context(self, answer: str) -> list[int]:
        turns = (*self._earlier.turns, (self.request.prompt, answer))
        return Context(system=self._earlier.system, turns=turns).pack() if self._is_chat else []


async def chat(service: Service, fields: Fields) -> msgspec.Struct | bytes:
    if fields.get("messages", []) == []:
        return msgspec.structs.replace(
            await _load_or_unload(service, fields), message=OllamaMessage("assistant", "")
        )
    return await OllamaChat(fields, service).respond()


async def generate(service: Service, fields: Fields) -> msgspec.Struct | bytes:
    if fields.get("prompt", "") == fields.get("suffix", "") == "" and not fields.get("images"):
        return msgspec.structs.replace(await _load_or_unload(service, fields), response="")
    return await OllamaGenerate(fields, service).respond()


async def _load_or_unload(service: Service, fields: Fields) -> OllamaReply:
    """What a request with nothing to answer asks for, of a model of any kind."""
    request = parse(ModelRequest, {name: fields.get(name) for name in ModelRequest.__struct_fields__})
    entry, keep_alive = service.find(None, request.model), seconds_in(request.keep_alive)
    if keep_alive == 0:
        service.catalog.dismiss(entry)
    else:
        async with service.borrow(entry.kind or Engine, entry, keep_alive):
            pass
    reason: DoneReason = "unload" if keep_alive == 0 else "load"
    return OllamaReply(
        model=request.model or entry.name, created_at=datetime.now(UTC), done=True, done_reason=reason
    )
