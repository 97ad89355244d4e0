"""A message's pictures, and their bytes. Text in a message is never a path, since anyone may send it."""

import binascii
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from shohin.errors import RequestError

MOST_BYTES = 256 << 20

Source = str | bytes | bytearray | memoryview | os.PathLike[str] | Image.Image  # text is base64

_KINDS = "image", "image_url", "input_image"
_OBJECTS = bytes, bytearray, memoryview, os.PathLike, Image.Image
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_ADDRESS = re.compile(r"\s*(\w{1,16}://|(file|blob):)", re.IGNORECASE)
_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_SLICE = 1 << 20  # characters, between which other threads get the GIL
_MOST_SEARCHED = 4096  # messages or parts, on the event loop


class UnusablePictureError(Exception):
    """Says why, and never quotes the picture."""


def source_in(part: Any) -> Source | None:
    """The picture in a part, as OpenAI, Anthropic, MCP or transformers writes it. Empty if it lacks one."""
    match part:
        case {"type": kind} if kind in _KINDS:
            outer = part.get("image_url") or part.get("source") or part
            held = map(outer.get, ("url", "data", "image", "path")) if isinstance(outer, Mapping) else [outer]
            return next((each for each in held if isinstance(each, (str, *_OBJECTS))), "")
    return part if isinstance(part, _OBJECTS) else None


def image_parts(images: object) -> list[dict[str, object]]:
    """A message's `images`, which is where Ollama has them, as parts of its content."""
    return [{"type": "image", "image": each} for each in listed(images)]


def sources_in(messages: object) -> Iterator[object]:
    """Those of messages that have yet to be checked."""
    return filter(None, _search(messages))


def may_have_pictures(messages: object) -> bool:
    """Quickly: messages that are too long to search are taken to have some."""
    return any(found or count > _MOST_SEARCHED for count, found in enumerate(_search(messages)))


def _search(messages: object) -> Iterator[object]:
    """For each message and part, its picture or None. Anthropic's user hands back a tool's result."""
    for message in listed(messages):
        yield None
        if isinstance(message, Mapping):
            yield from listed(message.get("images"))
            for part in listed(message.get("content")):
                match message, part:
                    case {"role": "user"}, {"type": "tool_result", "content": [_, *_] as inner}:
                        yield from map(source_in, inner)
                    case _:
                        yield source_in(part)


def with_images(messages: object, images: object) -> list[Any]:
    """The last message of the user's gains them. They never come from a client, so text may be a path."""
    sources = [
        Path(each) if isinstance(each, str) and not (_DATA_URL.match(each) or _ADDRESS.match(each)) else each
        for each in listed(images)
    ]
    shown = listed(messages)
    for at, message in reversed(list(enumerate(shown))):
        if isinstance(message, Mapping) and str(message.get("role")).lower() == "user":
            shown[at] = {**message, "images": listed(message.get("images")) + sources}
            return shown
    raise RequestError("images: they need a message of the user's to go with", param="images")


def listed(value: object) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None or (isinstance(value, str) and not value) else [value]


def file_of(source: Source) -> bytes | Image.Image:
    match source:
        case str():
            return _from_base64(source)
        case os.PathLike():
            return _from_disk(source)
        case Image.Image():
            return source
    return bytes(source)


def _from_base64(text: str) -> bytes:
    """With or without padding and line breaks, and in either alphabet."""
    if _ADDRESS.match(text):
        raise UnusablePictureError("no URL is fetched; send the picture itself, in base64")
    if not text:
        raise UnusablePictureError("a picture must be base64 or, in Python, a path, bytes or a Pillow image")
    start = prefix.end() if (prefix := _DATA_URL.match(text)) else 0
    pieces, rest = [], b""
    try:
        for at in range(start, len(text), _SLICE):
            rest += text[at : at + _SLICE].encode().translate(_TO_STANDARD, b"= \t\r\n")
            whole = len(rest) - len(rest) % 4
            pieces.append(binascii.a2b_base64(rest[:whole], strict_mode=True))
            rest = rest[whole:]
        return b"".join([*pieces, binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True)])
    except ValueError:
        advice = "" if prefix else "; text is never opened as a file, though in Python a pathlib.Path is"
        raise UnusablePictureError(f"the picture is not valid base64{advice}") from None


def _from_disk(source: os.PathLike[str]) -> bytes:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises for an unknown user)
    try:
        if path.stat().st_size > MOST_BYTES:
            raise UnusablePictureError(f"{path} is larger than {MOST_BYTES >> 20} MiB")
        if not path.is_file():  # a pipe could keep every other picture waiting
            raise UnusablePictureError(f"{path} is not a file")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise UnusablePictureError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
