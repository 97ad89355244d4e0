"""The routes that tell of models: /api/tags, show, ps, pull and version."""

import hashlib
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from importlib.metadata import version

import msgspec

from shohin.api.catalog.entry import Entry
from shohin.api.catalog.facts import Ability, Facts
from shohin.api.http.body import Fields, parse
from shohin.api.http.service import ModelName, Service
from shohin.errors import EngineError, RequestError

_OLLAMA_VERSION = "0.32.0"  # whose API this follows; clients compare it with the least that they need
_FOR_EVER = 100 * 365 * 86400
_CAPABILITIES: dict[Ability, str] = {
    "complete": "completion",
    "chat": "tools",  # which work with any chat template
    "fill": "insert",
    "think": "thinking",
    "see": "vision",
    "embed": "embedding",
}


class OllamaDetails(msgspec.Struct):
    format: str
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str
    context_length: int
    embedding_length: int
    parent_model: str = ""


class OllamaModel(msgspec.Struct):
    name: str
    model: str
    modified_at: datetime
    size: int
    digest: str
    details: OllamaDetails
    capabilities: list[str]


class OllamaTags(msgspec.Struct):
    models: list[OllamaModel]


class OllamaProcess(msgspec.Struct):
    name: str
    model: str
    size: int
    size_vram: int
    digest: str
    details: OllamaDetails
    expires_at: datetime
    context_length: int


class OllamaProcesses(msgspec.Struct):
    models: list[OllamaProcess]


class OllamaNameRequest(msgspec.Struct):
    model: ModelName = ""
    name: str = ""  # as older clients have it


class OllamaDescription(msgspec.Struct):
    template: str
    parameters: str
    details: OllamaDetails
    model_info: dict[str, str | int]
    capabilities: list[str]
    modified_at: datetime
    modelfile: str = ""


class OllamaStatus(msgspec.Struct):
    status: str


class OllamaVersion(msgspec.Struct):
    version: str
    shohin: str


async def tags(service: Service, _: Fields) -> OllamaTags:
    """An alias is listed as Ollama lists a copy."""
    models = []
    for entry, facts in await _usable(service):
        about = _modified(entry), facts.weight_bytes, _digest(entry), _details(entry, facts)
        for name in map(_tagged, entry.offer.names or [entry.name]):
            models.append(OllamaModel(name, name, *about, _capabilities(facts)))
    return OllamaTags(models)


async def processes(service: Service, _: Fields) -> OllamaProcesses:
    models = []
    for entry, facts in await _usable(service):
        if (stay := entry.present) and stay.model:
            name, details = _tagged(entry.name), _details(entry, facts)
            expiry = datetime.now(UTC) + timedelta(seconds=min(stay.seconds_left, _FOR_EVER))
            sizes = stay.claimed.total(), stay.claimed[False]
            models.append(
                OllamaProcess(name, name, *sizes, _digest(entry), details, expiry, details.context_length)
            )
    return OllamaProcesses(models)


async def show(service: Service, fields: Fields) -> OllamaDescription:
    entry, facts = await _named(service, fields)
    details = _details(entry, facts)
    info: dict[str, str | int] = {
        "general.architecture": facts.architecture,
        "general.basename": entry.name,
        "general.parameter_count": facts.parameters,
        f"{facts.architecture}.context_length": details.context_length,
        f"{facts.architecture}.embedding_length": facts.width,
    }
    parameters = f"num_ctx {details.context_length}"
    return OllamaDescription(
        facts.template, parameters, details, info, _capabilities(facts), _modified(entry)
    )


async def pull(service: Service, fields: Fields) -> OllamaStatus:
    """Many clients pull a model before they use it. That succeeds only for one that is here already."""
    await _named(service, fields)
    return OllamaStatus("success")


async def versions(_service: Service, _: Fields) -> OllamaVersion:
    return OllamaVersion(_OLLAMA_VERSION, version("shohin"))


async def _named(service: Service, fields: Fields) -> tuple[Entry, Facts]:
    request = parse(
        OllamaNameRequest, {name: fields.get(name) for name in OllamaNameRequest.__struct_fields__}
    )
    entry = service.find(None, request.model or request.name)
    if (facts := await service.catalog.facts(entry)) is None:
        raise RequestError(f"model: {entry.name} renders pictures, which Ollama's API cannot", param="model")
    return entry, facts


async def _usable(service: Service) -> list[tuple[Entry, Facts]]:
    """The models whose files can be read, and that this protocol has a route for."""
    usable = []
    for entry in service.catalog.entries:
        with suppress(EngineError):
            if (facts := await service.catalog.facts(entry)) and _capabilities(facts):
                usable.append((entry, facts))
    return usable


def _tagged(name: str) -> str:
    return name if ":" in name else f"{name}:latest"


def _capabilities(facts: Facts) -> list[str]:
    return [name for ability, name in _CAPABILITIES.items() if ability in facts.abilities]


def _modified(entry: Entry) -> datetime:
    return datetime.fromtimestamp(entry.modified, UTC)


def _digest(entry: Entry) -> str:
    """It tells models apart, and changes with their files. Hashing the weights would take minutes."""
    return hashlib.sha256(ascii((entry.path, entry.modified)).encode()).hexdigest()


def _details(entry: Entry, facts: Facts) -> OllamaDetails:
    unit, letter = (1e9, "B") if facts.parameters >= 1e9 else (1e6, "M")
    return OllamaDetails(
        format="safetensors" if entry.path and entry.path.is_dir() else "gguf",
        family=facts.architecture,
        families=[facts.architecture],
        parameter_size=f"{facts.parameters / unit:.1f}{letter}",
        quantization_level=facts.format,
        context_length=entry.context_length or facts.context_length,
        embedding_length=facts.width,
    )
