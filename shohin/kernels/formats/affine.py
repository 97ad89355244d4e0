"""MLX's affine packs, in which a weight is scale * code + bias and the codes are already one plane."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shohin.errors import ModelError
from shohin.kernels.weights import Blocks, Coding, Layout, Weight

_BITS = (1, 2, 4, 8)
_GROUPS = (32, 64, 128)
_SCALE_TYPES = {"float16": Coding.F16, "bfloat16": Coding.BF16, "float32": Coding.F32}
_SYMMETRIC_STEPS = {1: 2, 2: 1}  # by bits: Bonsai's levels are step * code - 1


def check_packing(bits: int, group: int) -> None:
    if bits not in _BITS or group not in _GROUPS:
        raise ModelError(f"MLX packs of {bits} bits in groups of {group} are not supported")


def affine_weight(
    bits: int,
    group: int,
    shape: tuple[int, ...],
    read_words: Callable[[int, int], NDArray[Any]],
    scales: NDArray[Any],
    biases: NDArray[Any],
) -> Weight:
    """The matrix of a pack. `shape` is that of its 32-bit words, whose rows `read_words(start, stop)` gives.

    Binary and ternary packs lose their biases, which say nothing, and so get the faster Bonsai layouts.
    """
    check_packing(bits, group)
    if scales.dtype.name not in _SCALE_TYPES or biases.dtype != scales.dtype:
        raise ModelError(f"an MLX pack cannot have {scales.dtype} scales and {biases.dtype} biases")
    if scales.ndim != 2 or biases.shape != scales.shape:
        raise ModelError(f"an MLX pack cannot have {scales.shape} scales and {biases.shape} biases")
    rows, columns = len(scales), scales.shape[1] * group
    if tuple(shape) != (rows, columns * bits // 32):
        raise ModelError(f"{shape} words do not hold {scales.shape} groups of {group} codes of {bits} bits")

    scale_type, step = _SCALE_TYPES[scales.dtype.name], _SYMMETRIC_STEPS.get(bits)
    if step and np.array_equal(scales.astype(np.float32), biases.astype(np.float32) * -step):
        layout = Layout(Coding.INTEGER, bits, block=group, zero=1, step=step, scale_type=scale_type)
    else:
        layout = Layout(Coding.INTEGER, bits, block=group, has_offsets=True, scale_type=scale_type)

    def read(start: int, stop: int) -> Blocks:
        planes = (read_words(start, stop).view(np.uint8),)
        if layout.has_offsets:
            return Blocks(planes, scales[start:stop], biases[start:stop])
        return Blocks(planes, -biases[start:stop])

    return Weight(layout, rows, columns, read)
