"""Looking through every weight of a model for damage that its header cannot show."""

from collections.abc import Collection

import numpy as np

from shohin.kernels.backend import Progress, no_progress
from shohin.kernels.weights import Blocks, Coding, Layout
from shohin.models.checkpoint import Tensor

# A float is infinite or not a number exactly when all of these bits are set.
_NOT_FINITE_BITS = {
    Coding.E4M3: 0x7F,
    Coding.E5M2: 0x7C,
    Coding.F16: 0x7C00,
    Coding.BF16: 0x7F80,
    Coding.F32: 0x7F80_0000,
}


def find_damage(tensors: Collection[Tensor], progress: Progress = no_progress) -> list[str]:
    """A line for each damaged tensor."""
    problems, done, total = [], 0, sum(tensor.nbytes for tensor in tensors)
    for tensor in tensors:
        if problem := _problem(tensor):
            problems.append(f"tensor {tensor.name!r} ({tensor.format}) {problem}")
        done += tensor.nbytes
        progress("Checking weights", done, total)
    return problems


def is_finite(layout: Layout, blocks: Blocks) -> bool:
    if any(part is not None and not np.isfinite(part).all() for part in (blocks.scales, blocks.offsets)):
        return False
    if (mask := _NOT_FINITE_BITS.get(layout.coding)) is None:
        return True
    words = np.ascontiguousarray(blocks.planes[0]).view(f"<u{layout.bits // 8}")
    return bool((words & mask != mask).all())


def _problem(tensor: Tensor) -> str | None:
    weight, is_blank = tensor.weight, len(tensor.shape) == 2  # a bias may well be all zeros
    for start, blocks in weight.pieces():
        if not is_finite(weight.layout, blocks):
            rows = range(start, start + len(blocks.planes[0]))
            row = next(
                (row for row in rows if not is_finite(weight.layout, weight.read(row, row + 1))), start
            )
            return f"has a scale or weight that is not finite, in row {row:,}"
        numbers = (blocks.planes[0],) if blocks.scales is None else (blocks.scales, blocks.offsets)
        is_blank = is_blank and not any(part is not None and part.any() for part in numbers)
    return "is all zeros, as after an unfinished download" if is_blank else None
