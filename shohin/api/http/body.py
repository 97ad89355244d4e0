"""Reading a request's JSON within the server's limits."""

import codecs
import re
from functools import cache
from typing import Any, TypeVar

import anyio
import msgspec
import numpy as np
from anyio.lowlevel import RunVar
from quart import request
from werkzeug.exceptions import RequestTimeout

from shohin.api.http.errors import HttpError
from shohin.chat.pictures.sources import listed, sources_in
from shohin.errors import RequestError
from shohin.runtime.fields import bad_request, parse_fields

# Unless the operator sets a limit. Text costs far more than a picture of the same size.
MAX_BYTES = 64 << 20
MAX_BYTES_BESIDE_PICTURES = 8 << 20
MAX_NESTING = 64
# Routes read these on the event loop, where millions would stall every stream.
MAX_FIELDS = 1000
MAX_CONTAINERS = 100_000
MAX_KEYS = 160_000  # room for a bias on each of Qwen3's tokens
MAX_VALUES = 1_000_000
UPLOAD_SECONDS = 60

_SLICE_BYTES = 1 << 20
_INLINE_BYTES = 64 << 10  # a larger body is examined off the event loop
# One at a time. Decoding holds the GIL, so more threads would gain nothing, and on asyncio they would stay.
_decoding: RunVar[anyio.CapacityLimiter] = RunVar("decoding")
# Half of a surrogate pair is what JavaScript writes when it cuts an emoji in two. Text comes in short runs,
# between which other threads get the GIL.
_TEXT_OR_HALF = re.compile(
    rb"(?is)((?:[^\\]{1,64}+|\\(?!ud[89a-f]).|\\ud[89ab]..\\ud[c-f]..){1,1024}+)|\\ud[89a-f][0-9a-f]{2}"
)

Fields = dict[str, Any]
Shape = TypeVar("Shape", bound=msgspec.Struct)


async def read_fields(max_bytes: int | None) -> Fields:
    """The body's JSON object, without its nulls. The content type is not looked at."""
    body = await _receive(max_bytes or MAX_BYTES)
    if len(body) < _INLINE_BYTES:
        return decode_fields(body)
    if _decoding.get(None) is None:
        _decoding.set(anyio.CapacityLimiter(1))
    is_large = max_bytes is None and len(body) > MAX_BYTES_BESIDE_PICTURES
    decode = _decode_with_pictures if is_large else decode_fields
    return await anyio.to_thread.run_sync(decode, body, limiter=_decoding.get())


def parse(shape: type[Shape], fields: Fields) -> Shape:
    for name in _required(shape):
        if name not in fields:
            raise RequestError(f"{name}: this field is required", param=name)
    return parse_fields(shape, fields, bad_request)


@cache
def _required(shape: type[msgspec.Struct]) -> list[str]:
    return [field.name for field in msgspec.structs.fields(shape) if field.required]


async def _receive(max_bytes: int) -> bytearray:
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
        return body
    raise RequestTimeout


def _decode_with_pictures(body: bytes | bytearray) -> Fields:
    fields = decode_fields(body)
    items = [item for item in listed(fields.get("input")) if isinstance(item, dict)]
    outputs = [{"content": item.get("output")} for item in items]
    holders = [*listed(fields.get("messages")), *items, *outputs, {"images": fields.get("images")}]
    pictures = sum(len(each) for each in sources_in(holders) if isinstance(each, str))
    if len(body) - pictures > MAX_BYTES_BESIDE_PICTURES:
        problem = f"the body is larger than {MAX_BYTES_BESIDE_PICTURES} bytes, not counting its pictures"
        raise HttpError(413, problem, code="request_too_large")
    return fields


def _load(body: memoryview) -> Any:
    try:
        return msgspec.json.decode(body)
    except msgspec.DecodeError:
        return msgspec.json.decode(_TEXT_OR_HALF.sub(lambda found: found[1] or rb"\ufffd", body))


def _outside_strings(body: bytes | bytearray) -> bytes:
    """A slice at a time, so that other threads get the GIL."""
    pieces, start, in_string = [], 0, False
    while start < len(body):
        piece = body[start : start + _SLICE_BYTES].replace(rb"\\", b"").replace(rb"\"", b"")
        start += _SLICE_BYTES - piece.endswith(b"\\")  # half an escape is read again with the rest of it
        if not in_string or b'"' in piece:
            text = np.frombuffer(piece, np.uint8)
            pieces.append(text[np.logical_xor.accumulate(text == ord('"')) == in_string].tobytes())
            in_string ^= piece.count(b'"') % 2 == 1
    return b"".join(pieces)


def _check_counts(body: bytes | bytearray, name: str) -> None:
    """By its punctuation, since decoding is one call that holds the GIL for as long as there are values."""
    marks = np.frombuffer(_outside_strings(body), np.uint8) | 0x20  # which turns brackets into braces
    opens = marks == ord("{")
    for found, most, what in (
        (opens, MAX_CONTAINERS, "objects and arrays"),
        (marks == ord(":"), MAX_KEYS, "keys"),
        (marks == ord(","), MAX_VALUES, "values"),
    ):
        if np.count_nonzero(found) > most:
            raise RequestError(f"{name} has more than {most:,} {what}")
    depths = np.where(opens[opens | (marks == ord("}"))], 1, -1).cumsum()
    if depths.max(initial=0) > MAX_NESTING:
        raise RequestError(f"{name} is nested more than {MAX_NESTING} levels deep")


def decode_fields(body: bytes | bytearray, name: str = "the body") -> Fields:
    """A JSON object, without its nulls. Errors call it `name`."""
    _check_counts(body, name)
    try:
        fields = _load(memoryview(body)[len(codecs.BOM_UTF8) if body.startswith(codecs.BOM_UTF8) else 0 :])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError(f"{name} must be a JSON object")
    if len(fields) > MAX_FIELDS:
        raise RequestError(f"{name} has more than {MAX_FIELDS:,} fields")
    return {name: value for name, value in fields.items() if value is not None}
