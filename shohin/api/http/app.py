"""The Quart application, for either event loop."""

from functools import partial
from typing import Any, Protocol, runtime_checkable

import msgspec
from quart import Quart, Response, current_app, request

from shohin.api.http import openapi, ui
from shohin.api.http.access import Guard
from shohin.api.http.body import Fields, read_fields
from shohin.api.http.errors import HttpError, as_http_error
from shohin.api.http.exchange import AsgiApp, Exchanges, Message, Receive, Send, current_exchange
from shohin.api.http.route import Route
from shohin.api.http.routes import ROUTES, errors_at
from shohin.api.http.service import Service
from shohin.runtime.logs import get_log

log = get_log(__name__)

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PROBES = {route.path: route for route in ROUTES if route.public}
_FOR_QUART = (b"origin", b"content-length", b"transfer-encoding")  # a page to check, or a body to take


@runtime_checkable
class Relay(Protocol):
    """A service that answers every route itself, in place of the route's view."""

    async def answer(self, route: Route, fields: Fields) -> Any: ...


def create_app(framework: type[Quart], service: Service, *, on_loopback: bool = False) -> Exchanges:
    settings = service.settings
    app = framework(__name__, static_folder=None)
    app.config.update(RESPONSE_TIMEOUT=None, MAX_CONTENT_LENGTH=None)  # `read_fields` has the limit
    public = {route.path for route in ROUTES if route.public} | ui.add_page(app)
    app.before_request(_name_route)
    app.before_request(Guard(settings, public, on_loopback=on_loopback).check)

    @app.get("/openapi.json")
    async def description() -> Response:
        return _response(openapi.describe(ROUTES, keyed=settings.api_key is not None))

    for route in ROUTES:
        view = partial(_serve, route, service)
        app.add_url_rule(route.path, f"{route.method} {route.path}", view, methods=[route.method])
    app.register_error_handler(Exception, _refuse)
    return Exchanges(partial(_answer_probes_first, app, service), service.meters.count_reply)


async def _answer_probes_first(
    app: AsgiApp, service: Service, scope: Message, receive: Receive, send: Send
) -> None:
    """A health check that no page sent needs no guard, and Quart would be most of its cost."""
    scope = ui.lead_browser_to_page(scope)
    route = _PROBES.get(scope["path"]) if scope.get("method") == "GET" else None
    if route is None or any(name in _FOR_QUART for name, _ in scope["headers"]):
        await app(scope, receive, send)
        return
    current_exchange.get().route = route.path
    health, status = await route.view(service, {})
    body = msgspec.json.encode(health)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def _name_route() -> None:
    if request.url_rule:
        current_exchange.get().route = request.url_rule.rule


async def _serve(route: Route, service: Service, /, **path_fields: str) -> Response:
    fields = await read_fields(service.settings.max_body_bytes) if route.request else path_fields
    answer = await (
        service.answer(route, fields) if isinstance(service, Relay) else route.view(service, fields)
    )
    if isinstance(answer, Response):
        return answer
    return _response(*answer) if isinstance(answer, tuple) else _response(answer)


async def _refuse(error: Exception) -> Response:
    if (failure := as_http_error(error)) is None:
        log.error("unexpected error", exc_info=error)
        failure = HttpError(500, "internal error; the server's log has the details", code="internal_error")
    failure.note()
    errors = errors_at(request.path)
    if current_exchange.get().started:
        return _response(errors.event(failure, b""))
    return _response(errors.body(failure), failure.status, failure.headers)


def _response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Bytes end a stream, text is metrics, and anything else is JSON."""
    data = body if isinstance(body, bytes | str) else msgspec.json.encode(body)
    content_type = _METRICS_TYPE if isinstance(body, str) else "application/json"
    return current_app.response_class(data, status, headers, content_type=content_type)
