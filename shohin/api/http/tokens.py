"""The model's tokenizer, on the routes that vLLM gives it."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

import anyio
import msgspec
from msgspec import Meta

from shohin.api.catalog.entry import Entry
from shohin.api.engine import Engine
from shohin.api.http.body import Fields, parse
from shohin.api.http.chat import ChatGeneration
from shohin.api.http.service import ModelName, Service
from shohin.chat.tools.toolbox import Json
from shohin.errors import RequestError

_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


class TokenizeRequest(msgspec.Struct):
    prompt: Annotated[str | None, Meta(description="Tokenized as /v1/completions would tokenize it.")] = None
    messages: Annotated[
        list[Json] | None, Meta(description="In place of prompt: a chat request, with all of its fields.")
    ] = None
    add_special_tokens: Annotated[
        bool, Meta(description="Begin a prompt with the model's first token, if it wants one.")
    ] = True
    model: ModelName = ""


class TokenizerInfo(msgspec.Struct):
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | None
    vocab_size: int
    model_max_length: int


class TokenizeReply(msgspec.Struct):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizeRequest(msgspec.Struct):
    tokens: list[Annotated[int, Meta(ge=0)]]
    model: ModelName = ""


class DetokenizeReply(msgspec.Struct):
    prompt: str


async def tokenize(service: Service, fields: Fields) -> TokenizeReply:
    if ("prompt" in fields) == ("messages" in fields):
        raise RequestError("give either prompt or messages", param="prompt")
    if "messages" in fields:
        fields.pop("add_special_tokens", None)  # a chat has the ones that its model wants
        chat = ChatGeneration(fields, service)
        options = chat.request.chat_options() | msgspec.structs.asdict(chat.options)
        return await tokenize_chat(service, chat.entry, chat.request.messages, options)
    request = parse(TokenizeRequest, service.sieve.keep(fields, TokenizeRequest.__struct_fields__))
    async with service.borrow(Engine, service.find(Engine, request.model)) as engine:
        tokenizer, add_bos = engine.language.tokenizer, request.add_special_tokens
        encode = partial(tokenizer.encode, request.prompt or "", add_bos=add_bos, parse_control=True)
        tokens = await anyio.to_thread.run_sync(encode, limiter=service.tokenizing)
        return TokenizeReply(tokens, len(tokens), engine.context_length)


async def tokenize_chat(
    service: Service, entry: Entry, messages: Sequence[Json], options: Fields
) -> TokenizeReply:
    async with service.borrow(Engine, entry) as engine:
        encode = partial(engine.tokenize_chat, messages, **options)
        tokens = await anyio.to_thread.run_sync(encode, limiter=service.tokenizing)
        return TokenizeReply(tokens, len(tokens), engine.context_length)


async def describe(service: Service, _: Fields) -> TokenizerInfo:
    async with service.borrow(Engine, service.find(Engine, "")) as engine:
        language = engine.language
        return TokenizerInfo(
            **{name: language.tokenizer.named_tokens.get(name) for name in _NAMED_TOKENS},
            chat_template=language.template.source if language.template else None,
            vocab_size=language.tokenizer.vocab_size,
            model_max_length=engine.context_length,
        )


async def detokenize(service: Service, fields: Fields) -> DetokenizeReply:
    request = parse(DetokenizeRequest, service.sieve.keep(fields, DetokenizeRequest.__struct_fields__))
    async with service.borrow(Engine, service.find(Engine, request.model)) as engine:
        if (count := len(request.tokens)) > (most := engine.context_length):
            raise RequestError(f"tokens: {count} are more than the context's {most}", param="tokens")
        engine.language.check_ids(request.tokens, "tokens")
        return DetokenizeReply(engine.language.detokenize(request.tokens))
