"""POST /api/embed, and the older /api/embeddings."""

from time import perf_counter
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta

from shohin.api.encoder import Encoder
from shohin.api.http.body import Fields, parse
from shohin.api.http.ollama.output import nanoseconds
from shohin.api.http.ollama.request import ModelRequest, seconds_in
from shohin.api.http.retrieval import as_json
from shohin.api.http.service import Service
from shohin.chat.tools.toolbox import Json
from shohin.retrieval.settings import Truncate

Request = TypeVar("Request", bound=ModelRequest)
# Its clients send a whole corpus at once, and each text, however short, makes kilobytes of reply.
Texts = Annotated[list[str], Meta(max_length=16384)]


class OllamaEmbedRequest(ModelRequest):
    input: Annotated[str | Texts, Meta(description="None loads the model.")] = ""
    truncate: Truncate = True
    dimensions: Annotated[int, Meta(ge=0, description="Keep only this many; 0 keeps all.")] = 0


class OllamaEmbedReply(msgspec.Struct):
    model: str
    embeddings: list[msgspec.Raw]  # each is a list of floats
    total_duration: int
    load_duration: int
    prompt_eval_count: int


class OllamaEmbeddingRequest(ModelRequest):
    prompt: str = ""
    truncate: Truncate = False


class OllamaEmbedding(msgspec.Struct):
    embedding: list[float]


async def embed(service: Service, fields: Fields) -> OllamaEmbedReply:
    began, request = perf_counter(), _parse(OllamaEmbedRequest, fields, service)
    entry = service.find(Encoder, request.model, "embed")
    vectors, tokens = [], 0
    async with service.borrow(Encoder, entry, seconds_in(request.keep_alive)) as encoder:
        loading = nanoseconds(perf_counter() - began)
        if request.input:
            found = await encoder.embed(
                request.input,
                dimensions=min(request.dimensions, encoder.dimensions) or None,
                truncate=request.truncate,
                normalize=True,
                when_full="refuse",
            )
            vectors, tokens = await as_json(found.vectors, service), found.tokens
    whole = nanoseconds(perf_counter() - began)
    return OllamaEmbedReply(request.model or entry.name, vectors, whole, loading, tokens)


async def embed_one(service: Service, fields: Fields) -> OllamaEmbedding:
    request = _parse(OllamaEmbeddingRequest, fields, service)
    entry = service.find(Encoder, request.model, "embed")
    async with service.borrow(Encoder, entry, seconds_in(request.keep_alive)) as encoder:
        if not request.prompt:
            return OllamaEmbedding([])
        found = await encoder.embed(request.prompt, truncate=request.truncate, when_full="refuse")
    return OllamaEmbedding(found.vectors[0].tolist())


def _parse(shape: type[Request], fields: Fields, service: Service) -> Request:
    """All of its `options` are for loading a model, which here is the server's business."""
    options: Json = fields.pop("options") if isinstance(fields.get("options"), dict) else {}
    given = {name: value for name, value in options.items() if value is not None}
    service.sieve.ignore(given)
    return parse(shape, service.sieve.keep(fields, shape.__struct_fields__))
