"""Reading a request's JSON within the server's limits."""

import codecs
import re
from functools import cache
from typing import Any, TypeVar

import anyio
import msgspec
from anyio.lowlevel import RunVar
from quart import request
from werkzeug.exceptions import RequestTimeout

from shohin.api.http.errors import HttpError
from shohin.errors import RequestError
from shohin.runtime.fields import parse_fields

MAX_NESTING = 64
# Routes read these on the event loop, where millions would stall every stream.
MAX_FIELDS = 1000
MAX_CONTAINERS = 100_000
UPLOAD_SECONDS = 60

_INLINE_BYTES = 64 << 10  # a larger body is examined off the event loop
# One at a time. Decoding holds the GIL, so more threads would gain nothing, and on asyncio they would stay.
_decoding: RunVar[anyio.CapacityLimiter] = RunVar("decoding")
# Up to half of a surrogate pair, which JavaScript writes when it cuts an emoji in two.
_BEFORE_HALF = re.compile(
    rb"(?i)((?:[^\\]++|\\(?!ud[89a-f]).|\\ud[89ab]..\\ud[c-f]..)*+)(?:(\\ud[89a-f][0-9a-f]{2})|.*)", re.DOTALL
)

Fields = dict[str, Any]
Shape = TypeVar("Shape", bound=msgspec.Struct)


async def read_fields(max_bytes: int) -> Fields:
    """The body's JSON object, without its nulls. The content type is not looked at."""
    body = await _receive(max_bytes)
    if len(body) < _INLINE_BYTES:
        return _decode(body)
    if _decoding.get(None) is None:
        _decoding.set(anyio.CapacityLimiter(1))
    return await anyio.to_thread.run_sync(_decode, body, limiter=_decoding.get())


def parse(shape: type[Shape], fields: Fields) -> Shape:
    for name in _required(shape):
        if name not in fields:
            raise RequestError(f"{name}: this field is required", param=name)
    return parse_fields(shape, fields, lambda message, name: RequestError(message, param=name))


@cache
def _required(shape: type[msgspec.Struct]) -> list[str]:
    return [field.name for field in msgspec.structs.fields(shape) if field.required]


async def _receive(max_bytes: int) -> bytes:
    # Quart 0.23 applies its own limit to a chunked body only after it has buffered all of it.
    too_large = HttpError(413, f"the body is larger than {max_bytes} bytes", code="request_too_large")
    if (request.content_length or 0) > max_bytes:
        raise too_large
    body = bytearray()
    with anyio.move_on_after(UPLOAD_SECONDS):
        async for piece in request.body:
            body += piece
            if len(body) > max_bytes:
                raise too_large
        return bytes(body)
    raise RequestTimeout


def _load(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except msgspec.DecodeError:
        return msgspec.json.decode(_BEFORE_HALF.sub(lambda m: m[1] + rb"\ufffd" if m[2] else m[0], body))


def _decode(body: bytes) -> Fields:
    too_deep = RequestError(f"the body is nested more than {MAX_NESTING} levels deep")
    try:
        fields = _load(body.removeprefix(codecs.BOM_UTF8))
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    if len(fields) > MAX_FIELDS:
        raise RequestError(f"the body has more than {MAX_FIELDS:,} fields")
    level: list[Any] = [fields]
    containers = 0
    for _ in range(MAX_NESTING):
        members = (m for node in level for m in (node.values() if isinstance(node, dict) else node))
        if not (level := [member for member in members if isinstance(member, dict | list)]):
            return {name: value for name, value in fields.items() if value is not None}
        if (containers := containers + len(level)) > MAX_CONTAINERS:
            raise RequestError(f"the body has more than {MAX_CONTAINERS:,} objects and arrays")
    raise too_deep
