"""The fields that engines, encoders and image pipelines have in common."""

from typing import Annotated

from msgspec import Meta

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
BackendName = Annotated[str, Meta(description="The back end that runs the model.")]
Threads = Annotated[
    Annotated[int, Meta(ge=1, le=1024)] | None,
    Meta(description="CPU threads for the kernels. Default: the cores that this process may use."),
]
MetricsPrefix = Annotated[
    str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z", description="What every metric's name begins with.")
]
