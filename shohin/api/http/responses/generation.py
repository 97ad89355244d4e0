"""From a request to its response."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

import msgspec

from shohin.api.engine import Engine, Stream
from shohin.api.http.body import Fields
from shohin.api.http.dialogue import check_counts
from shohin.api.http.errors import as_http_error
from shohin.api.http.events import open_event_stream
from shohin.api.http.exchange import current_exchange
from shohin.api.http.generation import Generation
from shohin.api.http.responses.output import (
    InputTokensDetails,
    OutputTokensDetails,
    Response,
    ResponseUsage,
    ResponseWriter,
)
from shohin.api.http.responses.request import ResponseRequest
from shohin.api.http.service import Service
from shohin.api.http.shaping import apply_effort, apply_format
from shohin.runtime.results import FinishReason


class ResponseGeneration(Generation[ResponseRequest]):
    id_prefix = "resp_"

    def __init__(self, fields: Fields, service: Service) -> None:
        check_counts(fields, "input", service.settings)
        super().__init__(ResponseRequest, fields, service)
        request = self.request
        response = Response(
            id=self.id,
            created_at=self.created,
            model=self.model,
            instructions=request.instructions,
            max_output_tokens=self.options.max_tokens,
            parallel_tool_calls=request.parallel_tool_calls,
            tool_choice=request.tool_choice,
            tools=request.tools,
        )
        self._writer = ResponseWriter(response, streamed=request.stream)

    def translate(self) -> None:
        self.spellings["messages"] = "input"
        self.set_option("max_tokens", self.request.max_output_tokens, "max_output_tokens")
        apply_format(self, self.request.text.format, "text")
        apply_effort(self, self.request.reasoning.effort, "reasoning")

    def streams(self, engine: Engine, options: Fields) -> Sequence[AbstractAsyncContextManager[Stream]]:
        return [engine.stream_chat(self.request.messages(), **self.request.chat_options(), **options)]

    async def respond(self) -> msgspec.Struct | bytes:
        try:
            return await super().respond()
        except Exception as error:
            if not current_exchange.get().started or (failure := as_http_error(error)) is None:
                raise
            # Clients that follow the events read the flat fields, and OpenAI's SDK raises the nested ones.
            detail = failure.reply.error
            self._writer.emit(
                "error", code=detail.code, message=detail.message, param=detail.param, error=detail
            )
            self._writer.response.error = {"code": "server_error", "message": detail.message}
            self._writer.end("failed")
            return self._writer.take()

    async def collect(self, streams: Sequence[Stream]) -> Response:
        [stream] = streams
        self._writer.start(stream.sampling)
        [choice] = (await stream.result()).choices
        self._writer.add(choice)
        self._end(stream, choice.finish_reason)
        return self._writer.response

    async def relay(self, streams: Sequence[Stream]) -> bytes:
        [stream] = streams
        self._writer.start(stream.sampling)
        ending = None
        async with open_event_stream(self.service.settings.keep_alive) as write:
            await write(self._writer.take())
            while deltas := await stream.receive():
                for delta in deltas:
                    self._writer.add(delta)
                ending = deltas[-1].finish_reason
                if events := self._writer.take():
                    await write(events)
        self._end(stream, ending)
        return self._writer.take()

    def _end(self, stream: Stream, ending: FinishReason | None) -> None:
        response, usage = self._writer.response, stream.usage
        response.shohin_metrics, response.kv_precision = stream.metrics, stream.kv_precision
        response.usage = ResponseUsage(
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.total_tokens,
            InputTokensDetails(usage.cached_tokens),
            OutputTokensDetails(usage.reasoning_tokens),
        )
        if ending == "length":
            response.incomplete_details = {"reason": "max_output_tokens"}
        self._writer.end("incomplete" if response.incomplete_details else "completed")
