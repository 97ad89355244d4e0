"""A GGUF file's hyper-parameters and tensors, as a checkpoint."""

from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from shohin.errors import ModelError
from shohin.kernels.weights import Blocks, Coding, Layout, Weight
from shohin.models.checkpoint import Checkpoint, Config, Count, Epsilon, Tensor
from shohin.models.gguf.reader import Gguf
from shohin.models.matrices import pairs_to_halves, vector_pairs_to_halves
from shohin.models.rope import RopeConfig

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
    rotated: int | None = msgspec.field(name="rope.dimension_count", default=None)
    scaling: str = msgspec.field(name="rope.scaling.type", default="linear")


def omits_rope_scaling(gguf: Gguf) -> bool:
    """OxiBonsai's converter drops the YaRN settings that the Bonsai models were trained with."""
    has_scaling = any(key.endswith("rope.scaling.type") for key in gguf.metadata)
    return _OXIBONSAI_PREFIX + "block_count" in gguf.metadata and not has_scaling


def gguf_checkpoint(gguf: Gguf) -> Checkpoint:
    config, tensors = _config(gguf), dict(gguf.tensors)
    for name, tensor in gguf.tensors.items():
        if is_interleaved(name, config):
            tensors[name] = _split_pairs(tensor, config.head_size)
    return Checkpoint(config, tensors)


def is_interleaved(name: str, config: Config) -> bool:
    """Whether GGUF alternates the rows of each head's two halves in this tensor."""
    rotated = ("attn_q.weight", "attn_k.weight", "attn_q.bias", "attn_k.bias")
    return config.architecture == "llama" and name.endswith(rotated)


def _config(gguf: Gguf) -> Config:
    architecture = gguf.metadata["general.architecture"]
    values = {
        key.removeprefix(prefix): value
        for prefix in (_OXIBONSAI_PREFIX, f"{architecture}.")
        for key, value in gguf.metadata.items()
        if key.startswith(prefix)
    }
    for key, neutral in _NEUTRAL_VALUES.items():
        if not np.array_equal(values.get(key, neutral), neutral):
            raise ModelError(f"{architecture}.{key} is set, which is not supported")
    keys = msgspec.convert(values, _Keys)
    head_norm = gguf.tensors.get("blk.0.attn_q_norm.weight")
    head_size = keys.head_size or (head_norm.shape[0] if head_norm else keys.embedding_length // keys.heads)
    if keys.rotated not in (None, head_size):
        raise ModelError(f"rope over {keys.rotated} of a head's {head_size} dimensions is not supported")
    return Config(
        architecture=architecture,
        layers=keys.block_count,
        hidden_size=keys.embedding_length,
        heads=keys.heads,
        kv_heads=keys.kv_heads or keys.heads,
        head_size=head_size,
        context_length=keys.context_length,
        epsilon=keys.epsilon,
        rope=_rope(values, keys),
        sliding_window=keys.sliding_window if keys.sliding_window > 0 else None,
    )


def _rope(values: dict[str, Any], keys: _Keys) -> RopeConfig:
    fields = {field: values[key] for key, field in _ROPE_FIELDS.items() if np.any(values.get(key))}
    is_scaled = keys.scaling != "none" and "factor" in fields
    fields["rope_type"] = keys.scaling if is_scaled or keys.scaling == "longrope" else "default"
    return msgspec.convert({"original_max_position_embeddings": keys.context_length} | fields, RopeConfig)


def _split_pairs(tensor: Tensor, head_size: int) -> Tensor:
    """Undo llama.cpp's interleaving of each head's two halves. Whole rows move, and stay packed."""
    source = tensor.weight
    if head_size < 2 or head_size % 2 or tensor.shape[0] % head_size:
        raise ModelError(f"tensor {tensor.name!r} does not divide into heads of size {head_size}")
    if len(tensor.shape) == 1:
        values = vector_pairs_to_halves(source.to_floats(), head_size)[None]
        blocks = Blocks((values.view(np.uint8),))
        return replace(tensor, weight=Weight(Layout(Coding.F32, 32), 1, values.size, lambda *_: blocks))
    return replace(tensor, weight=pairs_to_halves(source, head_size))
