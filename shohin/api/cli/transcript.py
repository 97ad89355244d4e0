"""The messages of a chat, and the file that `/save` makes of them."""

import json
from pathlib import Path
from typing import Any, Literal

import msgspec

from shohin.api.cli.config import read_text
from shohin.errors import SettingsError
from shohin.runtime.fields import explain
from shohin.saving import check_replaceable, claim, durable_file, partial_path

_FORMAT = "shohin-chat"
_VERSION = 1
_MOST_BYTES = 1 << 30


class ChatMessage(msgspec.Struct, frozen=True, omit_defaults=True):
    """In the shape that `Engine.chat` takes."""

    role: Literal["user", "assistant"]
    content: str
    reasoning_content: str = ""
    images: tuple[bytes, ...] = ()  # whole files, which are saved in base64


class Transcript(msgspec.Struct, frozen=True):
    model: str
    settings: dict[str, Any]  # the system message, and what `/set` has changed
    messages: list[ChatMessage]


def for_engine(system: str | None, messages: list[ChatMessage]) -> list[dict[str, Any]]:
    said: list[dict[str, Any]] = msgspec.to_builtins(messages, builtin_types=[bytes])
    return [{"role": "system", "content": system}, *said] if system else said


def save_transcript(transcript: Transcript, path: Path, *, replace: bool) -> None:
    fields = {"format": _FORMAT, "version": _VERSION, **msgspec.to_builtins(transcript)}
    text = json.dumps(fields, ensure_ascii=False, indent=2) + "\n"
    try:
        with partial_path(path.parent) as partial:
            with durable_file(partial) as file:
                file.write(text.encode(errors="backslashreplace"))
            if replace:
                check_replaceable(path)
                partial.replace(path)
            elif not claim(path, partial):
                raise SettingsError(f"{path} exists, and is not this conversation's; choose another name")
    except OSError as error:
        raise SettingsError(f"cannot write {path}: {error.strerror}") from None


def load_transcript(path: Path) -> Transcript:
    text = read_text(str(path), _MOST_BYTES)
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
        raise SettingsError(f"{path} is not a conversation that /save wrote")
    if (version := fields.get("version")) != _VERSION:
        raise SettingsError(f"{path} has version {version!r} of the format, and this Shohin reads {_VERSION}")
    try:
        return msgspec.convert(fields, Transcript)
    except msgspec.ValidationError as error:
        place, problem = explain(error)
        raise SettingsError(": ".join(filter(None, (str(path), place.lstrip("."), problem)))) from None
