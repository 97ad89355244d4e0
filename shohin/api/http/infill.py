"""POST /infill, as llama.cpp's editor plugins speak it."""

import re
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta

from shohin.api.engine import Engine, Stream
from shohin.api.http.body import Fields
from shohin.api.http.events import event, open_event_stream
from shohin.api.http.generation import Generation, GenerationRequest
from shohin.api.http.service import Service
from shohin.runtime.results import GRAMMAR_COMPLETE


class OtherFile(msgspec.Struct):
    text: str
    filename: str = "untitled"


class InfillRequest(GenerationRequest, kw_only=True):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(["echo", "logprobs", "top_logprobs"], (False,)),
        "n": (1,),
    }

    input_prefix: str
    input_suffix: str
    prompt: Annotated[str, Meta(description="The end of the prefix: the line so far.")] = ""
    input_extra: list[OtherFile] = msgspec.field(default_factory=list)
    n_indent: Annotated[int, Meta(ge=0, le=1024, description="End before a line with less indent.")] = 0
    t_max_predict_ms: Annotated[
        float, Meta(description="If above 0, end at the first line break this long after the first token.")
    ] = 0


class Timings(msgspec.Struct):
    cache_n: int
    prompt_n: int
    prompt_ms: float
    predicted_n: int
    predicted_ms: float
    predicted_per_second: float


class InfillReply(msgspec.Struct):
    content: str
    stop: bool
    stop_type: Literal["eos", "limit", "word"]
    stopping_word: str
    model: str
    tokens_evaluated: int
    tokens_predicted: int
    tokens_cached: int
    timings: Timings
    truncated: bool = False


class InfillGeneration(Generation[InfillRequest]):
    id_prefix = ""

    def __init__(self, fields: Fields, service: Service) -> None:
        super().__init__(InfillRequest, fields, service)
        self._ending: Literal["eos", "limit", "word"] = "limit"
        self._word = ""

    def translate(self) -> None:
        self.spellings |= {"suffix": "input_suffix", "prompt": "input_prefix"}

    def streams(self, engine: Engine, options: Fields) -> Sequence[AbstractAsyncContextManager[Stream]]:
        request = self.request
        prefix, files = (
            request.input_prefix + request.prompt,
            [(f.filename, f.text) for f in request.input_extra],
        )
        return [engine.stream_complete(prefix, suffix=request.input_suffix, files=files, **options)]

    async def collect(self, streams: Sequence[Stream]) -> InfillReply:
        [stream] = streams
        return self._reply(stream, "".join([text async for text in self._texts(stream)]))

    async def relay(self, streams: Sequence[Stream]) -> bytes:
        [stream] = streams
        keep_alive = self.service.settings.keep_alive
        async with open_event_stream(keep_alive) as write, aclosing(self._texts(stream)) as texts:
            async for text in texts:
                if text:
                    await write(event({"content": text, "stop": False}))
        return event(self._reply(stream, ""))

    async def _texts(self, stream: Stream) -> AsyncGenerator[str]:
        """Up to the end of the answer, or of the lines that the editor wants."""
        indent, seconds = self.request.n_indent, self.request.t_max_predict_ms / 1000
        outdented = re.compile(rf"\n[ \t]{{0,{indent - 1}}}(?=\S)" if indent else "(?!)")
        line, deadline = "", None
        async for delta in stream:
            deadline = deadline or time.monotonic() + seconds
            if found := outdented.search(line + delta.text):
                yield delta.text[: found.end() - len(line)]
                return
            if seconds > 0 and "\n" in delta.text and time.monotonic() > deadline:
                yield delta.text[: delta.text.index("\n") + 1]
                return
            line = "".join((line + delta.text).rpartition("\n")[1:])
            if delta.finish_reason == "stop":
                self._word = "" if delta.stop_reason == GRAMMAR_COMPLETE else delta.stop_reason or ""
                self._ending = "word" if self._word else "eos"
            yield delta.text

    def _reply(self, stream: Stream, content: str) -> InfillReply:
        usage, metrics = stream.usage, stream.metrics
        timings = Timings(
            cache_n=usage.cached_tokens,
            prompt_n=usage.prompt_tokens - usage.cached_tokens,
            prompt_ms=metrics.ttft_ms,
            predicted_n=usage.completion_tokens,
            predicted_ms=1000 * stream.rates.elapsed_seconds - metrics.ttft_ms,
            predicted_per_second=metrics.tokens_per_second,
        )
        counts = usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens
        return InfillReply(content, True, self._ending, self._word, self.model, *counts, timings)
