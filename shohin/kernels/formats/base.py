"""What a format is, and the pieces that the decoders share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shohin.kernels.weights import Blocks, Bytes, Floats, Layout, Weight, dequantize

Records = NDArray[np.void]  # (rows, blocks) of a format's record type


@dataclass(frozen=True)
class Format:
    name: str
    layout: Layout
    record: np.dtype[Any]  # one block as it lies in a file
    decoder: Callable[[Records], Blocks]
    encoder: Callable[[Floats, Records], None] | None = None  # fills records from (rows, blocks, weights)

    @property
    def block_size(self) -> int:
        return self.layout.block or 1

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_size * self.record.itemsize

    def decode(self, rows: Bytes) -> Blocks:
        """Decode a contiguous array of shape (rows, row bytes)."""
        return self.decoder(rows.view(self.record))

    def encode(self, weights: Floats) -> Bytes:
        """Encode (rows, columns) into (rows, row bytes)."""
        if self.encoder is None:
            raise ValueError(f"{self.name} can be read but not written")
        blocks = weights.reshape(len(weights), -1, self.block_size)
        records = np.zeros(blocks.shape[:2], self.record)
        self.encoder(blocks, records)
        return records.view(np.uint8)

    def weight(self, rows: int, columns: int, read_rows: Callable[[int, int], Bytes]) -> Weight:
        """A matrix whose bytes come from `read_rows(start, stop)`."""
        return Weight(self.layout, rows, columns, lambda start, stop: self.decode(read_rows(start, stop)))

    def quantize(self, source: Weight) -> Weight:
        """`source`, re-encoded in this format as it is read."""

        def read_rows(start: int, stop: int) -> Bytes:
            return self.encode(dequantize(source.layout, source.read(start, stop)))

        return self.weight(source.rows, source.columns, read_rows)


def flat(field: NDArray[Any]) -> NDArray[Any]:
    """Join the blocks of each row."""
    return field.reshape(len(field), -1)


def round_scaled(blocks: Floats, scales: Floats) -> Floats:
    """blocks / scales, with halves rounded away from zero and zero where the scale is zero, as in ggml."""
    inverse = np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)
    scaled = blocks * inverse[..., None]
    rounded: Floats = np.trunc(scaled + np.copysign(np.nextafter(np.float32(0.5), np.float32(0)), scaled))
    return rounded
