"""POST /v1/embeddings, as OpenAI has it, and POST /v1/rerank, as Jina and Cohere do."""

from typing import Annotated, Literal, cast

import msgspec
from msgspec import Meta

from shohin.api.encoder import Encoder
from shohin.api.http.body import Fields, parse
from shohin.api.http.service import ModelName, Service
from shohin.errors import RequestError
from shohin.kernels.weights import Floats
from shohin.retrieval.settings import Dimensions, Instruction, Normalize, PromptName, TopN, Truncate

MAX_INPUTS = 2048  # as OpenAI's


class EmbeddingRequest(msgspec.Struct, kw_only=True):
    input: Annotated[
        str | list[str | int | list[int]], Meta(description="A text, its token ids, or a list of either.")
    ]
    model: ModelName = ""
    encoding_format: Annotated[
        Literal["float", "base64"], Meta(description="base64 is of little-endian float32.")
    ] = "float"
    dimensions: Dimensions = None
    truncate: Truncate = False
    normalize: Normalize = None
    prompt_name: PromptName = None
    user: Annotated[str, Meta(description="Accepted and not used.")] = ""


class Embedding(msgspec.Struct):
    index: int
    embedding: list[float] | str
    object: str = "embedding"


class InputUsage(msgspec.Struct):
    prompt_tokens: int
    total_tokens: int


class EmbeddingReply(msgspec.Struct):
    model: str
    data: list[Embedding]
    usage: InputUsage
    object: str = "list"


class Document(msgspec.Struct):
    text: str


class RerankRequest(msgspec.Struct, kw_only=True):
    query: str
    documents: Annotated[list[str | Document], Meta(max_length=MAX_INPUTS)]
    model: ModelName = ""
    top_n: TopN = None
    return_documents: Annotated[bool, Meta(description="Give each result its document too.")] = False
    truncate: Truncate = False
    instruction: Instruction = None


class Relevance(msgspec.Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: Document | None = None


class RerankReply(msgspec.Struct):
    model: str
    results: list[Relevance]
    usage: InputUsage


async def embed(service: Service, fields: Fields) -> EmbeddingReply:
    request = parse(EmbeddingRequest, service.sieve.keep(fields, EmbeddingRequest.__struct_fields__))
    is_one = isinstance(request.input, str) or any(isinstance(first, int) for first in request.input[:1])
    inputs = cast(list[str | list[int]], [request.input] if is_one else request.input)
    if not 0 < len(inputs) <= MAX_INPUTS:
        raise RequestError(f"input: give from 1 to {MAX_INPUTS:,} inputs", param="input")
    entry = service.find(Encoder, request.model, "embed")
    options = _named(request, "dimensions", "truncate", "normalize", "prompt_name")
    async with service.borrow(Encoder, entry) as encoder:
        found = await encoder.embed(inputs, **options)
    rows = await as_json(found.vectors, service, in_base64=request.encoding_format == "base64")
    data = [Embedding(index, cast(str, row)) for index, row in enumerate(rows)]
    return EmbeddingReply(entry.name, data, InputUsage(found.tokens, found.tokens))


async def rerank(service: Service, fields: Fields) -> RerankReply:
    request = parse(RerankRequest, service.sieve.keep(fields, RerankRequest.__struct_fields__))
    texts = [each if isinstance(each, str) else each.text for each in request.documents]
    entry = service.find(Encoder, request.model, "rerank")
    async with service.borrow(Encoder, entry) as encoder:
        found = await encoder.rerank(
            request.query, texts, **_named(request, "top_n", "truncate", "instruction")
        )
    results = [
        Relevance(each.index, each.score, Document(texts[each.index]) if request.return_documents else None)
        for each in found.results
    ]
    return RerankReply(entry.name, results, InputUsage(found.tokens, found.tokens))


def _named(request: msgspec.Struct, *names: str) -> Fields:
    return {name: getattr(request, name) for name in names} | {"when_full": "refuse"}


async def as_json(vectors: Floats, service: Service, *, in_base64: bool = False) -> list[msgspec.Raw]:
    """Thousands take a second, so others get the loop between them."""
    rows = []
    for vector in vectors:
        async with service.encoding:
            value = vector.astype("<f4").tobytes() if in_base64 else vector.tolist()
            rows.append(msgspec.Raw(msgspec.json.encode(value)))
    return rows
