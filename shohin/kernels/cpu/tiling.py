"""How matrices and activations lie in memory for the CPU kernels.

A matrix is cut into strips of `lanes` rows, and a strip is a run of blocks. Inside a block, lane r
holds row r's scale and then row r's codes, a 32-bit word at a time, so no sum ever crosses lanes.
The blocks may be dealt in turn into a few streams, since some cores read several much faster than one.

The words keep the file's bit order. One shift and one mask of a word leave four codes, one in each
byte, and we call that a step. A step's columns are not neighbours, so the activations are stored in
the order of the steps; reordering those is cheaper than reordering the weights.

With narrow tables a lane is a byte. Byte b of each word belongs to quarter b of the strip's rows.

Trits keep the file's bytes too: six words of five steps each, and a half word that gives the last two.
"""

from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shohin.kernels import trits
from shohin.kernels.cpu.isa import Isa, TileShape
from shohin.kernels.layers import COLUMN_MULTIPLE
from shohin.kernels.weights import FLOAT_TYPES, Blocks, Bytes, Coding, Layout, Weight

CACHE_LINE = 64
FACTOR_BYTES = 12  # for a group of activations: their scale, their sum's start, their scaled sum or shares
SMALLEST_PEAK = 1e-30  # of such a group, which keeps the inverse of its scale finite
TABLE_BIAS = 128  # makes the entries of tables unsigned
TRIPLES_GROUP = 32
NARROW_UNIT = 1 << 16  # their sums are left in the upper half of a word
TRIT_WORDS, TRITS_IN_BYTE = trits.BLOCK_BYTES // 4, 5
_WIDEST_GROUP = 128
_FEWEST_FOR_HALVES = 6
_SAMPLED_ROWS = 64


class Method(StrEnum):
    """How a matmul multiplies, which depends on the layout and on the instruction set."""

    FLOATS = auto()
    BYTES = auto()  # four int8 products to a 32-bit sum
    BYTE_PAIRS = auto()  # without VNNI: two 16-bit sums in a lane, a third cheaper where they cannot overflow
    SHORTS = auto()  # without VNNI: 8-bit codes would saturate those, so the activations are int16
    TABLES = auto()  # four 1-bit weights pick one of the 16 signed sums of their columns
    NARROW_TABLES = auto()  # the same, but a table serves 16 neighbouring bytes, so a lane is a byte
    TRIPLES = auto()  # three trits pick one of the sums of their columns


_VALUE_BYTES = {Method.BYTES: 1, Method.BYTE_PAIRS: 1, Method.SHORTS: 2, Method.TRIPLES: 6}  # for a column


