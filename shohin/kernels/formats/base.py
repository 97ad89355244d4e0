"""What a format is, and the pieces that the decoders share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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

        return replace(self.weight(source.rows, source.columns, read_rows), rotation=source.rotation)


def flat(field: NDArray[Any]) -> NDArray[Any]:
    """Join the blocks of each row. Copying each as one item is ten times as fast as byte by byte."""
    blocks = field.view(f"V{field.shape[-1] * field.itemsize}")
    return np.ascontiguousarray(blocks).view(field.dtype).reshape(len(field), -1)


def squeeze(codes: Bytes, width: int) -> Bytes:
    """Pack contiguous codes of `width` bits, one to a byte, into a plane."""
    per_byte = 8 // width
    top = 8 * (per_byte - 1)
    # One multiplication moves each code of a word to its place in the word's top byte.
    multiplier = sum(1 << top - (8 - width) * i for i in range(per_byte))
    words: NDArray[Any] = codes.view(f"<u{per_byte}") * multiplier
    words >>= top
    return words.astype(np.uint8)


def join_runs(planes: Sequence[Bytes], run: int) -> Bytes:
    """Take `run` bytes from each of `planes` in turn."""
    return flat(np.stack([plane.view(f"V{run}") for plane in planes], axis=-1)).view(np.uint8)


def unstride(field: Bytes, width: int, run: int) -> Bytes:
    """A plane from ggml's order: `run` bytes hold `run` codes in their low bits, the next above them."""
    packed = flat(field)
    layers = [squeeze(packed >> shift & 2**width - 1, width) for shift in range(0, 8, width)]
    return join_runs(layers, run * width // 8)


def stride(codes: Bytes, width: int, run: int) -> Bytes:
    """Pack (rows, blocks, codes) in the order that `unstride` reads."""
    layers = codes.reshape(*codes.shape[:2], -1, 8 // width, run)
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    packed: Bytes = np.bitwise_or.reduce(layers << shifts, axis=-2)
    return packed.reshape(*codes.shape[:2], -1)


def decode_signed_bytes(records: Records) -> Blocks:
    """For a layout of 8 bits whose zero is 128."""
    return Blocks((flat(records["qs"].view(np.uint8) ^ 0x80),), records["d"])


def scale_down(blocks: Floats, scales: Floats) -> Floats:
    """blocks / scales as ggml computes it: by the inverse, and zero where the scale has none."""
    inverse = np.divide(
        1, scales, out=np.zeros_like(scales), where=np.abs(scales) >= np.finfo(np.float32).tiny
    )
    scaled: Floats = blocks * inverse[..., None]
    return scaled


def round_scaled(blocks: Floats, scales: Floats) -> Floats:
    """blocks / scales, with halves rounded away from zero, as in ggml."""
    scaled = scale_down(blocks, scales)
    rounded: Floats = np.trunc(scaled + np.copysign(np.nextafter(np.float32(0.5), np.float32(0)), scaled))
    return rounded
