"""The one definition of the settings that spread a server over replicas."""

from typing import Annotated

import msgspec
from msgspec import Meta

from shohin.api.catalog.lineup import Lineup
from shohin.errors import SettingsError


class ReplicaSettings(msgspec.Struct, frozen=True, kw_only=True):
    replicas: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        Meta(description="Run this many engines on Ray Serve. Default: one engine, without Ray."),
    ] = None
    ray_address: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(description="The HOST:PORT of a Ray cluster for the replicas, or auto. Default: a private Ray."),
    ] = None


def check_replicable(lineup: Lineup) -> None:
    """Replicas on one node share no memory budget, so they could not make room for each other."""
    if lineup.has_several:
        raise SettingsError(
            "replicas serve one model, and any image model; start a server for each other one"
        )
