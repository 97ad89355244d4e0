"""Weights as the kernels read them: tiles of 16 rows by 128 columns, padded with zeros.

Lane 4g + t of a warp owns columns 32t to 32t + 31 of rows 2g and 2g + 1. A tile holds, in this order:

- each bit plane, as [run][lane][up to 4 words]. A lane's words alternate between its rows, and have the codes
  of even columns in their low half and those of odd columns in their high half. Trits take the place of the
  planes, as [row][byte], until recode.cu reorders them on the device;
- the scales in half precision, as [g][block][row], and any sub-scales plus 128, as [lane][group][row];
- any offsets and sub-offsets, in the same way.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shohin.errors import BackendError
from shohin.kernels import trits
from shohin.kernels.cuda.arithmetic import Products
from shohin.kernels.cuda.kernels import ceil_div, round_up
from shohin.kernels.weights import FLOAT_TYPES, Blocks, Bytes, Coding, Layout, Weight

TILE_ROWS, TILE_COLUMNS = 16, 128
_LANE_COLUMNS = 32


@dataclass(frozen=True)
class TileFormat:
    """A layout, less the differences that tiling removes. Plain floats of any width become halves."""

    coding: Coding
    planes: tuple[int, ...]
    step: int
    zero: int
    scales: int  # to a row of a tile
    group: int
    has_offsets: bool
    levels: tuple[int, ...] = ()

    @classmethod
    def of(cls, layout: Layout) -> "TileFormat":
        if not layout.block:
            return cls(Coding.F16, (16,), 1, 0, 0, 0, False)
        if layout.block % _LANE_COLUMNS or layout.group not in (0, 16, 32) or layout.bits > 8:
            raise BackendError(f"the CUDA back end has no kernel for {layout}")
        scales = TILE_COLUMNS // math.gcd(layout.block, TILE_COLUMNS)
        codes = layout.coding, layout.planes, layout.step, layout.zero
        return cls(*codes, scales, layout.group, layout.has_offsets, layout.levels)

    @property
    def bits(self) -> int:
        return sum(self.planes)

    @property
    def tile_bytes(self) -> int:
        factor_bytes = 2 * self.scales + (TILE_COLUMNS // self.group if self.group else 0)
        code_bytes = trits.BLOCK_BYTES if self.coding is Coding.TRITS else TILE_COLUMNS * self.bits // 8
        return TILE_ROWS * (code_bytes + factor_bytes * (1 + self.has_offsets))

    def products(self, wanted: Products) -> Products:
        """Those that are wanted if they can serve this format, and otherwise F16."""
        if wanted is Products.WGMMA:  # that depends on the step, and not on the format
            return Products.F16
        levels = self.levels or (-self.zero, self.step * (2**self.bits - 1) - self.zero)
        fits_bytes = self.coding not in FLOAT_TYPES and min(levels) >= -128 and max(levels) < 128
        has_one_scale = (self.scales, self.group, self.has_offsets) == (1, 0, False)
        return wanted if fits_bytes and (has_one_scale or wanted is Products.DP4A) else Products.F16

    def matrix_bytes(self, rows: int, columns: int) -> int:
        return ceil_div(rows, TILE_ROWS) * ceil_div(columns, TILE_COLUMNS) * self.tile_bytes

    def constants(self) -> dict[str, int | str]:
        """What tile.cuh asks for."""
        levels = (np.resize(self.levels, 16) + 128).astype(np.uint8).view("<u4")
        return {
            "coding": self.coding.name,
            "low_bits": self.planes[0],
            "high_bits": self.bits - self.planes[0],
            "step": self.step,
            "zero": self.zero,
            "scales": self.scales,
            "group": self.group,
            "has_offsets": int(self.has_offsets),
            **{f"levels_{index}": f"{word}u" for index, word in enumerate(levels)},
        }


def tile(layout: Layout, blocks: Blocks, columns: int) -> Bytes:
    """Some rows of a matrix as [row tile][column tile][byte]."""
    target, planes = TileFormat.of(layout), blocks.planes
    if not layout.block:
        planes = (_halves(np.ascontiguousarray(planes[0]).view(FLOAT_TYPES[layout.coding])).view(np.uint8),)
    parts: list[NDArray[Any]]
    if layout.coding is Coding.TRITS:
        parts = [_cut(planes[0], trits.BLOCK_BYTES).swapaxes(3, 4)]
    else:
        parts = [_tile_plane(plane, width) for plane, width in zip(planes, target.planes, strict=True)]
    for factors, sub_factors in (blocks.scales, blocks.sub_scales), (blocks.offsets, blocks.sub_offsets):
        if factors is not None:
            repeats = layout.block * target.scales // TILE_COLUMNS
            parts.append(_cut(_halves(factors).repeat(repeats, axis=1), target.scales))
        if sub_factors is not None:
            parts.append(_cut(sub_factors.view(np.uint8) ^ np.uint8(128), TILE_COLUMNS // layout.group))
    shape = len(parts[0]), ceil_div(columns, TILE_COLUMNS), -1
    return np.concatenate(
        [np.ascontiguousarray(part).reshape(shape).view(np.uint8) for part in parts], axis=2
    )


def with_scales_merged(weight: Weight) -> Weight:
    """Bonsai in Q2_0 has each scale twice, and int8 products need one to a tile. Finding out reads it all."""

    def scales_of(blocks: Blocks) -> NDArray[Any]:
        assert blocks.scales is not None
        return blocks.scales

    def read(start: int, stop: int) -> Blocks:
        blocks = weight.read(start, stop)
        return blocks._replace(scales=scales_of(blocks)[:, ::2])

    layout = weight.layout
    if (2 * layout.block, layout.has_offsets, weight.columns % TILE_COLUMNS) != (TILE_COLUMNS, False, 0):
        return weight
    pieces = (scales_of(blocks) for _, blocks in weight.pieces())
    if not all(np.array_equal(scales[:, ::2], scales[:, 1::2]) for scales in pieces):
        return weight
    return replace(weight, layout=replace(layout, block=TILE_COLUMNS), read=read)


def interleave(first: Blocks, second: Blocks) -> Blocks:
    """The rows of two matrices in turn."""

    def weave(a: Any, b: Any) -> Any:
        return None if a is None else np.stack([a, b], axis=1).reshape(2 * len(a), -1)

    return Blocks(tuple(map(weave, first.planes, second.planes)), *map(weave, first[1:], second[1:]))


def _halves(numbers: NDArray[Any]) -> NDArray[np.float16]:
    """A number that is not finite stays so, and ends the requests that meet it, as on any back end."""
    with np.errstate(over="ignore"):
        halves = np.ascontiguousarray(numbers.astype(np.float16, copy=False))
    if (halves.view(np.uint16) & 0x7FFF).max() >= 0x7C00 and np.isfinite(numbers[np.isinf(halves)]).any():
        raise BackendError("a weight or scale is too large for half precision, which the CUDA back end needs")
    return halves


def _cut(array: NDArray[Any], per_tile: int) -> NDArray[Any]:
    """(row, item) as [row tile][column tile][g][item][row of the pair]."""
    rows, items = array.shape
    if rows % TILE_ROWS or items % per_tile:
        array = np.pad(array, ((0, round_up(rows, TILE_ROWS) - rows), (0, round_up(items, per_tile) - items)))
    return array.reshape(len(array) // TILE_ROWS, TILE_ROWS // 2, 2, -1, per_tile).transpose(0, 3, 1, 4, 2)


def _tile_plane(plane: Bytes, width: int) -> NDArray[np.uint32]:
    words = np.ascontiguousarray(plane).view(np.uint32)
    if width < 16:
        halves, table = words.view(np.uint16), _parting_table(width)
        words = table.take(halves[:, 0::2]) | table.take(halves[:, 1::2]) << np.uint32(8)
    tiles = _cut(words, 4 * width)
    return tiles.reshape(*tiles.shape[:2], 32, -1, min(4, 2 * width)).swapaxes(2, 3)


@cache
def _parting_table(width: int) -> NDArray[np.uint32]:
    """For any 16 bits of codes, a word with the even ones in its first byte and the odd ones in its third."""
    bits = np.arange(1 << 16, dtype=np.uint32)
    table = np.zeros_like(bits)
    for index in range(16 // width):
        table |= (bits >> index * width & (1 << width) - 1) << (index // 2 * width + index % 2 * 16)
    return table
