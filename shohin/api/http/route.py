"""One row of a table of routes."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from shohin.api.http.body import Fields
from shohin.api.http.errors import ErrorShape
from shohin.api.http.events import EVENT_STREAM
from shohin.api.http.service import Service

OPENAI_ERRORS = ErrorShape()


@dataclass(frozen=True)
class Route:
    path: str
    summary: str
    view: Callable[[Service, Fields], Awaitable[Any]]  # gives a body, or a body and a status
    reply: Any  # the type of the body: JSON, unless it is `str`
    request: type[msgspec.Struct] | None = None  # a route that takes one is a POST
    public: bool = False  # needs no API key
    deletes: bool = False
    errors: ErrorShape = OPENAI_ERRORS
    stream_type: str = EVENT_STREAM

    # What a gateway needs to choose a replica, so that it need know no protocol.
    prompt: tuple[str, ...] = ()  # the fields that make the prompt, in the order of a template
    home: Callable[[Fields], str | None] | None = None  # finds the replica that has what a request needs

    @property
    def method(self) -> str:
        return "POST" if self.request else "DELETE" if self.deletes else "GET"
