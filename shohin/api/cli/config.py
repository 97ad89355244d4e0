"""Settings from flags, then SHOHIN_* variables, then a TOML file."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from shohin.api.catalog.lineup import ModelSettings
from shohin.api.cli.chat_settings import ChatSettings
from shohin.api.cli.display import DisplaySettings
from shohin.api.http.settings import ServerSettings
from shohin.api.ray.settings import ReplicaSettings
from shohin.api.spellings import read_value
from shohin.errors import SettingsError
from shohin.image.settings import ImageSettings, RenderOptions
from shohin.runtime.fields import check_known
from shohin.runtime.options import PER_REQUEST, GenerationOptions
from shohin.runtime.settings import EngineSettings

Settings = TypeVar("Settings", bound=msgspec.Struct)

# Options that a person gives as the path of a file.
FROM_FILE = frozenset({"grammar", "json_schema"})
MAX_TEXT_BYTES = 8 << 20

KINDS = (
    *(ImageSettings, RenderOptions, DisplaySettings, GenerationOptions, ChatSettings),
    *(EngineSettings, ModelSettings, ServerSettings, ReplicaSettings),
)
_KEYS = {name for kind in KINDS for name in kind.__struct_fields__} - PER_REQUEST


def decode_text(raw: bytes, source: str) -> str:
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        problem = f"{error.reason} at byte {error.start}"
        raise SettingsError(f"{source} is not UTF-8 text ({problem}); save it as UTF-8") from None


def read_text(path: str, most_bytes: int = MAX_TEXT_BYTES) -> str:
    return decode_text(read_bytes(path, most_bytes), path)


def read_bytes(path: str, most: int) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            raw = bytearray()
            while len(raw) <= most and (piece := file.read(1 << 20)):  # a read allocates all that it asks for
                raw += piece
    except (OSError, ValueError, RuntimeError) as error:  # a name may hold a NUL, or ~ and no user's name
        raise SettingsError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if len(raw) > most:
        raise SettingsError(f"{path} is larger than {most >> 20} MiB")
    return bytes(raw)


def read_config(path: str) -> dict[str, Any]:
    """The file's settings. One file serves every command, so a key is unknown only if none takes it."""
    try:
        table = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SettingsError(f"{path} is not valid TOML: {error}") from None
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name in values:
            raise SettingsError(f"{path}: {name} is set twice")
        if name not in _KEYS and isinstance(value, dict):
            raise SettingsError(f"{path}: unknown table {key!r}; settings go at the top, under no [heading]")
        values[name] = value
    check_known(values, _KEYS, lambda message, _: SettingsError(f"{path}: {message}"), "key")
    return values


def resolve(
    kind: type[Settings], fields: list[inspect.Field], flags: Mapping[str, Any], config: Mapping[str, Any]
) -> Settings:
    """Build `kind`, taking each of `fields` from the first source that has it."""
    values = {}
    for field in fields:
        name, variable = field.name, f"SHOHIN_{field.name.upper()}"
        sources = {
            flag_name(name): flags.get(name),
            variable: os.environ.get(variable) or None,
            f"{name} in the config file": config.get(name),
        }
        for source, value in sources.items():
            if value is not None:
                values[name] = read_option(kind, field, value, source)
                break
    return kind(**values)


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def read_option(kind: type[msgspec.Struct], field: inspect.Field, value: Any, source: str) -> Any:
    """As `read_value`, but the text of the file for an option that is given as a path."""
    is_path = field.name in FROM_FILE and isinstance(value, str)
    return read_text(value) if is_path else read_value(kind, field, value, source)
