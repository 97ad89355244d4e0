"""The one definition of the server's settings."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

Seconds = Annotated[float, Meta(ge=0, le=86400)]
Origin = Annotated[str, Meta(pattern=r"^(\*|[A-Za-z][\w+.-]*://[^/\s,]+/?)\Z")]


class ServerSettings(msgspec.Struct, frozen=True, kw_only=True):
    host: Annotated[str, Meta(min_length=1, description="The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535, description="The port to listen on; 0 takes a free one.")] = (
        8080
    )
    loop: Annotated[Literal["asyncio", "trio"], Meta(description="The event loop.")] = "asyncio"
    api_key: Annotated[
        Annotated[str, Meta(pattern=r"^[!-~]+\Z")] | None,
        Meta(description="Require this key on every route but the health checks."),
    ] = None
    cors_origins: Annotated[
        tuple[Origin, ...], Meta(description="Let pages from this origin call the server; * allows all.")
    ] = ()
    keep_alive: Annotated[
        Seconds, Meta(description="The longest silence in a stream, in seconds; 0 sends no comments.")
    ] = 15.0
    drain_timeout: Annotated[
        Seconds, Meta(description="Seconds that open requests get to finish after SIGTERM or Ctrl-C.")
    ] = 25.0
    max_body_bytes: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="The largest request body. Default: 64 MiB, of which all but 8 must be pictures."),
    ] = None
    max_messages: Annotated[
        int, Meta(ge=1, description="The most messages, items or blocks in a request.")
    ] = 4096
    max_tools: Annotated[int, Meta(ge=0, description="The most tools in a request.")] = 128
    max_stored_bytes: Annotated[
        int, Meta(ge=0, description="Memory for the responses that later ones may refer to; 0 stores none.")
    ] = 64 << 20
    log_format: Annotated[Literal["console", "json"], Meta(description="How log lines look.")] = "console"
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], Meta(description="The least severe lines to log.")
    ] = "info"

    max_image_pixels: Annotated[
        int, Meta(ge=1, description="The largest picture that a request may ask for, as width times height.")
    ] = 1024 * 1024
    max_queued_images: Annotated[
        int, Meta(ge=0, description="Image requests that may wait for their turn; further ones are refused.")
    ] = 8
