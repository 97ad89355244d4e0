"""The one definition of the settings that spread a server over replicas."""

from typing import Annotated

import msgspec
from msgspec import Meta


class ReplicaSettings(msgspec.Struct, frozen=True, kw_only=True):
    replicas: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        Meta(description="Run this many engines on Ray Serve. Default: one engine, without Ray."),
    ] = None
    ray_address: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(description="The HOST:PORT of a Ray cluster for the replicas, or auto. Default: a private Ray."),
    ] = None
