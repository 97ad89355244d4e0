"""From a request to its message, or to the count of its tokens."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

import msgspec

from shohin.api.engine import Engine, Stream
from shohin.api.http.body import Fields
from shohin.api.http.dialogue import check_counts
from shohin.api.http.exchange import current_exchange
from shohin.api.http.items import ItemGeneration
from shohin.api.http.messages.input import Transcript
from shohin.api.http.messages.output import Message, MessageWriter, TokenCount
from shohin.api.http.messages.request import MessagesRequest
from shohin.api.http.service import Service
from shohin.api.http.shaping import apply_effort, apply_format
from shohin.api.http.tokens import tokenize_chat
from shohin.errors import RequestError


class MessageGeneration(ItemGeneration[MessagesRequest]):
    id_prefix = "msg_"

    def __init__(self, fields: Fields, service: Service) -> None:
        exchange = current_exchange.get()
        exchange.headers["request-id"] = str(exchange.request_id)  # where Anthropic's clients look
        check_counts(fields, "messages", service.settings)
        super().__init__(MessagesRequest, fields, service)
        blocks = sum(len(each.content) for each in self.request.messages if isinstance(each.content, list))
        if blocks > (most := service.settings.max_messages):
            raise RequestError(f"messages: their {blocks} blocks are more than {most}", param="messages")
        transcript = Transcript(self.request)
        service.sieve.ignore(dict.fromkeys(transcript.left_out))
        self.messages = transcript.messages
        self.chat_options = self.request.chat_options() | {"continue_final_message": transcript.is_continued}
        self.writer = MessageWriter(Message(self.id, self.model), streamed=self.request.stream)

    def translate(self) -> None:
        request = self.request
        apply_format(self, request.output_config.format or request.output_format, "output_config")
        if request.thinking.type == "enabled":
            self.set_option("thinking_budget", request.thinking.budget_tokens, "thinking")
        if not self.was_given("ignore_eos"):  # which cannot go with a budget
            apply_effort(self, request.effort, "thinking")

    def streams(self, engine: Engine, options: Fields) -> Sequence[AbstractAsyncContextManager[Stream]]:
        return [engine.stream_chat(self.messages, **self.chat_options, **options)]


async def create(service: Service, fields: Fields) -> msgspec.Struct | bytes:
    return await MessageGeneration(fields, service).respond()


async def count_tokens(service: Service, fields: Fields) -> TokenCount:
    asked = MessageGeneration(fields, service)
    options = asked.chat_options | msgspec.structs.asdict(asked.options)
    return TokenCount((await tokenize_chat(service, asked.entry, asked.messages, options)).count)
