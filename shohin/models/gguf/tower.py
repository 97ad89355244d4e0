"""A vision tower in a GGUF file of its own, which llama.cpp calls an mmproj."""

from pathlib import Path
from typing import Annotated

import msgspec

from shohin.errors import ModelError
from shohin.kernels.eager import Gelu
from shohin.models.architectures import check_tower
from shohin.models.architectures.vit import TowerConfig
from shohin.models.checkpoint import Count, Epsilon, Tensor
from shohin.models.files import DataFile, reading
from shohin.models.gguf.header import read_header, small_arrays_as_lists
from shohin.models.gguf.tensor_types import resolve_formats
from shohin.models.rope import Moderate, Positive

_PREFIX = "clip.vision."
_KERNEL = "v.patch_embd.weight"
_Side = Annotated[int, msgspec.Meta(gt=0, le=64)]


class _Fields(msgspec.Struct):
    block_count: Count
    embedding_length: Count
    patch_size: _Side
    image_mean: tuple[Moderate, Moderate, Moderate]
    image_std: tuple[Positive, Positive, Positive]
    heads: Count = msgspec.field(name="attention.head_count")
    epsilon: Epsilon = msgspec.field(name="attention.layer_norm_epsilon")
    scale_factor: _Side | None = msgspec.field(name="projector.scale_factor", default=None)
    spatial_merge_size: _Side = 2
    preproc_image_size: Count | None = None


def gguf_tower(path: Path) -> tuple[TowerConfig, dict[str, Tensor]]:
    with reading(path):
        header = read_header(file := DataFile(path))
        metadata = small_arrays_as_lists(header.metadata)
        if metadata.get("general.architecture") != "clip":
            raise ModelError("this is not an mmproj file")
        check_tower(architecture := str(metadata.get("clip.projector_type")))
        if metadata.get("clip.use_gelu") is not True:
            raise ModelError("only towers with clip.use_gelu are supported")
        fields = msgspec.convert({key.removeprefix(_PREFIX): each for key, each in metadata.items()}, _Fields)
        formats = resolve_formats(header, file, header.entries)
        tensors = {
            name: Tensor.stored(name, shape, formats[type_id], file, header.data_start + offset)
            for name, shape, type_id, offset in header.entries
        }
    config = TowerConfig(
        architecture=architecture,
        layers=fields.block_count,
        hidden_size=fields.embedding_length,
        heads=fields.heads,
        patch=fields.patch_size,
        window=fields.scale_factor or fields.spatial_merge_size,
        epsilon=fields.epsilon,
        gelu=Gelu.TANH,
        mean=fields.image_mean,
        deviation=fields.image_std,
        longest_edge=fields.preproc_image_size,
    )
    return config, _with_flat_kernel(_with_up_first(tensors, config.hidden_size))


def _with_up_first(tensors: dict[str, Tensor], hidden_size: int) -> dict[str, Tensor]:
    """Older files have the names of the up and down matrices the wrong way round."""
    up = tensors.get("v.blk.0.ffn_up.weight")
    if up is None or up.shape[-1] == hidden_size:
        return tensors
    return {
        name.replace("ffn_up", "ffn_down") if "ffn_up" in name else name.replace("ffn_down", "ffn_up"): tensor
        for name, tensor in tensors.items()
    }


def _with_flat_kernel(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A tower that was made for video has a kernel for each of two frames. A picture fills both."""
    if (kernel := tensors.get(_KERNEL)) is None:
        return tensors
    values = kernel.weight.to_floats()
    if (second := tensors.get(f"{_KERNEL}.1")) and second.shape == kernel.shape:
        values = values + tensors.pop(second.name).weight.to_floats()
    return tensors | {_KERNEL: kernel.holding(values.reshape(kernel.shape[0], -1))}
