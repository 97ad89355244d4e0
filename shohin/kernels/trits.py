"""Ternary codes in base 3, as ggml packs them.

A byte is a fraction of 256 whose base-3 digits are codes. So tripling it pushes the first code out at the
top, and leaves the others. A block is cut into runs of bytes, and digit n of a run's bytes is a run of codes.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Runs = Sequence[tuple[int, int]]  # the bytes in each, and the codes in each of those bytes

RUNS: Runs = ((16, 5), (8, 5), (2, 4))  # of PTQ1_0, and of every layout whose coding is TRITS
BLOCK_BYTES = sum(size for size, _ in RUNS)


def unpack(packed: NDArray[np.uint8], runs: Runs = RUNS) -> NDArray[np.uint8]:
    """From rows of whole blocks to rows with a byte for each code."""
    blocks, parts = packed.reshape(len(packed), -1, sum(size for size, _ in runs)), []
    for size, digits in runs:
        run, blocks = np.ascontiguousarray(blocks[..., :size]), blocks[..., size:]
        parts += [_first_digit(run * 3**digit) for digit in range(digits)]
    return np.concatenate(parts, axis=-1).reshape(len(packed), -1)


def pack(codes: NDArray[np.uint8], runs: Runs = RUNS) -> NDArray[np.uint8]:
    """The inverse of `unpack`."""
    blocks, parts = codes.reshape(len(codes), -1, sum(size * digits for size, digits in runs)), []
    for size, digits in runs:
        run, blocks = np.split(blocks, [size * digits], axis=-1)
        places = np.array([81, 27, 9, 3, 1], np.uint16)[:digits, None]
        number = (run.reshape(*run.shape[:2], digits, size) * places).sum(axis=-2, dtype=np.uint16)
        parts.append((number * 256 + 242) // 243)
    return np.concatenate(parts, axis=-1).astype(np.uint8).reshape(len(codes), -1)


def _first_digit(fractions: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return (fractions > 256 // 3).view(np.uint8) + (fractions > 512 // 3).view(np.uint8)
