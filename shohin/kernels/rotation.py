"""The Hadamard rotation in which Bonsai 2's matrices are stored."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shohin.errors import ModelError

LARGEST_BLOCK = 8192  # a kernel keeps one block on its stack


@dataclass(frozen=True, eq=False)
class Rotation:
    """x becomes H(signs * x), where H is the normalised Walsh-Hadamard transform of each `block` columns.

    Matrices that take the same input should share one of these, so that the input is rotated once.
    """

    block: int
    signs: NDArray[np.float32]

    def __post_init__(self) -> None:
        block, width = self.block, len(self.signs)
        if not 0 < block <= LARGEST_BLOCK or block & block - 1:
            raise ModelError(
                f"the rotation's block size, {block}, is not a power of two up to {LARGEST_BLOCK}"
            )
        if width % block:
            raise ModelError(f"the rotation's block size, {block}, does not divide the width {width}")
        if not (np.abs(self.signs) == 1).all():
            raise ModelError("a sign of the rotation is neither 1 nor -1")

    def apply(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        return self._transform(rows * self.signs)

    def undo(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        return self._transform(rows) * self.signs

    def _transform(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        x = rows
        for power in range(self.block.bit_length() - 1):
            low, high = x.reshape(-1, 2, 1 << power).swapaxes(0, 1)
            x = np.stack([low + high, low - high], axis=1)
        return x.reshape(rows.shape) * np.float32(self.block**-0.5)
