"""From a request to its response."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

import msgspec

from shohin.api.engine import Engine, Stream
from shohin.api.http.body import Fields
from shohin.api.http.dialogue import check_counts
from shohin.api.http.errors import as_http_error
from shohin.api.http.exchange import current_exchange
from shohin.api.http.foreign import unsupported
from shohin.api.http.items import ItemGeneration
from shohin.api.http.responses.input import Transcript
from shohin.api.http.responses.output import Deletion, Response
from shohin.api.http.responses.request import ResponseRequest
from shohin.api.http.responses.tools import Tools
from shohin.api.http.responses.writer import ResponseWriter
from shohin.api.http.service import Service
from shohin.api.http.shaping import apply_effort, apply_format
from shohin.runtime.results import Choice, Delta

_ECHOED = (
    *("instructions", "max_tool_calls", "metadata", "parallel_tool_calls", "previous_response_id"),
    *("prompt_cache_key", "reasoning", "safety_identifier", "tool_choice", "tools", "user"),
)


class ResponseGeneration(ItemGeneration[ResponseRequest]):
    id_prefix = "resp_"
    writer: ResponseWriter

    def __init__(self, fields: Fields, service: Service) -> None:
        check_counts(fields, "input", service.settings)
        super().__init__(ResponseRequest, fields, service)
        request, store = self.request, service.store
        self.id = store.new_id()
        history = store.history(request.previous_response_id)
        self._items = list(store.resolve(request.items))
        check_counts({"input": history + self._items}, "input", service.settings)
        self._transcript = Transcript(request.instructions, history, self._items)
        self._tools = Tools(request.tools + self._transcript.tools, service.settings.max_tools)
        service.sieve.ignore(dict.fromkeys(self._tools.left_out + self._transcript.left_out))
        response = Response(
            id=self.id,
            created_at=self.created,
            model=self.model,
            max_output_tokens=self.options.max_tokens,
            store=request.store and store.capacity > 0,
            text={
                "format": fields.get("text", {}).get("format") or {"type": "text"},
                "verbosity": request.text.verbosity or "medium",
            },
            **{name: getattr(request, name) for name in _ECHOED},
        )
        self.writer = ResponseWriter(response, self._tools.callees, streamed=request.stream)

    def translate(self) -> None:
        if "message.output_text.logprobs" in self.request.include:
            raise unsupported("include", "gives no log-probabilities")
        self.spellings["messages"] = "input"
        self.set_option("max_tokens", self.request.max_output_tokens, "max_output_tokens")
        apply_format(self, self.request.text.format, "text")
        apply_effort(self, self.request.reasoning.effort, "reasoning")

    def streams(self, engine: Engine, options: Fields) -> Sequence[AbstractAsyncContextManager[Stream]]:
        request = self.request
        asked = request.chat_options() | {
            "tools": self._tools.functions,
            "tool_choice": self._tools.choice(request.tool_choice),
            "reasoning_effort": request.reasoning.effort,
            "verbosity": request.text.verbosity,
        }
        return [engine.stream_chat(self._transcript.messages, **asked, **options)]

    async def respond(self) -> msgspec.Struct | bytes:
        try:
            return await super().respond()
        except Exception as error:
            if not current_exchange.get().started or (failure := as_http_error(error)) is None:
                raise
            failure.note()
            self.writer.fail(failure)
            return self.writer.take()

    def finish(self, last: Delta | Choice) -> Response:
        response = self.writer.finish(last)
        if response.store:
            self.service.store.save(
                self.id, response.previous_response_id, self._items, response.output, response
            )
        return response


async def create(service: Service, fields: Fields) -> msgspec.Struct | bytes:
    return await ResponseGeneration(fields, service).respond()


async def retrieve(service: Service, fields: Fields) -> msgspec.Raw:
    return service.store.response(fields["response_id"])


async def delete(service: Service, fields: Fields) -> Deletion:
    service.store.delete(fields["response_id"])
    return Deletion(fields["response_id"])
