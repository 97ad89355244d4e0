"""The model's tokenizer, on the routes that vLLM gives it."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

import anyio
import msgspec
from msgspec import Meta

from shohin.api.http.body import Fields, parse
from shohin.api.http.chat import ChatGeneration
from shohin.api.http.service import Service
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
    model: str = ""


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
    model: str = ""


class DetokenizeReply(msgspec.Struct):
    prompt: str


async def tokenize(service: Service, fields: Fields) -> TokenizeReply:
    if ("prompt" in fields) == ("messages" in fields):
        raise RequestError("give either prompt or messages", param="prompt")
    if "messages" in fields:
        fields.pop("add_special_tokens", None)  # a chat has the ones that its model wants
        chat = ChatGeneration(fields, service)
        options = chat.request.chat_options() | msgspec.structs.asdict(chat.options)
        tokens = await tokenize_chat(service, chat.request.messages, options)
    else:
        request = parse(TokenizeRequest, service.sieve.keep(fields, TokenizeRequest.__struct_fields__))
        tokenizer, add_bos = service.engine.language.tokenizer, request.add_special_tokens
        encode = partial(tokenizer.encode, request.prompt or "", add_bos=add_bos, parse_control=True)
        tokens = await anyio.to_thread.run_sync(encode, limiter=service.tokenizing)
    return TokenizeReply(tokens, len(tokens), service.engine.context_length)


async def tokenize_chat(service: Service, messages: Sequence[Json], options: Fields) -> list[int]:
    encode = partial(service.engine.tokenize_chat, messages, **options)
    return await anyio.to_thread.run_sync(encode, limiter=service.tokenizing)


async def describe(service: Service, _: Fields) -> TokenizerInfo:
    language = service.engine.language
    return TokenizerInfo(
        **{name: language.tokenizer.named_tokens.get(name) for name in _NAMED_TOKENS},
        chat_template=language.template.source if language.template else None,
        vocab_size=language.tokenizer.vocab_size,
        model_max_length=service.engine.context_length,
    )


async def detokenize(service: Service, fields: Fields) -> DetokenizeReply:
    tokens = parse(DetokenizeRequest, service.sieve.keep(fields, DetokenizeRequest.__struct_fields__)).tokens
    if len(tokens) > (most := service.engine.context_length):
        raise RequestError(f"tokens: {len(tokens)} are more than the context's {most}", param="tokens")
    language = service.engine.language
    language.check_ids(tokens, "tokens")
    return DetokenizeReply(language.detokenize(tokens))
