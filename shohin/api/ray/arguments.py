"""The `args` of a Serve config, as settings."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

import msgspec

from shohin.api.cli.serve import NO_DEFAULT
from shohin.api.http.settings import ServerSettings
from shohin.errors import RequestError, SettingsError
from shohin.runtime.fields import parse_fields
from shohin.runtime.options import GenerationOptions
from shohin.runtime.settings import EngineSettings

KEY_VARIABLE = "SHOHIN_API_KEY"

_SET_ELSEWHERE = {
    "api_key": f"Ray shows and logs its config, so put the key in {KEY_VARIABLE}",
    "host": "set it in the config's http_options",
    "port": "set it in the config's http_options",
    "loop": "Ray runs on asyncio",
    "replicas": "set num_replicas on the deployment named Replica",
}


class _Access(msgspec.Struct):
    require_api_key: bool = False


class Arguments(NamedTuple):
    engine: EngineSettings
    server: ServerSettings
    defaults: dict[str, object]
    require_api_key: bool


def parse_arguments(args: Mapping[str, Any]) -> Arguments:
    left = {name.lower().replace("-", "_"): value for name, value in args.items()}
    for name in left.keys() & _SET_ELSEWHERE.keys():
        raise SettingsError(f"{name} does not belong in args: {_SET_ELSEWHERE[name]}")
    known: list[str] = []

    def take(kind: type[msgspec.Struct], but: Collection[str] = ()) -> dict[str, Any]:
        names = [name for name in kind.__struct_fields__ if name not in but]
        known.extend(names)
        return {name: left.pop(name) for name in names if name in left}

    def refusal(message: str, _name: str | None) -> SettingsError:
        return SettingsError(message)

    engine = EngineSettings.parse(take(EngineSettings))
    server = parse_fields(ServerSettings, take(ServerSettings), refusal)
    access = parse_fields(_Access, take(_Access), refusal)
    try:
        defaults = GenerationOptions.parse(take(GenerationOptions, but=NO_DEFAULT))
    except RequestError as error:
        raise SettingsError(str(error)) from None
    for name in left:
        nearest = get_close_matches(name, known, n=1)
        raise SettingsError(
            f"unknown setting {name!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else "")
        )
    return Arguments(engine, server, msgspec.structs.asdict(defaults), access.require_api_key)
