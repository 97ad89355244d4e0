"""Reading a diffusion transformer, in diffusers' names, into the layers that back ends run."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from shohin.image.dit import Branch, Dit
from shohin.image.parts import QUANTIZATION_FILE
from shohin.kernels.backend import Progress
from shohin.kernels.eager import Heads
from shohin.kernels.layers import Linear, Norm
from shohin.kernels.weights import Weight
from shohin.models.checkpoint import Count, Epsilon
from shohin.models.files import folder_of, read_json, reading
from shohin.models.huggingface.checkpoint import CONFIG_FILE
from shohin.models.huggingface.packed import join_mlx_packs, repack_low_bit
from shohin.models.huggingface.safetensors import read_safetensors
from shohin.models.inventory import Inventory
from shohin.models.matrices import pairs_to_halves, split_columns, split_rows, vector_pairs_to_halves

_Axis = Annotated[int, msgspec.Meta(gt=0, le=256, multiple_of=2)]

# In a double block: the projections of q, k and v, the norms of q and k, the output, and the MLP.
_TEXT_NAMES = (
    "add_q_proj",
    "add_k_proj",
    "add_v_proj",
    "norm_added_q",
    "norm_added_k",
    "to_add_out",
    "ff_context",
)
_IMAGE_NAMES = ("to_q", "to_k", "to_v", "norm_q", "norm_k", "to_out.0", "ff")


class _Config(msgspec.Struct):
    _class_name: Literal["Flux2Transformer2DModel"]
    num_layers: Count
    num_single_layers: Count
    num_attention_heads: Count
    attention_head_dim: Count
    in_channels: Count
    joint_attention_dim: Count
    axes_dims_rope: tuple[_Axis, _Axis, _Axis, _Axis]
    mlp_ratio: Annotated[float, msgspec.Meta(gt=0, lt=1024)] = 3.0
    rope_theta: Annotated[float, msgspec.Meta(gt=1, lt=1e30)] = 2000.0
    timestep_guidance_channels: Count = 256
    eps: Epsilon = 1e-6

    def __post_init__(self) -> None:
        if sum(self.axes_dims_rope) != self.attention_head_dim:
            raise ValueError("axes_dims_rope does not add up to attention_head_dim")


def read_dit(path: Path, progress: Progress) -> Dit:
    """`path` is the folder, or the .safetensors file in it."""
    folder = folder_of(path)
    config = read_json(folder / CONFIG_FILE, _Config)
    tensors, _ = read_safetensors(path, ())
    is_packed = any(name.endswith(".scales") for name in tensors)
    packing = read_json(folder / QUANTIZATION_FILE, dict[str, Any]) if is_packed else {}
    with reading(path):
        tensors = join_mlx_packs(tensors, packing)
    tensors = repack_low_bit(tensors, progress)
    with reading(path):
        return _Assembly(config, Inventory(tensors)).dit()


class _Assembly:
    def __init__(self, config: _Config, tensors: Inventory) -> None:
        self._config, self._tensors = config, tensors
        self._size = config.attention_head_dim
        self._width = config.num_attention_heads * self._size
        self._inner = int(self._width * config.mlp_ratio)

    def dit(self) -> Dit:
        config, width, time = self._config, self._width, "time_guidance_embed.timestep_embedder"
        vectors = {
            "double_stream_modulation_txt": 6,
            "double_stream_modulation_img": 6,
            "single_stream_modulation": 3,
            "norm_out": 2,
        }
        dit = Dit(
            heads=Heads(config.num_attention_heads, config.num_attention_heads, self._size),
            rope=tuple(
                config.rope_theta ** -(np.arange(0, size, 2) / size) for size in config.axes_dims_rope
            ),
            epsilon=config.eps,
            time_in=self._linear(f"{time}.linear_1", width, config.timestep_guidance_channels),
            time_out=self._linear(f"{time}.linear_2", width, width),
            modulation=Linear(
                tuple(self._matrix(f"{name}.linear", count * width, width) for name, count in vectors.items())
            ),
            text_in=self._linear("context_embedder", width, config.joint_attention_dim),
            image_in=self._linear("x_embedder", width, config.in_channels),
            double_blocks=tuple(
                (self._double_branch(index, _TEXT_NAMES), self._double_branch(index, _IMAGE_NAMES))
                for index in range(config.num_layers)
            ),
            single_blocks=tuple(map(self._single_block, range(config.num_single_layers))),
            head=self._linear("proj_out", config.in_channels, width),
        )
        self._tensors.refuse_leftovers("a FLUX.2 klein transformer")
        return dit

    def _double_branch(self, index: int, names: tuple[str, ...]) -> Branch:
        width, inner, block = self._width, self._inner, f"transformer_blocks.{index}"
        *qkv, query_norm, key_norm, output = (f"{block}.attn.{name}" for name in names[:-1])
        gate_up = self._matrix(f"{block}.{names[-1]}.linear_in", 2 * inner, width)
        return Branch(
            qkv=self._qkv(*(self._matrix(name, width, width) for name in qkv)),
            query_norm=self._norm(query_norm),
            key_norm=self._norm(key_norm),
            output=self._linear(output, width, width),
            gate_up=Linear(tuple(split_rows(gate_up, inner, inner)), gated=True),
            down=self._linear(f"{block}.{names[-1]}.linear_out", width, inner),
        )

    def _single_block(self, index: int) -> Branch:
        """Its two fused matrices are cut into the four that every other block has."""
        width, inner, block = self._width, self._inner, f"single_transformer_blocks.{index}.attn"
        fused = self._matrix(f"{block}.to_qkv_mlp_proj", 3 * width + 2 * inner, width)
        *qkv, gate, up = split_rows(fused, width, width, width, inner, inner)
        output, down = split_columns(self._matrix(f"{block}.to_out", width, width + inner), width, inner)
        return Branch(
            qkv=self._qkv(*qkv),
            query_norm=self._norm(f"{block}.norm_q"),
            key_norm=self._norm(f"{block}.norm_k"),
            output=Linear((output,)),
            gate_up=Linear((gate, up), gated=True),
            down=Linear((down,)),
        )

    def _qkv(self, queries: Weight, keys: Weight, values: Weight) -> Linear:
        return Linear((pairs_to_halves(queries, self._size), pairs_to_halves(keys, self._size), values))

    def _norm(self, name: str) -> Norm:
        gain = self._tensors.vector(f"{name}.weight", self._size)
        return Norm(vector_pairs_to_halves(gain, self._size), self._config.eps)

    def _linear(self, name: str, rows: int, columns: int) -> Linear:
        return Linear((self._matrix(name, rows, columns),))

    def _matrix(self, name: str, rows: int, columns: int) -> Weight:
        return self._tensors.take(f"{name}.weight", rows, columns)
