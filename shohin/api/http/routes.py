"""The table of routes, from which both the application and its OpenAPI description are made."""

import msgspec

from shohin.api.http import cards, images, reports, retrieval, tokens
from shohin.api.http.body import Fields
from shohin.api.http.chat import ChatChoice, ChatGeneration, ChatRequest
from shohin.api.http.choices import Reply
from shohin.api.http.completions import CompletionChoice, CompletionGeneration, CompletionRequest
from shohin.api.http.errors import ErrorShape
from shohin.api.http.infill import InfillGeneration, InfillReply, InfillRequest
from shohin.api.http.messages import generation as messages
from shohin.api.http.messages.errors import MessageErrors
from shohin.api.http.messages.output import Message, TokenCount
from shohin.api.http.messages.request import MessagesRequest
from shohin.api.http.meters import as_text
from shohin.api.http.ollama import routes as ollama
from shohin.api.http.responses import generation as responses
from shohin.api.http.responses.errors import ResponseErrors
from shohin.api.http.responses.output import Deletion, Response
from shohin.api.http.responses.request import ResponseRequest
from shohin.api.http.route import OPENAI_ERRORS, Route
from shohin.api.http.service import Service, Status
from shohin.api.http.store import home_of
from shohin.runtime.results import WorkloadStats

_STORED = "/v1/responses/<string:response_id>"


class Health(msgspec.Struct):
    status: Status


async def chat(service: Service, fields: Fields) -> msgspec.Struct | bytes:
    return await ChatGeneration(fields, service).respond()


async def complete(service: Service, fields: Fields) -> msgspec.Struct | bytes:
    return await CompletionGeneration(fields, service).respond()


async def infill(service: Service, fields: Fields) -> msgspec.Struct | bytes:
    return await InfillGeneration(fields, service).respond()


async def readiness(service: Service, _: Fields) -> tuple[Health, int]:
    return Health(service.status), 200 if service.status == "ok" else 503


async def liveness(service: Service, _: Fields) -> tuple[Health, int]:
    return Health(service.status), 503 if service.status == "failed" else 200


async def metrics(service: Service, _: Fields) -> str:
    return as_text([*reports.model_metrics(service), *service.meters.collect()])


async def workload_stats(service: Service, _: Fields) -> Fields:
    return {"status": service.status, **reports.workload(service)}


ROUTES = (
    Route(
        "/v1/chat/completions",
        "Answer a conversation",
        chat,
        Reply[ChatChoice],
        ChatRequest,
        prompt=("tools", "messages"),
    ),
    Route(
        "/v1/completions",
        "Continue a prompt",
        complete,
        Reply[CompletionChoice],
        CompletionRequest,
        prompt=("prompt",),
    ),
    Route(
        "/v1/responses",
        "Answer a conversation, as items",
        responses.create,
        Response,
        ResponseRequest,
        errors=ResponseErrors(),
        prompt=("tools", "instructions", "input"),
        home=home_of,
    ),
    Route(_STORED, "A stored response", responses.retrieve, Response, home=home_of),
    Route(_STORED, "Forget a stored response", responses.delete, Deletion, deletes=True, home=home_of),
    Route(
        "/v1/messages",
        "Answer a conversation, as Anthropic does",
        messages.create,
        Message,
        MessagesRequest,
        errors=MessageErrors(),
        prompt=("tools", "system", "messages"),
    ),
    Route(
        "/v1/messages/count_tokens",
        "Count the tokens of its prompt",
        messages.count_tokens,
        TokenCount,
        MessagesRequest,
        errors=MessageErrors(),
    ),
    Route(
        "/infill",
        "Fill in the middle",
        infill,
        InfillReply,
        InfillRequest,
        prompt=("input_extra", "input_prefix"),
    ),
    Route(
        "/v1/images/generations", "Render pictures", images.generate, images.ImageReply, images.ImageRequest
    ),
    Route(
        "/v1/embeddings", "Embed texts", retrieval.embed, retrieval.EmbeddingReply, retrieval.EmbeddingRequest
    ),
    Route("/v1/rerank", "Rank documents", retrieval.rerank, retrieval.RerankReply, retrieval.RerankRequest),
    Route("/v1/models", "List the models", cards.list_all, cards.ModelList),
    Route("/v1/models/<path:name>", "Describe a model", cards.describe, cards.ModelCard),
    Route("/tokenize", "Text to ids", tokens.tokenize, tokens.TokenizeReply, tokens.TokenizeRequest),
    Route("/detokenize", "Ids to text", tokens.detokenize, tokens.DetokenizeReply, tokens.DetokenizeRequest),
    Route("/tokenizer_info", "Special tokens and the chat template", tokens.describe, tokens.TokenizerInfo),
    *ollama.ROUTES,
    Route("/", "Readiness", readiness, Health, public=True),
    Route("/health", "Readiness", readiness, Health, public=True),
    Route("/health/ready", "Readiness", readiness, Health, public=True),
    Route("/health/live", "Liveness", liveness, Health, public=True),
    Route("/metrics", "Prometheus metrics", metrics, str),
    Route("/admin/workload-stats", "Load and recent rates", workload_stats, WorkloadStats),
)


def errors_at(path: str) -> ErrorShape:
    """A path that is no route fails as the route above it does."""
    if path.startswith("/api/"):
        return ollama.ERRORS
    return next((route.errors for route in ROUTES if f"{path}/".startswith(f"{route.path}/")), OPENAI_ERRORS)
