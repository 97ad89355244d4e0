"""The one definition of an encoder's settings, and of its requests' options."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from shohin.settings import BackendName, Count, MetricsPrefix, Threads

Pooling = Literal["mean", "first", "last", "max", "rank"]
Truncate = Annotated[bool, Meta(description="Cut an input that is too long, and do not refuse it.")]
Dimensions = Annotated[Count | None, Meta(description="Keep only this many, from the first.")]
Normalize = Annotated[bool | None, Meta(description="Scale to length 1. Default: as the model's files say.")]
PromptName = Annotated[str | None, Meta(description="Which of the model's prompts goes before each text.")]
TopN = Annotated[Count | None, Meta(description="Keep only this many of the best.")]
Instruction = Annotated[
    str | None, Meta(description="What counts as relevant, for a model that can be told.")
]


class EncoderSettings(msgspec.Struct, frozen=True, kw_only=True):
    """What `Encoder(...)` takes by name."""

    model: Annotated[str, Meta(description="A GGUF file, a folder, or owner/repo[@revision][:quant].")]
    backend: BackendName = "auto"
    threads: Threads = None
    quantize: Annotated[
        Annotated[str, Meta(pattern=r"^[qQ]8_0\Z")] | None,
        Meta(description="Quantize weights of 16 bits or more at load, to q8_0."),
    ] = None
    pooling: Annotated[
        Pooling | None,
        Meta(description="How tokens become a vector, or with rank a score. Default: as the files say."),
    ] = None
    context_length: Annotated[
        Count | None, Meta(description="The most tokens in an input. Default: the model's, up to 8,192.")
    ] = None
    max_queued_requests: Annotated[
        Count, Meta(description="Requests that may be under way at once; further ones wait or are refused.")
    ] = 256
    metrics_prefix: MetricsPrefix = "shohin"


class _Options(msgspec.Struct, frozen=True, kw_only=True):
    truncate: Truncate = False
    when_full: Annotated[
        Literal["wait", "refuse"], Meta(description="What a call in Python does if the queue is full.")
    ] = "wait"


class EmbedOptions(_Options, frozen=True, kw_only=True):
    dimensions: Dimensions = None
    normalize: Normalize = None
    prompt_name: PromptName = None


class RerankOptions(_Options, frozen=True, kw_only=True):
    top_n: TopN = None
    instruction: Instruction = None
