"""POST /tokenize and /detokenize."""

from functools import partial
from typing import Annotated

import anyio
import msgspec
from msgspec import Meta

from shohin.api.http.body import Fields, parse
from shohin.api.http.service import Service
from shohin.errors import RequestError


class TokenizeRequest(msgspec.Struct):
    prompt: Annotated[str, Meta(description="Tokenized as /v1/completions would tokenize it.")]
    model: str = ""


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
    text = parse(TokenizeRequest, fields).prompt
    tokenizer = service.engine.language.tokenizer
    encode = partial(tokenizer.encode, text, add_bos=True, parse_control=True)
    tokens = await anyio.to_thread.run_sync(encode, limiter=service.tokenizing)
    return TokenizeReply(tokens, len(tokens), service.engine.context_length)


async def detokenize(service: Service, fields: Fields) -> DetokenizeReply:
    tokens = parse(DetokenizeRequest, fields).tokens
    if len(tokens) > (most := service.engine.context_length):
        raise RequestError(f"tokens: {len(tokens)} are more than the context's {most}", param="tokens")
    language = service.engine.language
    language.check_ids(tokens, "tokens")
    return DetokenizeReply(language.detokenize(tokens))
