"""From a server's settings to the models that it offers. Nothing here opens a file."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta
from msgspec.structs import asdict

from shohin.api.spellings import fields_of, read_value
from shohin.errors import RequestError, SettingsError
from shohin.image.settings import ImageSettings, RenderOptions
from shohin.retrieval.settings import EncoderSettings, Pooling
from shohin.runtime.fields import check_known, parse_settings
from shohin.runtime.options import PER_REQUEST, GenerationOptions
from shohin.runtime.settings import EngineSettings

Values = dict[str, Any]
Name = Annotated[str, Meta(min_length=1)]

# `max_tokens` is the engine's ceiling here, and a default constraint would clash with a request's own.
NO_DEFAULT = PER_REQUEST | {"max_tokens", "regex", "choice", "grammar", "json_schema", "json_object"}

_FOR_ALL = ("threads", "metrics_prefix")
_FOR_THE_FIRST = (
    "model",
    "tokenizer",
    "chat_template",
    "mmproj",
    "quantize",
    "draft",
    "context_length",
    "pooling",
)


class ModelSettings(msgspec.Struct, frozen=True, kw_only=True):
    extra_model: Annotated[
        tuple[Name, ...], Meta(description="Another model to serve, which loads when it is first asked for.")
    ] = ()
    models: Annotated[
        dict[Name, Values] | None,
        Meta(description="Models by name, each with its own model, aliases and settings."),
    ] = None
    pooling: Annotated[
        Pooling | None, Meta(description="Serve the model as an encoder that pools so, or with rank scores.")
    ] = None
    image_model: Annotated[
        Name | None,
        Meta(
            description="The model that renders pictures. A Bonsai Image MLX pack: a folder, or owner/repo."
        ),
    ] = None


class _Aliases(msgspec.Struct):
    aliases: tuple[Name, ...] = ()


class Offer(msgspec.Struct, frozen=True):
    settings: Values  # for whichever class its files turn out to need
    defaults: Values  # for the options that a request leaves out
    names: tuple[str, ...] = ()  # those that the table gives it
    is_image: bool = False


class Lineup(msgspec.Struct, frozen=True):
    engine: EngineSettings  # of the first model, and so also those that hold for all
    offers: tuple[Offer, ...]

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        """`values` are any of `SETTING_NAMES`. Raises SettingsError for a bad one."""
        check_known(values, SETTING_NAMES)
        chosen = parse_settings(ModelSettings, values)
        table = {name: _respelt(name, row) for name, row in (chosen.models or {}).items()}
        images = []
        if chosen.image_model:
            shared = {**values, "model": chosen.image_model}
            images.append(_offer(shared, *_take_row(table, chosen.image_model), is_image=True))
        first = parse_settings(EngineSettings, values).model or next(iter(table), None)
        offers = [_offer({**values, "model": first}, *_take_row(table, first))]
        shared = {name: value for name, value in values.items() if name not in _FOR_THE_FIRST}
        for source in dict.fromkeys(chosen.extra_model):
            if source != first:
                offers.append(_offer({**shared, "model": source}, *_take_row(table, source)))
        offers += [_offer({**shared, "model": name}, name, row) for name, row in table.items()]
        _check_distinct(
            [name for each in offers + images for name in each.names or [each.settings["model"]] if name]
        )
        return cls(parse_settings(EngineSettings, offers[0].settings), (*offers, *images))

    @property
    def has_several(self) -> bool:
        """The image model does not count, since only its own route could mean it."""
        return sum(not offer.is_image for offer in self.offers) > 1


_TEXT_NAMES = {*EngineSettings.__struct_fields__, *EncoderSettings.__struct_fields__}
_TEXT_NAMES |= set(GenerationOptions.__struct_fields__) - NO_DEFAULT
_IMAGE_NAMES = {*ImageSettings.__struct_fields__, *RenderOptions.__struct_fields__} - {"seed"}
SETTING_NAMES = frozenset({*ModelSettings.__struct_fields__, *_TEXT_NAMES, *_IMAGE_NAMES})


def plain_name(name: str) -> str:
    """Names are the same whatever their case, and with or without the tag that Ollama's clients add."""
    return name.casefold().removesuffix(":latest")


def _take_row(table: dict[str, Values], source: str | None) -> tuple[str | None, Values]:
    """A model that is named at the top, and also in the table, is one model."""
    rows = (name for name, row in table.items() if row.get("model") == source and source)
    name = source if source in table else next(rows, None)
    return name, table.pop(name) if name else {}


def _offer(shared: Mapping[str, object], name: str | None, row: Values, *, is_image: bool = False) -> Offer:
    known = _IMAGE_NAMES if is_image else _TEXT_NAMES

    def checked(row: Values) -> tuple[Values, Values]:
        values = {key: value for key, value in {**shared, **row}.items() if key in known}
        if is_image:
            image, picture = parse_settings(ImageSettings, values), parse_settings(RenderOptions, values)
            return asdict(image), asdict(picture)
        options = {key: values.get(key) for key in GenerationOptions.__struct_fields__} | {"max_tokens": None}
        engine = EngineSettings.parse({key: values.get(key) for key in EngineSettings.__struct_fields__})
        pooling = parse_settings(ModelSettings, values).pooling
        return asdict(engine) | {"pooling": pooling}, asdict(GenerationOptions.parse(options))

    place = ""
    try:
        checked({})  # so that a mistake at the top is not blamed on the table
        place = f"models.{name}: "
        for key in row.keys() & _FOR_ALL:
            raise SettingsError(f"{key} is for all models, so it goes at the top")
        check_known(row, {*known, "aliases"})
        row = {key: _read(key, value) for key, value in row.items()}
        names = (name, *parse_settings(_Aliases, row).aliases) if name else ()
        return Offer(*checked(row), names, is_image)
    except (SettingsError, RequestError) as error:
        raise SettingsError(f"{place}{error}") from None


def _read(key: str, value: object) -> object:
    """A row's value, read as at the top of the file. Where two kinds have the key, the first is meant."""
    kinds = EngineSettings, ModelSettings, GenerationOptions, ImageSettings, RenderOptions, _Aliases
    kind, field = next((kind, field) for kind in kinds for field in fields_of(kind) if field.name == key)
    return None if value is None else read_value(kind, field, value, key)


def _respelt(name: str, row: Values) -> Values:
    values = {key.lower().replace("-", "_"): value for key, value in row.items()}
    if len(values) < len(row):
        raise SettingsError(f"models.{name}: a key is set twice")
    for key, value in row.items():
        if isinstance(value, dict) and key.lower().replace("-", "_") not in SETTING_NAMES:
            raise SettingsError(f'a name with a dot needs quotes, as in [models."{name}.{key}"]')
    return values


def _check_distinct(names: list[str]) -> None:
    plain = [plain_name(name) for name in names]
    for name in names:
        if plain.count(plain_name(name)) > 1:
            raise SettingsError(f"the name {name!r} is given twice; letter case and :latest do not count")
