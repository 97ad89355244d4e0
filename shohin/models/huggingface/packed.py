"""Low-bit weights in safetensors: MLX's packs, and Bonsai's "unpacked" floats."""

from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from shohin.errors import ModelError
from shohin.kernels.backend import Progress
from shohin.kernels.formats import FORMATS
from shohin.kernels.formats.affine import affine_weight, check_packing
from shohin.kernels.weights import FLOAT_TYPES, Blocks, Bytes, Layout, Weight, pack_codes
from shohin.models.checkpoint import Tensor
from shohin.models.huggingface.safetensors import PACKED_WORDS

_BINARY, _TERNARY = FORMATS["Q1_0"], FORMATS["Q2_0_G128"]
_GROUP = 128


class _Packing(msgspec.Struct):
    group_size: int
    bits: int
    mode: str = "affine"


def join_mlx_packs(tensors: dict[str, Tensor], settings: dict[str, Any]) -> dict[str, Tensor]:
    """Make one tensor of each module's codes, scales and biases."""
    joined = dict(tensors)
    modules = [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]
    # Every packing is checked before any scale is read, so that a bad one is refused before a download.
    for module, packing in [(module, _packing(module, settings)) for module in modules]:
        try:
            codes, scales, biases = (
                joined.pop(f"{module}.{part}") for part in ("weight", "scales", "biases")
            )
        except KeyError as error:
            raise ModelError(f"tensor {error} is missing") from error
        joined[codes.name] = _mlx_tensor(codes, scales, biases, packing)
    for tensor in joined.values():
        if tensor.format == PACKED_WORDS:
            raise ModelError(f"tensor {tensor.name!r} holds packed codes but has no scales")
    return joined


def _packing(module: str, settings: dict[str, Any]) -> _Packing:
    own = settings.get(module)
    packing = msgspec.convert(settings | own if isinstance(own, dict) else settings, _Packing)
    if packing.mode != "affine":
        raise ModelError(f"{module!r} is an MLX pack in mode {packing.mode!r}; only affine is supported")
    check_packing(packing.bits, packing.group_size)
    return packing


def _mlx_tensor(codes: Tensor, scales: Tensor, biases: Tensor, packing: _Packing) -> Tensor:
    if codes.format != PACKED_WORDS or PACKED_WORDS in (scales.format, biases.format):
        raise ModelError(f"tensor {codes.name!r} and its scales do not have the types of an MLX pack")

    words = partial(_values, codes.weight)
    factors = (_values(each.weight, 0, each.weight.rows) for each in (scales, biases))
    weight = affine_weight(packing.bits, packing.group_size, codes.shape, words, *factors)
    has_offsets = weight.layout.has_offsets

    def read(start: int, stop: int) -> Blocks:
        """The factors are read again, since a tenth of a model is too much to keep beside a back end's."""
        planes, offsets = codes.weight.read(start, stop).planes, _values(biases.weight, start, stop)
        if has_offsets:
            return Blocks(planes, _values(scales.weight, start, stop), offsets)
        return Blocks(planes, -offsets)

    shape, files = (weight.rows, weight.columns), codes.files + scales.files + biases.files
    return Tensor(codes.name, shape, f"MLX {packing.bits}-bit", replace(weight, read=read), files)


def _values(weight: Weight, start: int, stop: int) -> NDArray[Any]:
    return weight.read(start, stop).planes[0].view(FLOAT_TYPES[weight.layout.coding])


def repack_low_bit(tensors: dict[str, Tensor], progress: Progress) -> dict[str, Tensor]:
    """Pack each float matrix that holds only ±d, or ±d and 0, with one d to a group. Nothing is lost."""
    candidates = [name for name, tensor in tensors.items() if _starts_low_bit(tensor)]
    repacked = dict(tensors)
    for done, name in enumerate(candidates, 1):
        tensor = tensors[name]
        bits = max(_bits_needed(tensor.weight.layout, blocks) for _, blocks in tensor.weight.pieces())
        if bits <= 2:
            form = "binary" if bits == 1 else "ternary"
            repacked[name] = replace(tensor, format=form, weight=_repacked(tensor.weight, bits))
        progress("Checking low-bit weights", done, len(candidates))
    return repacked


def _starts_low_bit(tensor: Tensor) -> bool:
    weight = tensor.weight
    if len(tensor.shape) != 2 or weight.layout.block or weight.columns % _GROUP:
        return False
    return _bits_needed(weight.layout, weight.read(0, 1)) <= 2


def _groups(layout: Layout, blocks: Blocks) -> tuple[NDArray[Any], NDArray[Any]]:
    """Floats as signed integers, which keep their sign and compare far faster, and their magnitudes."""
    plane: Bytes = blocks.planes[0]
    integers = plane.view(f"<i{layout.bits // 8}").reshape(len(plane), -1, _GROUP)
    return integers, integers & np.iinfo(integers.dtype).max


def _bits_needed(layout: Layout, blocks: Blocks) -> int:
    _, magnitudes = _groups(layout, blocks)
    at_scale = magnitudes == magnitudes.max(axis=-1, keepdims=True)
    if at_scale.all():
        return 1
    return 2 if (at_scale | (magnitudes == 0)).all() else layout.bits


def _repacked(source: Weight, bits: int) -> Weight:
    coding = source.layout.coding

    def read(start: int, stop: int) -> Blocks:
        integers, magnitudes = _groups(source.layout, source.read(start, stop))
        scales = magnitudes.max(axis=-1).view(FLOAT_TYPES[coding])
        if bits == 1:
            return Blocks(
                (np.packbits(integers.reshape(stop - start, -1) >= 0, axis=1, bitorder="little"),), scales
            )
        codes = (integers > 0).view(np.uint8) << 1 | (magnitudes == 0).view(np.uint8)
        return Blocks(pack_codes(codes.reshape(stop - start, -1), (2,)), scales)

    layout = replace((_BINARY if bits == 1 else _TERNARY).layout, scale_type=coding)
    return Weight(layout, source.rows, source.columns, read, source.rotation)
