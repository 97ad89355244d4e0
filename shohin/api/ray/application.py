"""The Serve applications: the replicas alone, and the replicas behind a gateway that Ray's proxy calls."""

import asyncio
import os
import sys
from typing import Any

import msgspec
import ray
from quart import Quart
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle

from shohin.api.catalog.lineup import Lineup
from shohin.api.http.access import is_loopback
from shohin.api.http.app import create_app
from shohin.api.http.exchange import AsgiApp, Message, Receive, Send
from shohin.api.http.settings import ServerSettings
from shohin.api.ray.arguments import KEY_VARIABLE, parse_arguments
from shohin.api.ray.calls import DISCONNECT, start_call
from shohin.api.ray.fleet import Fleet
from shohin.api.ray.gateway import Gateway
from shohin.api.ray.replica import Replica, settle_in
from shohin.api.ray.router import PrefixRouter
from shohin.errors import SettingsError
from shohin.runtime.settings import EngineSettings

_SPARE_CALLS = 256  # beyond what an engine admits, so that it is the engine that refuses, and at once
_GATEWAY_CALLS = 8192


def build_app(args: dict[str, Any]) -> serve.Application:
    """The `import_path` of a Serve config. `args` are the settings of `shohin serve`, by name."""
    arguments = parse_arguments(args)
    replicas = bind_replicas(arguments.lineup, arguments.server)
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        name="Gateway",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_GATEWAY_CALLS,
        graceful_shutdown_timeout_s=arguments.server.drain_timeout,
    )
    return ingress.bind(replicas, arguments.server, arguments.lineup.engine, arguments.require_api_key)


def bind_replicas(lineup: Lineup, server: ServerSettings, **options: Any) -> serve.Application:
    """`options` are those of a Serve deployment."""
    engine = lineup.engine
    admitted = engine.max_sequences + engine.max_queued_requests
    deployment = serve.deployment(
        Replica,
        request_router_config=RequestRouterConfig(
            request_router_class=PrefixRouter, request_router_kwargs={"places": engine.max_sequences}
        ),
        max_ongoing_requests=admitted + _SPARE_CALLS,
        max_queued_requests=_GATEWAY_CALLS,
        health_check_period_s=1,
        health_check_timeout_s=10,
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=server.drain_timeout,
        **options,
    )
    # The gateway has seen to these, and so the key never reaches Ray.
    inner = msgspec.structs.replace(server, api_key=None, cors_origins=(), max_body_bytes=sys.maxsize)
    return deployment.bind(lineup, inner)


class Ingress:
    """A gateway in a process of Serve's."""

    async def __init__(  # type: ignore[misc]
        self,
        replicas: DeploymentHandle[Any],
        settings: ServerSettings,
        engine: EngineSettings,
        require_key: bool,
    ) -> None:
        settle_in(settings)
        key = os.environ.get(KEY_VARIABLE, "").strip() or None  # a Secret made from a file ends in a newline
        if require_key and not key:
            raise SettingsError(f"require_api_key is set, but {KEY_VARIABLE} is not, on the gateway's node")
        gateway = Gateway(msgspec.structs.replace(settings, api_key=key), engine)
        self._app = create_app(Quart, gateway, on_loopback=await _proxy_is_on_loopback())
        self._watching = await gateway.connect(Fleet(replicas))

    def __serve_build_asgi_app__(self) -> AsgiApp:
        async def app(scope: Message, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                await _answer_proxy(self._app, scope, receive, send)
            else:
                await self._app(scope, receive, send)

        return app  # not a method, which Uvicorn would take for an ASGI 2 application


def serve_controller() -> Any:
    """Raises ValueError if Serve is not running."""
    return ray.get_actor("SERVE_CONTROLLER_ACTOR", namespace="serve")


async def _proxy_is_on_loopback() -> bool:
    options = await serve_controller().get_http_config.remote()
    return is_loopback(options.host or "")


async def _answer_proxy(app: AsgiApp, scope: Message, receive: Receive, send: Send) -> None:
    inbox: asyncio.Queue[Message] = asyncio.Queue()

    async def fill_inbox() -> None:
        while (message := await receive())["type"] != DISCONNECT["type"]:
            inbox.put_nowait(message)
        inbox.put_nowait(DISCONNECT)

    async def send_without_id(message: Message) -> None:
        if "headers" in message:  # Ray's proxy adds the same one
            message["headers"] = [pair for pair in message["headers"] if pair[0] != b"x-request-id"]
        await send(message)

    filling = asyncio.create_task(fill_inbox())
    try:
        await asyncio.shield(start_call(app, scope, inbox, send_without_id))
    finally:
        filling.cancel()
        inbox.put_nowait(DISCONNECT)
