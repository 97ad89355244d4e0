"""Putting a line to the server's own routes, with no socket between, so that it means what it would there."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NoReturn

from msgspec.structs import asdict, replace

from shohin.api.batch.job import Job
from shohin.api.batch.lines import Line
from shohin.api.batch.output import Answer, Response
from shohin.api.catalog.catalog import Catalog
from shohin.api.catalog.lineup import Lineup
from shohin.api.engine import Device
from shohin.api.http.body import Fields
from shohin.api.http.errors import HttpError, as_http_error
from shohin.api.http.exchange import Exchange, current_exchange
from shohin.api.http.routes import ROUTES
from shohin.api.http.service import Service
from shohin.api.http.settings import ServerSettings
from shohin.chat.pictures.sources import with_images
from shohin.errors import EngineError, RequestError
from shohin.kernels.backend import Progress
from shohin.runtime.logs import get_log
from shohin.runtime.request_id import RequestId

log = get_log(__name__)

_CHAT, _COMPLETE = "/v1/chat/completions", "/v1/completions"
_PATHS = _CHAT, _COMPLETE, "/v1/responses", "/v1/embeddings"
_VIEWS = {route.path: route.view for route in ROUTES if route.path in _PATHS}
_NO_LIMIT = 2**31 - 1


@asynccontextmanager
async def open_service(job: Job, progress: Progress) -> AsyncIterator[Service]:
    # A route refuses what does not fit in the queue, and a batch keeps its own short.
    settings = replace(job.settings, max_queued_requests=_NO_LIMIT, max_queued_tokens=_NO_LIMIT)
    lineup = Lineup.parse(asdict(settings))
    offer = replace(lineup.offers[0], defaults=asdict(job.defaults))
    catalog = Catalog(replace(lineup, offers=(offer,)), Device(settings.threads))
    service = Service(ServerSettings(max_stored_bytes=0), settings.metrics_prefix)
    async with catalog.running():
        await catalog.start(progress)
        service.open(catalog)
        yield service


async def answer(service: Service, job: Job, line: Line) -> tuple[Line, Answer]:
    """Raises only if the engine has failed, so that a later run tries the line again."""
    exchange = Exchange(RequestId.new(), _no_connection, _no_connection, uploading=False)
    current_exchange.set(exchange)
    answer = Answer(line=line.number)
    try:
        fields = line.fields()
        answer.custom_id = fields.pop("custom_id" if "custom_id" in fields else "id", None)
        is_request = "body" in fields and not fields.keys() & {"prompt", "messages"}
        path, body = _unwrapped(fields) if is_request else _prompted(fields, job)
        body.pop("stream", None)
        reply = await _VIEWS[path](service, body)
    except Exception as error:
        if service.status != "ok":
            raise EngineError("the engine has failed; the log above says why") from None
        if (failure := as_http_error(error)) is None:
            log.exception("unexpected error", line=line.number)
            failure = HttpError(500, f"internal error: {error!r}", code="internal_error")
        answer.error = failure.reply.error
    else:
        answer.response = Response(200, str(exchange.request_id), reply)
        if not is_request:
            first = reply.choices[0]
            answer.text = first.text if path == _COMPLETE else first.message.content or ""
    return line, answer


def _unwrapped(fields: Fields) -> tuple[str, Fields]:
    """A request in the form of OpenAI's Batch API. Azure's leaves out the `/v1`."""
    if str(fields.get("method", "POST")).upper() != "POST":
        raise RequestError("method: it can only be POST", param="method")
    path = "/v1" + str(fields.get("url", _CHAT)).removeprefix("/v1").rstrip("/")
    if path not in _VIEWS:
        raise RequestError(f"url: choose from {', '.join(_PATHS)}", param="url")
    if not isinstance(body := fields.get("body"), dict):
        raise RequestError("body: it must be a JSON object", param="body")
    return path, {name: value for name, value in body.items() if value is not None}


def _prompted(fields: Fields, job: Job) -> tuple[str, Fields]:
    if ("prompt" in fields) == ("messages" in fields):
        raise RequestError("the line must have exactly one of prompt, messages and body")
    if job.raw and "prompt" in fields:
        if fields.pop("images", None):
            raise RequestError("images: they need the chat template, which --raw leaves out", param="images")
        return _COMPLETE, fields
    if not isinstance(prompt := fields.pop("prompt", ""), str):
        raise RequestError("prompt: it must be text", param="prompt")
    messages = fields.pop("messages", [{"role": "user", "content": prompt}])
    if images := fields.pop("images", None):  # unlike a request's body, a line may name files
        messages = with_images(messages, images)
    system = fields.pop("system", job.system)
    if system is not None and isinstance(messages, list) and messages and not _instructs(messages[0]):
        messages = [{"role": "system", "content": system}, *messages]
    effort = {"reasoning_effort": job.reasoning_effort} if job.reasoning_effort else {}
    return _CHAT, {**effort, **fields, "messages": messages}


def _instructs(message: object) -> bool:
    return isinstance(message, dict) and message.get("role") in ("system", "developer")


async def _no_connection(*_: Any) -> NoReturn:
    raise AssertionError("a reply that is not streamed is returned, and not sent")
