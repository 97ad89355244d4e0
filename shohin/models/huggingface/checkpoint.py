"""A folder's config.json and safetensors, as a checkpoint."""

import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from shohin.errors import ModelError
from shohin.kernels.backend import Progress
from shohin.kernels.weights import Weight, dequantize
from shohin.models.architectures import check_architecture
from shohin.models.checkpoint import (
    Checkpoint,
    Config,
    Count,
    Epsilon,
    Notify,
    Tensor,
    report_faulty_head,
    report_skipped,
)
from shohin.models.files import read_json, reading, without_nulls
from shohin.models.huggingface import qwen35
from shohin.models.huggingface.packed import join_mlx_packs, repack_low_bit
from shohin.models.huggingface.rotation import ROTATED_TYPE, Manifest, read_manifest, with_rotations
from shohin.models.huggingface.safetensors import read_safetensors
from shohin.models.rope import RopeConfig


class Wrapper(NamedTuple):
    """What a model of a text model and a vision tower holds."""

    text_type: str
    tower: str


CONFIG_FILE = "config.json"
HEAD_FILE = "mtp/mtp-v2-head.safetensors"
WRAPPERS = {
    **dict.fromkeys(("qwen3_5", ROTATED_TYPE), Wrapper("qwen3_5_text", "qwen3vl_merger")),
    **dict.fromkeys(("idefics3", "smolvlm"), Wrapper("llama", "idefics3")),
}
TOWER_TENSORS = re.compile(r"(model\.)?(visual|vision_tower|vision_model|connector)\.")

_HEAD_PREFIX = "mtp."
_UNUSED_TENSORS = (
    "vision_tower.",
    "vision_model.",
    "visual.",
    "connector.",
    "multi_modal_projector.",
    "rotary_emb.inv_freq",
)
_HEAD_PACKING = {"bits": 4, "group_size": 32}
_NEUTRAL_VALUES = {"hidden_act": "silu", "rope_traditional": False}
_ARCHITECTURES = {"mistral": "llama", "qwen3_5_text": "qwen35"}  # where GGUF has another name
# What transformers takes for a key that is absent, which is not always what it takes for null.
_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
    "qwen3_5_text": qwen35.DEFAULTS,
}
_TENSOR_NAME = re.compile(
    r"(?:model\.|language_model\.|text_model\.){0,2}(?:layers\.(\d+)\.)?(.+?)(\.weight|\.bias)?"
)
_GGUF_MODULES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
}


class _RopeShare(msgspec.Struct):
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1


class _Fields(msgspec.Struct):
    model_type: str
    num_hidden_layers: Count
    hidden_size: Count
    num_attention_heads: Count
    max_position_embeddings: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: Epsilon = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, Any] = {}
    sliding_window: Count | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28  # Qwen's layers slide from this one on
    layer_types: list[str] | None = None
    original_max_position_embeddings: Count | None = None
    tie_word_embeddings: bool = False
    quantization: dict[str, Any] = {}
    quantization_config: dict[str, Any] = {}


def read_config(folder: Path) -> Config:
    return _read_config(folder / CONFIG_FILE)[0]


def folder_checkpoint(
    folder: Path, progress: Progress, notify: Notify, *, needs_head: bool = True
) -> Checkpoint:
    config, fields, manifest = _read_config(folder / CONFIG_FILE)
    stored, skipped = read_safetensors(folder, (*_UNUSED_TENSORS, _HEAD_PREFIX))
    in_head = {name for name in skipped if config.recurrence and name.startswith(_HEAD_PREFIX)}
    report_skipped([name for name in skipped if not (name in in_head or TOWER_TENSORS.match(name))], notify)
    with reading(folder):
        stored = join_mlx_packs(stored, fields.quantization or fields.quantization_config)
        if manifest:
            stored = with_rotations(stored, manifest)
        tensors = {gguf_name(name): tensor for name, tensor in stored.items()}
        if len(tensors) < len(stored):
            raise ModelError("two tensors have names that mean the same")
        if config.recurrence:
            tensors = qwen35.as_in_gguf(tensors)
        if fields.tie_word_embeddings:
            _tie(tensors)
        elif needs_head and "output.weight" not in tensors:
            raise ModelError("tensor 'lm_head.weight' is missing, and tie_word_embeddings is not set")
    try:
        head = _head_tensors(folder, in_head) if config.recurrence else {}
    except ModelError as error:
        report_faulty_head(error, notify)
        head = {}
    head = {f"blk.{config.layers}.{name}": tensor for name, tensor in head.items()}
    return Checkpoint(config, repack_low_bit(tensors, progress), head)


def _head_tensors(folder: Path, names: set[str]) -> dict[str, Tensor]:
    """Qwen has these `names` among its weights. Bonsai 2.5's MLX pack has a file, with GGUF's conventions."""
    if (path := folder / HEAD_FILE).exists():
        stored = read_safetensors(path, ())[0]
        with reading(path):
            return join_mlx_packs(stored, _HEAD_PACKING)
    stored = read_safetensors(folder, _UNUSED_TENSORS)[0] if names else {}
    return qwen35.as_in_gguf(
        {gguf_name(name.removeprefix("mtp.layers.0.")): stored[name] for name in sorted(names & {*stored})}
    )