@dataclass(frozen=True)
class Activations:
    """The form in which a matmul wants its input. Each token has its values, then each group's factors."""

    method: Method
    group: int = COLUMN_MULTIPLE  # columns that share a scale
    fields: int = 1  # codes in a byte of the matrix, which decides the order of the values
    zero: int = 0  # subtracted from each code, by starting the sum at -zero * sum(values)
    base_3: bool = False  # the steps are those of trits
    in_shares: bool = False  # the columns of a lane's two 16-bit sums are rounded apart: see Tiling
    halved_from: int = 0  # tokens; so many get only half of each table, for native/signs.py

    @property
    def columns(self) -> list[int]:
        """Of a group, in the order of the steps."""
        if self.base_3:
            return _trit_columns()
        return [step_column(step, byte, self.fields) for step in range(self.group // 4) for byte in range(4)]

    def value_bytes(self, columns: int) -> int:
        return columns * _VALUE_BYTES.get(self.method, 4)

    def row_bytes(self, columns: int) -> int:
        return row_stride(self.value_bytes(columns) + columns // self.group * FACTOR_BYTES)


@dataclass(frozen=True)
class Tiling:
    layout: Layout
    isa: Isa
    ternary: bool = False  # every level is -1, 0 or 1, though two bits could also say 2
    # Whether it rounds in groups of 64 though its block is 128. Summing in pairs, it can do so in one group,
    # of which a pair's two sums take a share each. Joining them multiplies by the ratio of their scales.
    rounds_halves: bool = False
    in_triples: bool = False

    @property
    def method(self) -> Method:
        layout = self.layout
        if layout.coding in FLOAT_TYPES:
            return Method.FLOATS
        if self.isa.table_tile and (layout.bits, layout.step, layout.zero) == (1, 2, 1):
            return Method.TABLES if self.isa.has_vbmi else Method.NARROW_TABLES
        if self.in_triples:
            return Method.TRIPLES
        if not self.isa.adds_in_pairs:
            return Method.BYTES
        if self._whole_bytes:
            return Method.SHORTS
        return Method.BYTE_PAIRS if self._fits_in_pairs(layout.zero + self.centre) else Method.BYTES

    @property
    def centre(self) -> int:
        """Taken from each code and given back with the offsets, where that lets pairs be summed."""
        layout = self.layout
        middle = 2 ** (layout.bits - 1) - layout.zero
        helps = not self._fits_in_pairs(layout.zero) and self._fits_in_pairs(layout.zero + middle)
        return middle if self.isa.adds_in_pairs and layout.has_offsets and helps else 0

    def _fits_in_pairs(self, zero: int) -> bool:
        largest_level = max(zero, 2**self.layout.bits - 1 - zero)
        return self.layout.step == 1 and largest_level * 127 * self.group // 2 < 2**15

    @property
    def shape(self) -> TileShape:
        if self.method is Method.FLOATS:
            return self.isa.tile
        if self.isa.table_tile and self.method in (Method.TABLES, Method.NARROW_TABLES, Method.TRIPLES):
            return self.isa.table_tile
        return (
            self.isa.low_bit_tile if self.layout.bits <= 2 and not self.layout.group else self.isa.byte_tile
        )

    @property
    def lookup_tokens(self) -> int:
        return self.isa.lookup_tokens if self.ternary and not self.in_triples else 0

    @property
    def block(self) -> int:
        return self.layout.block or COLUMN_MULTIPLE

    @property
    def group(self) -> int:
        if self.in_triples:
            return TRIPLES_GROUP
        halved = self.rounds_halves and not self.isa.adds_in_pairs
        return self.layout.group or min(self.block, _WIDEST_GROUP) // (2 if halved else 1)

    @property
    def zero(self) -> int:
        return 128 if self.layout.coding is Coding.NONLINEAR else self.layout.zero

    @property
    def signed(self) -> bool:
        """Whether the kernel subtracts 128 from each code, for want of products of unsigned bytes."""
        return self._whole_bytes and not (self.isa.is_x86 or self.isa.is_wasm)

    @property
    def _whole_bytes(self) -> bool:
        return self.layout.bits == 8 or self.layout.coding is Coding.NONLINEAR

    @property
    def base_3(self) -> bool:
        return self.layout.coding is Coding.TRITS

    @property
    def activations(self) -> Activations:
        if self.method is Method.FLOATS:
            return Activations(self.method)
        zero = self.zero + self.centre - 128 * self.signed
        fields = TRITS_IN_BYTE if self.base_3 else 8 // self.layout.planes[0]
        in_shares = self.rounds_halves and self.isa.adds_in_pairs
        in_halves = self.method is Method.NARROW_TABLES and self.isa.is_x86 and self.group == self.block
        halved_from = _FEWEST_FOR_HALVES * in_halves
        return Activations(self.method, self.group, fields, zero, self.base_3, in_shares, halved_from)

    @cached_property
    def record(self) -> np.dtype[np.void]:
        """One block of one strip. Every field is (items, lanes)."""
        layout, lanes = self.layout, self.shape.lanes
        fields: list[tuple[str, Any, tuple[int, int]]] = []
        for name in ("scales", "offsets")[: bool(layout.block) + layout.has_offsets]:
            fields.append((name, FLOAT_TYPES[layout.scale_type], (1, lanes)))
            if layout.group:
                fields.append((f"sub_{name}", np.int8, (self.block // layout.group, lanes)))
        if self.base_3:
            return np.dtype([*fields, ("tail", "<u2", (1, lanes)), ("low", "<u4", (TRIT_WORDS, lanes))])
        for name, width in zip(("low", "high"), layout.planes, strict=False):
            unit = {Method.FLOATS: layout.bits // 8, Method.NARROW_TABLES: 1}.get(self.method, 4)
            fields.append((name, f"<u{unit}", (self.block * width // 8 // unit, lanes)))
        return np.dtype(fields)

    def place(self, field: str) -> int:
        """Where a field starts in a block, or 0 if this layout lacks it."""
        fields = self.record.fields
        return int(fields[field][1]) if fields and field in fields else 0

    def strips(self, weight: Weight) -> int:
        return -(-weight.rows // self.shape.lanes)

    def stream_bytes(self, weight: Weight) -> int:
        blocks = self.strips(weight) * (weight.columns // self.block)
        return row_stride(-(-blocks // self.isa.streams) * self.record.itemsize)

    def adopt(self, blocks: Blocks, source: Layout) -> Blocks | None:
        """Some rows in this tiling's layout, or None if they are not what it counts on."""
        if self.ternary and not self.base_3:
            words = np.ascontiguousarray(blocks.planes[0]).view(np.uint64)
            if np.bitwise_or.reduce(words >> 1 & words, axis=None) & 0x5555_5555_5555_5555:
                return None
        if self.layout == source:
            return blocks
        assert blocks.scales is not None
        bits = blocks.scales.view(f"u{blocks.scales.itemsize}")
        repeated = np.array_equal(bits[:, ::2], bits[:, 1::2])
        return blocks._replace(scales=blocks.scales[:, ::2]) if repeated else None

    def pack(self, blocks: Blocks, first_row: int, columns: int, streams: Bytes) -> None:
        """Tile some rows, from the start of a strip, into memory that has a row for each stream."""
        lanes, count = self.shape.lanes, len(blocks.planes[0])
        whole, rest = divmod(count, lanes)
        strips = (np.zeros if rest else np.empty)((whole + bool(rest), columns // self.block), self.record)
        for name, rows in self._fields(blocks).items():
            target = strips[name].transpose(0, 3, 1, 2)  # strip, lane, block, item
            rows = rows.reshape(count, *target.shape[2:])
            target[:whole] = rows[: whole * lanes].reshape(whole, *target.shape[1:])
            target[whole:, :rest] = rows[whole * lanes :]
        if self.method is Method.NARROW_TABLES:
            codes = strips["low"].reshape(*strips["low"].shape[:-1], 4, -1)
            strips["low"] = codes.swapaxes(-1, -2).reshape(strips["low"].shape)
        size, first = self.record.itemsize, first_row // lanes * strips.shape[1]
        for turn in range(self.isa.streams):
            place, stream = divmod(first + turn, self.isa.streams)
            dealt = strips.view(np.uint8).reshape(-1, size)[turn :: self.isa.streams]
            streams[stream, place * size :][: dealt.size].reshape(dealt.shape)[:] = dealt

    def _fields(self, blocks: Blocks) -> dict[str, NDArray[Any]]:
        fields = {name: part for name, part in blocks._asdict().items() if isinstance(part, np.ndarray)}
        if self.base_3:
            block = np.dtype([("low", "<u4", TRIT_WORDS), ("tail", "<u2")])
            records = np.ascontiguousarray(blocks.planes[0]).view(block)
            return fields | {"low": records["low"], "tail": records["tail"]}
        fields["low"] = np.ascontiguousarray(blocks.planes[0]).view(self.record["low"].base)
        if len(blocks.planes) > 1:
            halves = np.ascontiguousarray(blocks.planes[1]).view("<u2")
            first, second = _high_plane_tables(*self.layout.planes)
            fields["high"] = first[halves[:, ::2]] | second[halves[:, 1::2]]
        return fields


def tilings_of(weight: Weight, isa: Isa) -> list[Tiling]:
    """The ways in which a matrix might be held, best first. Only its values tell, but the last takes any."""
    layout, plain = weight.layout, Tiling(weight.layout, isa)
    if layout.coding is Coding.TRITS:
        return [replace(plain, ternary=True)]
    if layout != Layout(Coding.INTEGER, 2, layout.block, zero=1, scale_type=layout.scale_type):
        return [plain]
    ternary = replace(plain, ternary=True, in_triples=isa.has_vbmi and _is_dense(weight))
    tilings = [ternary, plain]
    if layout.block == 64 and weight.columns % 128 == 0:  # Q2_0 holds each scale of a ternary model twice
        # A wider group of activations would spread an outlier's error further. Rotated ones have none.
        merged, halves = replace(layout, block=128), weight.rotation is None and not ternary.in_triples
        tilings.insert(0, replace(ternary, layout=merged, rounds_halves=halves))
    return tilings


def _is_dense(weight: Weight) -> bool:
    """Whether most of a sample of its trits are not 0, as in a model that was trained with them.

    A triple is rounded once however many of its columns count, which gains nothing where few do.
    """
    middle = weight.rows // 2
    codes = weight.read(middle, min(middle + _SAMPLED_ROWS, weight.rows)).planes[0]
    return bool(np.bitwise_count(codes & 0x55).sum() < 2 * codes.size)


def step_column(step: int, byte: int, fields: int) -> int:
    """The column that a step holds in one of its four bytes."""
    return step // fields * 4 * fields + byte * fields + step % fields


def _trit_columns() -> list[int]:
    columns, first = [], 0
    for size, digits in trits.RUNS:
        run = np.arange(first, first := first + size * digits).reshape(digits, -1, min(size, 4))
        columns += (run[[0, 2, 1, 3]] if size < 4 else run).swapaxes(0, 1).ravel().tolist()
    return columns


def row_stride(size: int) -> int:
    """An odd number of cache lines, so that the rows of a tile fall into different cache sets."""
    return (-(-size // CACHE_LINE) | 1) * CACHE_LINE


@cache
def _high_plane_tables(low: int, high: int) -> NDArray[np.uint32]:
    """For each half of a word of high bits: where its bits go, to follow the steps of the low plane."""
    words = np.arange(1 << 16, dtype=np.uint32) << np.array([[0], [16]], np.uint32)
    moved = np.zeros_like(words)
    for step, byte in np.ndindex(8 // high, 4):
        field = words >> step_column(step, byte, 8 // low) * high & 2**high - 1
        moved |= field << 8 * byte + step * high
    return moved
