"""A GGUF file's hyper-parameters and tensors, as a checkpoint."""

import itertools
import re
from dataclasses import replace
from typing import Annotated, Any

import msgspec
import numpy as np

from shohin.errors import ModelError
from shohin.models.checkpoint import (
    Checkpoint,
    Config,
    Count,
    Epsilon,
    Notify,
    Recurrence,
    Tensor,
    recurrent_layers,
    report_skipped,
)
from shohin.models.gguf.header import small_arrays_as_lists
from shohin.models.gguf.order import from_file_order
from shohin.models.gguf.reader import Gguf
from shohin.models.gguf.rotation import GROUPED_KEY, with_rotations
from shohin.models.matrices import split_rows
from shohin.models.rope import RopeConfig

_BLOCK = re.compile(r"blk\.(\d{1,9})\.")
_OXIBONSAI_PREFIX = "llm."  # its converter writes this where the architecture's name belongs
_ROPE_FIELDS = {
    "rope.freq_base": "rope_theta",
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_NEUTRAL_VALUES = {"expert_count": 0, "rope.scaling.attn_factor": 1, "rope.scaling.yarn_log_multiplier": 0}


class _Keys(msgspec.Struct):
    block_count: Count
    context_length: Count
    embedding_length: Count
    heads: Count = msgspec.field(name="attention.head_count")
    epsilon: Epsilon = msgspec.field(name="attention.layer_norm_rms_epsilon")
    kv_heads: Count | None = msgspec.field(name="attention.head_count_kv", default=None)
    head_size: Count | None = msgspec.field(name="attention.key_length", default=None)
    sliding_window: int = msgspec.field(name="attention.sliding_window", default=0)
    rope_size: int | None = msgspec.field(name="rope.dimension_count", default=None)
    scaling: str = msgspec.field(name="rope.scaling.type", default="linear")
    nextn_predict_layers: Annotated[int, msgspec.Meta(ge=0)] = 0  # draft blocks, at the end of block_count

    @property
    def layers(self) -> int:
        return self.block_count - self.nextn_predict_layers


class _RecurrenceKeys(msgspec.Struct):
    key_heads: Count = msgspec.field(name="ssm.group_count")
    value_heads: Count = msgspec.field(name="ssm.time_step_rank")
    head_size: Count = msgspec.field(name="ssm.state_size")
    inner_size: Count = msgspec.field(name="ssm.inner_size")
    taps: Count = msgspec.field(name="ssm.conv_kernel")
    listed: list[bool | int] | None = msgspec.field(name="attention.recurrent_layers", default=None)
    full_attention_interval: Count = 4


def omits_rope_scaling(gguf: Gguf) -> bool:
    """OxiBonsai's converter drops the YaRN settings that the Bonsai models were trained with."""
    has_scaling = any(key.endswith("rope.scaling.type") for key in gguf.metadata)
    return _OXIBONSAI_PREFIX + "block_count" in gguf.metadata and not has_scaling


def gguf_checkpoint(gguf: Gguf, notify: Notify) -> Checkpoint:
    gguf = replace(gguf, tensors=with_rotations(gguf.tensors, gguf.metadata))
    config, drafting = _config(gguf)
    extra = [name for name in gguf.tensors if (at := _BLOCK.match(name)) and int(at[1]) in drafting]
    tensors, head = {name: each for name, each in gguf.tensors.items() if name not in extra}, {}
    if config.recurrence:
        tensors = _unmerged(tensors, config.recurrence)
        head = {name: gguf.tensors[name] for name in extra if name.startswith(f"blk.{config.layers}.")}
    report_skipped(gguf.skipped + [name for name in extra if name not in head], notify)
    return Checkpoint(
        config, {name: from_file_order(name, each, config) for name, each in tensors.items()}, head
    )


def _config(gguf: Gguf) -> tuple[Config, range]:
    """With the numbers of the blocks that only draft."""
    architecture = gguf.metadata["general.architecture"]
    values = {
        key.removeprefix(prefix): value
        for prefix in (_OXIBONSAI_PREFIX, f"{architecture}.")
        for key, value in gguf.metadata.items()
        if key.startswith(prefix)
    }
    if "rope.scaling.yarn_attn_factor" in values:  # the whole magnitude, of which the other is a factor
        values.pop("rope.scaling.attn_factor", None)
    for key, neutral in _NEUTRAL_VALUES.items():
        if not np.array_equal(values.get(key, neutral), neutral):
            raise ModelError(f"{architecture}.{key} is set, which is not supported")
    keys = msgspec.convert(values, _Keys)
    head_norm = gguf.tensors.get("blk.0.attn_q_norm.weight")
    head_size = keys.head_size or (head_norm.shape[0] if head_norm else keys.embedding_length // keys.heads)
    is_hybrid, rope_size = architecture == "qwen35", head_size if keys.rope_size is None else keys.rope_size
    if rope_size != head_size and not is_hybrid:
        raise ModelError(f"rope over {rope_size} of a head's {head_size} dimensions is not supported")
    if keys.layers < 1:
        raise ModelError(f"nextn_predict_layers leaves none of its {keys.block_count} blocks to the model")
    config = Config(
        architecture=architecture,
        layers=keys.layers,
        hidden_size=keys.embedding_length,
        heads=keys.heads,
        kv_heads=keys.kv_heads or keys.heads,
        head_size=head_size,
        context_length=keys.context_length,
        epsilon=keys.epsilon,
        rope=_rope(values, keys),
        rope_size=rope_size,
        sliding_window=keys.sliding_window if keys.sliding_window > 0 else None,
        recurrence=_recurrence(values, keys, gguf) if is_hybrid else None,
    )
    return config, range(keys.layers, keys.block_count)


def _rope(values: dict[str, Any], keys: _Keys) -> RopeConfig:
    fields = {field: values[key] for key, field in _ROPE_FIELDS.items() if np.any(values.get(key))}
    if isinstance(sections := values.get("rope.dimension_sections"), np.ndarray):
        fields["mrope_section"] = sections[:3].tolist()  # the fourth is for no position that a picture has
    is_scaled = keys.scaling != "none" and "factor" in fields
    fields["rope_type"] = keys.scaling if is_scaled or keys.scaling == "longrope" else "default"
    return msgspec.convert({"original_max_position_embeddings": keys.context_length} | fields, RopeConfig)


def _recurrence(values: dict[str, Any], keys: _Keys, gguf: Gguf) -> Recurrence:
    ssm = msgspec.convert(small_arrays_as_lists(values), _RecurrenceKeys)
    if ssm.inner_size != ssm.value_heads * ssm.head_size:
        raise ModelError(
            f"ssm.inner_size is {ssm.inner_size}, but ssm.time_step_rank and ssm.state_size "
            f"give {ssm.value_heads} heads of {ssm.head_size}"
        )
    listed = ssm.listed[: keys.layers] if ssm.listed and len(ssm.listed) == keys.block_count else ssm.listed
    layers = recurrent_layers(keys.layers, listed, ssm.full_attention_interval)

    def is_grouped(layer: int) -> bool:
        output = gguf.tensors.get(f"blk.{layer}.ssm_out.weight")
        return bool(output and output.weight.rotation and gguf.metadata.get(GROUPED_KEY))

    tiled = frozenset(layer for layer in layers if not is_grouped(layer))
    return Recurrence(layers, ssm.key_heads, ssm.value_heads, ssm.head_size, ssm.head_size, ssm.taps, tiled)


def _unmerged(tensors: dict[str, Tensor], sizes: Recurrence) -> dict[str, Tensor]:
    """llama.cpp's converter stacks the matrices of a recurrent layer in pairs, unless they are rotated."""
    merges = {
        "attn_qkv_gate": {"attn_qkv": sizes.channels, "attn_gate": sizes.values},
        "ssm_beta_alpha": {"ssm_beta": sizes.value_heads, "ssm_alpha": sizes.value_heads},
    }
    tensors = dict(tensors)
    for layer, (merged, rows) in itertools.product(sorted(sizes.layers), merges.items()):
        names = [f"blk.{layer}.{module}.weight" for module in rows]
        if tensors.keys().isdisjoint(names) and (both := tensors.pop(f"blk.{layer}.{merged}.weight", None)):
            if both.shape != (shape := (sum(rows.values()), both.weight.columns)):
                raise ModelError(f"tensor {both.name!r} has shape {both.shape} where the model needs {shape}")
            for name, part in zip(names, split_rows(both.weight, *rows.values()), strict=True):
                tensors[name] = replace(both, shape=(part.rows, part.columns), weight=part)
    return tensors