def _tie(tensors: dict[str, Tensor]) -> None:
    """As in transformers, a head that is stored too is dropped only if it equals the embedding."""
    if head := tensors.get("output.weight"):
        embedding = tensors.setdefault("token_embd.weight", head)
        if embedding is head or _are_equal(embedding.weight, head.weight):
            del tensors["output.weight"]


def _are_equal(first: Weight, second: Weight) -> bool:
    if (first.layout, first.rows, first.columns) != (second.layout, second.rows, second.columns):
        return False
    pairs = zip(first.pieces(), second.pieces(), strict=True)
    return all(
        np.array_equal(dequantize(first.layout, a), dequantize(first.layout, b)) for (_, a), (_, b) in pairs
    )


def gguf_name(name: str) -> str:
    """A name that is not known stays as it is, to be refused when the network is assembled."""
    match = _TENSOR_NAME.fullmatch(name)
    if match is None or match[2] not in _GGUF_MODULES:
        return name
    layer, module, kind = match.groups()
    return f"{'' if layer is None else f'blk.{layer}.'}{_GGUF_MODULES[module]}{kind or ''}"


def _read_config(path: Path) -> tuple[Config, _Fields, Manifest | None]:
    whole = read_json(path, dict[str, Any])
    with reading(path):
        values = _text_model(whole) if str(whole.get("model_type")) in WRAPPERS else whole
        kind = str(values.get("model_type"))
        values, architecture = without_nulls(_DEFAULTS.get(kind, {}) | values), _ARCHITECTURES.get(kind, kind)
        check_architecture(architecture)
        fields = msgspec.convert(values, _Fields, strict=False)
        manifest = read_manifest(whole) if whole["model_type"] == ROTATED_TYPE else None
        recurrence = qwen35.read_recurrence(values) if architecture == "qwen35" else None
        rope_values = _rope_values(fields.rope_parameters) | _rope_values(fields.rope_scaling)
        for key, neutral in _NEUTRAL_VALUES.items():
            if (value := rope_values.get(key, values.get(key, neutral))) != neutral:
                raise ModelError(f"{key} is {value!r}, which is not supported")
        share = msgspec.convert(values | rope_values, _RopeShare, strict=False).partial_rotary_factor
        if share != 1 and not recurrence:
            raise ModelError(f"partial_rotary_factor is {share!r}, which is not supported")
        if method := fields.quantization_config.get("quant_method"):
            raise ModelError(f"weights quantized by {method!r} are not supported; use a GGUF or MLX build")
        rope, context = _rope(rope_values, fields), fields.max_position_embeddings
        if rope.rope_type == "yarn":  # Qwen's instructions add the scaling and leave the old length in place
            context = max(context, min(int(rope.original_max_position_embeddings * rope.factor), 2**31 - 1))
    head_size = fields.head_dim or fields.hidden_size // fields.num_attention_heads
    config = Config(
        architecture=architecture,
        layers=fields.num_hidden_layers,
        hidden_size=fields.hidden_size,
        heads=fields.num_attention_heads,
        kv_heads=fields.num_key_value_heads or fields.num_attention_heads,
        head_size=head_size,
        context_length=context,
        epsilon=fields.rms_norm_eps,
        rope=rope,
        rope_size=int(head_size * share),
        sliding_window=fields.sliding_window if _some_layer_slides(fields) else None,
        recurrence=recurrence,
    )
    return config, fields, manifest


def _text_model(whole: dict[str, Any]) -> dict[str, Any]:
    """Its own fields, and those that the wrapper has for it. Without a text_config they lie side by side."""
    text = msgspec.convert(whole.get("text_config", whole), dict[str, Any])
    kind = WRAPPERS[whole["model_type"]].text_type
    outer = {key: whole[key] for key in ("quantization", "quantization_config") if key in whole}
    # transformers goes by the outer flag, and MLX by the inner one.
    is_tied = whole.get("tie_word_embeddings") or text.get("tie_word_embeddings")
    return text | outer | {"model_type": kind, "tie_word_embeddings": is_tied}


def _some_layer_slides(fields: _Fields) -> bool:
    is_qwen = fields.model_type.startswith("qwen")
    if not (fields.use_sliding_window if is_qwen else fields.model_type == "mistral"):
        return False
    if fields.layer_types is not None:
        return "sliding_attention" in fields.layer_types
    return not is_qwen or fields.max_window_layers < fields.num_hidden_layers


def _rope_values(values: dict[str, Any]) -> dict[str, Any]:
    values = without_nulls(values)
    kind = values.get("rope_type", values.get("type"))
    # Dynamic scaling starts past the trained length, where the context ends.
    return values if kind is None else values | {"rope_type": "default" if kind == "dynamic" else kind}


def _rope(values: dict[str, Any], fields: _Fields) -> RopeConfig:
    defaults = {
        "rope_theta": fields.rope_theta,
        "original_max_position_embeddings": fields.max_position_embeddings,
    }
    if original := fields.original_max_position_embeddings:
        values = values | {"original_max_position_embeddings": original}
    rope = msgspec.convert(defaults | values, RopeConfig, strict=False)
    if rope.rope_type == "yarn" and "factor" not in values:
        factor = fields.max_position_embeddings / rope.original_max_position_embeddings
        return msgspec.structs.replace(rope, factor=factor)
    return rope
