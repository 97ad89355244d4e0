"""The `args` of a Serve config, as settings."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from shohin.api.catalog.lineup import SETTING_NAMES, Lineup
from shohin.api.http.settings import ServerSettings
from shohin.api.ray.settings import check_replicable
from shohin.errors import SettingsError
from shohin.runtime.fields import check_known, parse_settings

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
    lineup: Lineup
    server: ServerSettings
    require_api_key: bool


def parse_arguments(args: Mapping[str, Any]) -> Arguments:
    given = {name.lower().replace("-", "_"): value for name, value in args.items()}
    for name in given.keys() & _SET_ELSEWHERE.keys():
        raise SettingsError(f"{name} does not belong in args: {_SET_ELSEWHERE[name]}")
    known = {*SETTING_NAMES, *ServerSettings.__struct_fields__, *_Access.__struct_fields__}
    check_known(given, known)
    lineup = Lineup.parse({name: value for name, value in given.items() if name in SETTING_NAMES})
    check_replicable(lineup)
    server, access = parse_settings(ServerSettings, given), parse_settings(_Access, given)
    return Arguments(lineup, server, access.require_api_key)
