"""A checkpoint's hyper-parameters, as GGUF metadata."""

from typing import Any

import msgspec
import numpy as np

from shohin.errors import ModelError
from shohin.kernels.formats import FORMATS
from shohin.models.checkpoint import Checkpoint, Config, Recurrence
from shohin.models.gguf.rotation import rotation_metadata
from shohin.models.gguf.writer import TensorSource
from shohin.models.rope import RopeConfig, even_sections


def config_metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    config, tensors = checkpoint.config, checkpoint.tensors
    widths = [tensors[f"blk.{layer}.ffn_up.weight"].shape[0] for layer in range(config.layers)]
    keys = {
        "block_count": config.layers,
        "context_length": config.context_length,
        "embedding_length": config.hidden_size,
        "feed_forward_length": widths[0] if len(set(widths)) == 1 else np.array(widths, np.uint32),
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_size,
        "attention.value_length": config.head_size,
        "attention.layer_norm_rms_epsilon": config.epsilon,
        "attention.sliding_window": config.sliding_window,
        "rope.dimension_count": config.rope_size,
        "rope.freq_base": config.rope.rope_theta,
        **{f"rope.scaling.{key}": value for key, value in _scaling(config).items()},
        **(_hybrid_keys(config, config.recurrence) if config.recurrence else {}),
    }
    named = {f"{config.architecture}.{key}": value for key, value in keys.items() if value is not None}
    return named | rotation_metadata(checkpoint)


def rope_tensors(checkpoint: Checkpoint) -> list[TensorSource]:
    """GGUF has no keys for Llama 3's scaling, and takes a divisor for each frequency instead."""
    rope, size = checkpoint.config.rope, checkpoint.config.rope_size
    if rope.rope_type != "llama3":
        return []
    plain = msgspec.structs.replace(rope, rope_type="default")
    divisors = plain.build(size).frequencies / rope.build(size).frequencies
    return [TensorSource.from_floats("rope_freqs.weight", divisors.astype(np.float32), FORMATS["F32"])]


def _hybrid_keys(config: Config, sizes: Recurrence) -> dict[str, Any]:
    if sizes.key_size != sizes.value_size:
        raise ModelError("GGUF cannot describe recurrent layers whose keys and values differ in size")
    is_recurrent = [layer in sizes.layers for layer in range(config.layers)]
    sections = config.rope.mrope_section or even_sections(config.rope_size)
    return {
        "attention.recurrent_layers": np.array(is_recurrent),
        "full_attention_interval": is_recurrent.index(False) + 1,  # for readers that do not know the list
        "rope.dimension_sections": np.array([*sections, 0, 0, 0][:4], np.int32),
        "ssm.conv_kernel": sizes.taps,
        "ssm.state_size": sizes.key_size,
        "ssm.group_count": sizes.key_heads,
        "ssm.time_step_rank": sizes.value_heads,
        "ssm.inner_size": sizes.values,
    }


def _scaling(config: Config) -> dict[str, Any]:
    rope = config.rope
    if rope.rope_type == "linear":
        return {"type": "linear", "factor": rope.factor}
    if rope.rope_type != "yarn":
        return {}
    if not rope.truncate:
        raise ModelError("GGUF cannot describe YaRN with truncate set to false")
    magnitude = rope.build(config.rope_size).magnitude
    usual = RopeConfig(rope.original_max_position_embeddings, "yarn", factor=rope.factor)
    ratio = magnitude / usual.build(config.rope_size).magnitude
    return {
        "type": "yarn",
        "factor": rope.factor,
        "original_context_length": int(rope.original_max_position_embeddings),
        "yarn_attn_factor": magnitude,
        "attn_factor": None if ratio == 1 else ratio,  # the same, in the one key that llama.cpp obeys
        "yarn_beta_fast": rope.beta_fast,
        "yarn_beta_slow": rope.beta_slow,
    }
