"""Flags made from the Structs that define the settings, so that a new field is a new flag."""

import inspect
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import wraps
from typing import Annotated, Any, get_args, get_origin

import msgspec
import typer
from msgspec import inspect as types

from shohin.api.cli.config import FROM_FILE, flag_name, read_config, resolve
from shohin.api.spellings import fields_of, plain_type
from shohin.errors import SettingsError
from shohin.runtime.options import PER_REQUEST, GenerationOptions
from shohin.runtime.settings import EngineSettings


@dataclass(frozen=True)
class Omit:
    """In `Annotated[SomeSettings, Omit(...)]`, the fields that a command leaves at their defaults."""

    names: Collection[str]


SERVING_ONLY = frozenset(
    {"max_sequences", "streaming_step_tokens", "max_queued_requests", "max_queued_tokens", "max_tokens"}
    | {"stream_buffer", "reader_timeout", "metrics_prefix"}
)
SoloSettings = Annotated[EngineSettings, Omit(SERVING_ONLY)]
SoloOptions = Annotated[GenerationOptions, Omit(PER_REQUEST)]

_SHORT_FLAGS = {"model": ["-m"]}
# Given twice, any other flag takes the later value. That would lose a model that was meant to be served.
_ONLY_ONCE = {"model": "; `serve` takes more as --extra-model", "image_model": ""}
_METAVARS = {types.IntType: "N", types.FloatType: "X", types.DictType: "JSON"}
_CONFIG_HELP = "A TOML file of settings. SHOHIN_* variables outrank it, and flags outrank both."


def with_settings_flags(command: Callable[..., None], *, model_argument: bool = False) -> Callable[..., None]:
    """Replace each parameter whose type is a Struct by a flag for each of its fields, and add --config.

    With `model_argument`, the model may also be given with no flag before it.
    """
    groups: dict[str, tuple[type[msgspec.Struct], list[types.Field]]] = {}
    own: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        hint = parameter.annotation
        kind, *marks = get_args(hint) if get_origin(hint) is Annotated else (hint,)
        if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
            groups[parameter.name] = kind, _fields(kind, marks)
        else:
            own.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @wraps(command)
    def invoke(config: str | None, bare_model: str | None = None, **flags: Any) -> None:
        if bare_model is not None:
            flags["model"] = [bare_model, *(flags["model"] or ())]
        for name, hint in _ONLY_ONCE.items():
            if isinstance(given := flags.get(name), list):
                if len(set(given)) > 1:
                    raise SettingsError(f"{flag_name(name)} is given more than once{hint}")
                flags[name] = given[0]
        path = config or os.environ.get("SHOHIN_CONFIG")
        saved = read_config(path) if path else {}
        settings = {name: resolve(kind, fields, flags, saved) for name, (kind, fields) in groups.items()}
        command(**settings, **{parameter.name: flags[parameter.name] for parameter in own})

    config = _parameter("config", str, typer.Option("--config", metavar="FILE", help=_CONFIG_HELP))
    parameters = [*own, *(_flag(field) for _, fields in groups.values() for field in fields), config]
    if model_argument:
        parameters.append(_parameter("bare_model", str, typer.Argument(metavar="MODEL", help="As --model.")))
    invoke.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    invoke.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return invoke


def _fields(kind: type[msgspec.Struct], marks: list[Omit]) -> list[types.Field]:
    return [field for field in fields_of(kind) if not any(field.name in mark.names for mark in marks)]


def _flag(field: types.Field) -> inspect.Parameter:
    """Values arrive as text, so that one piece of code checks flags, variables and files alike."""
    plain, name = plain_type(field.type), flag_name(field.name)
    described = field.type.extra_json_schema if isinstance(field.type, types.Metadata) else None
    text = (described or {}).get("description", "")
    if isinstance(plain, types.BoolType):
        text += f" Default: {'on' if field.default else 'off'}."
        return _parameter(field.name, bool, typer.Option(f"{name}/--no-{name[2:]}", help=text))
    if repeatable := isinstance(plain, types.CollectionType):
        text += " May be repeated."
    elif field.default is not None:
        text += f" Default: {field.default}."
    choices = [str(value) for value in plain.values] if isinstance(plain, types.LiteralType) else []
    metavar = "FILE" if field.name in FROM_FILE else "|".join(choices) or _METAVARS.get(type(plain), "TEXT")
    names = name, *_SHORT_FLAGS.get(field.name, ())
    option = typer.Option(
        *names, metavar=metavar, help=text, autocompletion=(lambda: choices) if choices else None
    )
    return _parameter(field.name, list[str] if repeatable or field.name in _ONLY_ONCE else str, option)


def _parameter(name: str, kind: Any, option: Any) -> inspect.Parameter:
    hint = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)
