"""The table of Ollama's routes."""

from functools import partial

from shohin.api.http.ollama import embed, generation, models
from shohin.api.http.ollama.lines import NDJSON, OllamaErrors
from shohin.api.http.ollama.output import OllamaReply
from shohin.api.http.ollama.request import OllamaChatRequest, OllamaGenerateRequest
from shohin.api.http.route import Route

ERRORS = OllamaErrors()

_route = partial(Route, errors=ERRORS, stream_type=NDJSON)

ROUTES = (
    _route(
        "/api/chat",
        "Answer a conversation, as Ollama does",
        generation.chat,
        OllamaReply,
        OllamaChatRequest,
        prompt=("tools", "messages"),
    ),
    _route(
        "/api/generate",
        "Answer a prompt",
        generation.generate,
        OllamaReply,
        OllamaGenerateRequest,
        prompt=("system", "context", "images", "prompt"),
    ),
    _route("/api/embed", "Embed texts", embed.embed, embed.OllamaEmbedReply, embed.OllamaEmbedRequest),
    _route(
        "/api/embeddings",
        "Embed one text",
        embed.embed_one,
        embed.OllamaEmbedding,
        embed.OllamaEmbeddingRequest,
    ),
    _route("/api/tags", "List the models", models.tags, models.OllamaTags),
    _route("/api/ps", "List the models that are in memory", models.processes, models.OllamaProcesses),
    _route("/api/show", "Describe a model", models.show, models.OllamaDescription, models.OllamaNameRequest),
    _route(
        "/api/pull", "Check that a model is here", models.pull, models.OllamaStatus, models.OllamaNameRequest
    ),
    _route("/api/version", "The version of Ollama's API", models.versions, models.OllamaVersion),
)
