"""The vision tower that a folder or an MLX pack holds beside its language model."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from shohin.kernels.eager import Gelu
from shohin.models.architectures.vit import TowerConfig
from shohin.models.checkpoint import Count, Epsilon, Tensor
from shohin.models.files import read_json, reading, without_nulls
from shohin.models.huggingface.checkpoint import CONFIG_FILE, TOWER_TENSORS, WRAPPERS
from shohin.models.huggingface.packed import join_mlx_packs
from shohin.models.huggingface.safetensors import read_safetensors
from shohin.models.rope import Moderate, Positive

PREPROCESSOR_FILE = "preprocessor_config.json"

_KERNEL = "v.patch_embd.weight"
_GELUS = {"gelu": Gelu.EXACT, "gelu_pytorch_tanh": Gelu.TANH}
# What transformers takes for absent keys, under Qwen's names for them.
_DEFAULTS = {
    "qwen3vl_merger": {"depth": 27, "hidden_size": 1152, "num_heads": 16, "patch_size": 16},
    "idefics3": {"depth": 12, "hidden_size": 1152, "num_heads": 16, "patch_size": 32},
}
_QWEN_KEYS = {"num_hidden_layers": "depth", "num_attention_heads": "num_heads"}
_TENSOR_NAME = re.compile(r"(?:.*?\.(?:blocks|layers)\.(\d+)\.|(?:model\.)?\w+\.)(.+)\.(weight|bias)")
_GGUF_MODULES = {
    **dict.fromkeys(("patch_embed.proj", "embeddings.patch_embedding"), "v.patch_embd"),
    **dict.fromkeys(("pos_embed", "embeddings.position_embedding"), "v.position_embd"),
    **dict.fromkeys(("norm1", "layer_norm1"), "ln1"),
    **dict.fromkeys(("norm2", "layer_norm2"), "ln2"),
    **dict.fromkeys(("attn.proj", "self_attn.out_proj"), "attn_out"),
    **dict.fromkeys(("mlp.linear_fc1", "mlp.fc1"), "ffn_up"),
    **dict.fromkeys(("mlp.linear_fc2", "mlp.fc2"), "ffn_down"),
    **dict.fromkeys(("merger.norm", "post_layernorm"), "v.post_ln"),
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    "attn.qkv": "attn_qkv",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
    "modality_projection.proj": "mm.model.fc",
}
_Side = Annotated[int, msgspec.Meta(gt=0, le=64)]


class _Whole(msgspec.Struct):
    model_type: str
    vision_config: dict[str, Any] = {}
    scale_factor: _Side | None = None
    quantization: dict[str, Any] = {}
    quantization_config: dict[str, Any] = {}


class _Fields(msgspec.Struct):
    depth: Count
    hidden_size: Count
    num_heads: Count
    patch_size: _Side
    spatial_merge_size: _Side = 2
    layer_norm_eps: Epsilon = 1e-6
    hidden_act: Literal["gelu", "gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


class _Size(msgspec.Struct):
    shortest_edge: Count | None = None
    longest_edge: Count | None = None


class _Preprocessor(msgspec.Struct):
    image_mean: tuple[Moderate, Moderate, Moderate] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    size: _Size = msgspec.field(default_factory=_Size)
    do_image_splitting: bool = True
    max_image_size: _Size = msgspec.field(default_factory=_Size)


def folder_tower(folder: Path) -> tuple[TowerConfig, dict[str, Tensor]] | None:
    values = without_nulls(read_json(folder / CONFIG_FILE, dict[str, Any]))
    if values["model_type"] not in WRAPPERS or not (stored := tower_tensors(folder)):
        return None
    path = folder / PREPROCESSOR_FILE
    given = without_nulls(read_json(path, dict[str, Any])) if path.exists() else {}
    with reading(path):
        preprocessor = msgspec.convert(given, _Preprocessor, strict=False)
    with reading(folder):
        whole = msgspec.convert(values, _Whole, strict=False)
        stored = join_mlx_packs(stored, whole.quantization or whole.quantization_config)
        config = _config(whole, preprocessor)
    tensors = {_gguf_name(name): tensor for name, tensor in stored.items()}
    return config, tensors | ({_KERNEL: _flat_kernel(tensors[_KERNEL])} if _KERNEL in tensors else {})


def tower_tensors(folder: Path) -> dict[str, Tensor]:
    return {name: each for name, each in read_safetensors(folder, ())[0].items() if TOWER_TENSORS.match(name)}


def _config(whole: _Whole, preprocessor: _Preprocessor) -> TowerConfig:
    architecture = WRAPPERS[whole.model_type].tower
    given = {_QWEN_KEYS.get(key, key): value for key, value in without_nulls(whole.vision_config).items()}
    fields = msgspec.convert(_DEFAULTS[architecture] | given, _Fields, strict=False)
    size = preprocessor.size if preprocessor.do_image_splitting else preprocessor.max_image_size
    return TowerConfig(
        architecture=architecture,
        layers=fields.depth,
        hidden_size=fields.hidden_size,
        heads=fields.num_heads,
        patch=fields.patch_size,
        window=whole.scale_factor or fields.spatial_merge_size,
        epsilon=fields.layer_norm_eps,
        gelu=_GELUS[fields.hidden_act],
        mean=preprocessor.image_mean,
        deviation=preprocessor.image_std,
        shortest_edge=size.shortest_edge,
        longest_edge=size.longest_edge,
    )


def _gguf_name(name: str) -> str:
    """A name that is not known stays as it is, to be refused when the tower is assembled."""
    match = _TENSOR_NAME.fullmatch(name)
    if match is None or match[2] not in _GGUF_MODULES:
        return name
    layer, module, kind = match.groups()
    return f"{'' if layer is None else f'v.blk.{layer}.'}{_GGUF_MODULES[module]}.{kind}"


def _flat_kernel(kernel: Tensor) -> Tensor:
    """MLX has the channels last. A picture fills every frame of a kernel that was made for video."""
    if len(kernel.shape) < 4:
        return kernel
    values = kernel.weight.to_floats().reshape(kernel.shape)
    values = np.moveaxis(values, -1, 1) if kernel.shape[-1] == 3 else values
    return kernel.holding((values.sum(axis=2) if values.ndim == 5 else values).reshape(len(values), -1))
