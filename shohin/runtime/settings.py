"""The one definition of an engine's settings."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from shohin.errors import SettingsError
from shohin.runtime.fields import bad_setting, parse_fields
from shohin.settings import BackendName, Count, MetricsPrefix, Threads

LONGEST_DRAFT = 15  # with the token before them, they fill whole tiles

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)


class EngineSettings(msgspec.Struct, frozen=True, kw_only=True):
    """What `Engine(...)` takes by name."""

    model: Annotated[
        str | None,
        Meta(description="A GGUF file, a folder, owner/repo[@revision][:quant], or a name like bonsai-2:2b."),
    ] = None
    tokenizer: Annotated[str | None, Meta(description="A tokenizer to use in place of the model's own.")] = (
        None
    )
    chat_template: Annotated[
        str | None, Meta(description="A Jinja file to use in place of the model's chat template.")
    ] = None
    quantize: Annotated[
        str | None, Meta(description="Quantize 16-bit weights at load, to a format such as q8_0.")
    ] = None
    mmproj: Annotated[
        str | None, Meta(description="The GGUF file of the model's vision tower. Default: the one beside it.")
    ] = None
    picture_tokens: Annotated[
        Annotated[int, Meta(ge=0, le=16384)] | None,
        Meta(description="The most tokens for one picture, or 0 for no vision. Default: about 1024."),
    ] = None
    draft: Annotated[
        str | None, Meta(description="A small model with the same tokens, to guess ahead of the large one.")
    ] = None
    draft_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=LONGEST_DRAFT)] | None,
        Meta(description="Draft this many tokens a step. Default: as many as pay, by measurement."),
    ] = None
    speculation: Annotated[
        Literal["auto", "off"],
        Meta(
            description="Guess tokens from the grammar, the request's own text and any draft head or model."
        ),
    ] = "auto"
    backend: BackendName = "auto"
    threads: Threads = None
    context_length: Annotated[
        Annotated[int, Meta(ge=2)] | None,
        Meta(description="Tokens in a prompt and its answer. Default: the model's, as far as memory allows."),
    ] = None
    kv_memory: Annotated[
        str | None,
        Meta(description="The size of the KV cache, such as 512MiB. Default: from the free memory."),
    ] = None
    kv_precision: Annotated[
        Literal["auto", "fp16", "f16", "q8", "q4"],  # llama.cpp spells it f16
        Meta(description="How far a full KV cache may compress itself; auto follows the pressure on it."),
    ] = "auto"
    prefix_cache: Annotated[bool, Meta(description="Reuse the KV of prompts that begin alike.")] = True
    kv_disk: Annotated[
        str | None, Meta(description="A folder in which the KV of prompts is kept, to outlive a restart.")
    ] = None
    kv_disk_limit: Annotated[
        str, Meta(description="The most that all models together keep in that folder.")
    ] = "10GiB"
    max_sequences: Annotated[
        int, Meta(ge=1, le=1024, description="How many sequences are generated at once.")
    ] = 64
    step_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=16384)] | None,
        Meta(description="Prompt tokens in a step while nothing streams. Default: 256 on a CPU, else 2048."),
    ] = None
    streaming_step_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=16384)] | None,
        Meta(description="Prompt tokens in a step while others stream. Default: a quarter of step_tokens."),
    ] = None
    max_queued_requests: Annotated[
        Count, Meta(description="Requests that may wait for their turn; further ones are refused.")
    ] = 256
    max_queued_tokens: Annotated[
        Count, Meta(description="Prompt tokens that may wait for their turn; further requests are refused.")
    ] = 1 << 20
    max_tokens: Annotated[
        Count | None, Meta(description="A ceiling on the length of every answer, in tokens.")
    ] = None
    stream_buffer: Annotated[
        Count, Meta(description="Unread deltas at which a stream pauses until its reader catches up.")
    ] = 256
    reader_timeout: Annotated[
        float, Meta(gt=0, le=86400, description="Seconds after which a stream that stays paused is dropped.")
    ] = 60.0
    metrics_prefix: MetricsPrefix = "shohin"

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        """Check `values`, where None means the default, and raise SettingsError for a bad one."""
        settings = parse_fields(cls, values, bad_setting)
        _ = settings.kv_bytes, settings.kv_disk_bytes
        if settings.kv_disk and not settings.prefix_cache:
            raise SettingsError("kv_disk: it keeps the prefix cache, so prefix_cache must be on")
        return settings

    @property
    def model_parts(self) -> dict[str, Any]:
        """What `load_model` takes for the model, and not for its draft."""
        return {
            name: getattr(self, name) for name in ("tokenizer", "chat_template", "mmproj", "picture_tokens")
        }

    @property
    def kv_bytes(self) -> int | None:
        return None if self.kv_memory is None else _size("kv_memory", self.kv_memory)

    @property
    def kv_disk_bytes(self) -> int:
        return _size("kv_disk_limit", self.kv_disk_limit)


def _size(name: str, text: str) -> int:
    """MiB and M are powers of 1024, and MB is a power of 1000."""
    if not (size := _SIZE.fullmatch(text)):
        raise SettingsError(f"{name}: {text!r} is not a size such as 512MiB or 2GB")
    number, unit, binary = size.groups()
    base = 1000 if not binary and "b" in text.lower() else 1024
    return int(float(number) * base ** ("kmgt".index(unit.lower()) + 1 if unit else 0))
