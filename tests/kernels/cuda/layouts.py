"""One name for each distinct layout, the MLX packs among them, and a way to make exact weights."""

import numpy as np

from shohin.kernels.formats import FORMATS
from shohin.kernels.weights import Blocks, Coding, Layout, Weight

_NAMES = {form.layout: name for name, form in reversed(FORMATS.items())} | {
    Layout(Coding.INTEGER, bits, block, has_offsets=True, scale_type=scales): f"MLX{bits}"
    for bits, block, scales in [
        (1, 128, Coding.F16),
        (2, 128, Coding.BF16),
        (3, 64, Coding.F16),
        (4, 64, Coding.BF16),
        (6, 32, Coding.F16),
        (8, 64, Coding.F32),
    ]
}
LAYOUTS = {name: layout for layout, name in _NAMES.items()}


def dense(numbers):
    plane = numbers.astype(np.float32).view(np.uint8)
    return Weight(FORMATS["F32"].layout, *numbers.shape, lambda start, stop: Blocks((plane[start:stop],)))
