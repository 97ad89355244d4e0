"""The ternary matmul for many tokens, with tokens in lanes (Vec-LUT, arXiv 2512.06443).

Four trits can make only 81 sums of their columns' values. A table holds those for a batch of tokens, so
one load and one addition do four products for each token. Eight tables fit the L1 cache and cover a
part of a block, and all the rows of a band pass by them before the next are built. The sums are exact,
and the floats are handled in a tile's order, so the results are a tile's.

A sum needs 16 bits, so a lane holds two tokens: one of the batch's first half below one of its second.
"""

from itertools import accumulate
from typing import NamedTuple

from shohin.kernels.cpu.abi import LOOKUP_ROWS, Address, Rows
from shohin.kernels.cpu.native.arithmetic import fma, integer_zeros, side_by_side, to_floats, zeros
from shohin.kernels.cpu.native.blocks import block_finder, code_reader, factor_readers
from shohin.kernels.cpu.native.language import Function, Tile, inline, not_unrolled, opaque
from shohin.kernels.cpu.native.memory import F32, I32, I64, load, load_apart, peek, prefetch, store
from shohin.kernels.cpu.native.products import add_halves, byte_multiplier
from shohin.kernels.cpu.tiling import CACHE_LINE, FACTOR_BYTES, Tiling

_TABLES = 8
_COLUMNS = 4 * _TABLES  # of a part
_ENTRIES = 138  # an entry's number has two trits in each nibble; the gaps cost no cache
_UPPER = 1 << 16
_BIAS = 512  # keeps the halves of an entry positive, so that 32-bit arithmetic can build it


class Band(NamedTuple):
    """Some neighbouring strips, times one batch."""

    streams: Rows
    first: int
    strips: int
    x: Rows
    columns: int
    scratch: Address


class _Scratch(NamedTuple):
    """Where things are in a thread's scratch memory. The rows' results come first, in floats."""

    sums: int  # for each of a block's groups, of which there are at most two
    tables: int
    values: int  # of a part's columns
    offsets: int  # of the entries that a strip picks; the next strip's are made meanwhile
    scales: int  # of that strip

    @classmethod
    def of(cls, tiling: Tiling) -> "_Scratch":
        entry, offset_bytes = 2 * tiling.lookup_tokens, 2 * _TABLES * tiling.shape.lanes
        entries = 2 * LOOKUP_ROWS, 2 * LOOKUP_ROWS, _TABLES * _ENTRIES, _COLUMNS
        return cls(*accumulate([*(count * entry for count in entries), 2 * offset_bytes]))


def make_lookups(tiling: Tiling) -> tuple[Function, Function]:
    """`look_up(band)`, and then `read(scratch, strip of the band, token of the batch)` gives the results."""
    lanes, tokens, block_size = tiling.shape.lanes, tiling.lookup_tokens, tiling.block
    parts, group_parts, row_bytes = block_size // _COLUMNS, tiling.group // _COLUMNS, 4 * tokens
    build = _table_builder(tiling)
    begin_group, go_on = _passer(tiling, begins=True), _passer(tiling)
    close_block = _passer(tiling, closes=True)

    @inline
    def look_up(band: Band) -> None:
        for row in range(band.strips * lanes):
            store(F32, band.scratch + row * row_bytes, zeros(1, tokens))
        for index in range(band.columns // block_size):
            for part in range(not_unrolled(parts)):
                build(band, index * block_size + part * _COLUMNS)
                if part == parts - 1:
                    close_block(band, index, parts - 1)
                elif part % group_parts:
                    go_on(band, index, part)
                else:
                    begin_group(band, index, part)

    @inline
    def read(scratch: Address, strip: int, token: int) -> Tile:
        return load_apart(F32, scratch + strip * lanes * row_bytes + 4 * token, row_bytes, lanes)

    return look_up, read


def _table_builder(tiling: Tiling) -> Function:
    """Table 4q + b sums byte b of the four steps from 4q on."""
    half, entry, places = tiling.lookup_tokens // 2, 2 * tiling.lookup_tokens, _Scratch.of(tiling)

    @inline
    def build(band: Band, column: int) -> None:
        values, stride = band.scratch + places.values, band.x.stride
        for step in range(not_unrolled(_TABLES)):
            words = band.x.start + column + 4 * step
            lower = load_apart(I32, words, stride, half) ^ 0x80808080
            upper = load_apart(I32, words + half * stride, stride, half) ^ 0x80808080
            for byte in range(4):
                pair = (lower >> 8 * byte & 0xFF | (upper >> 8 * byte & 0xFF) << 16) - 0x00800080
                store(I32, values + (step // 4 * 16 + 4 * byte + step % 4) * entry, pair)
        for table in range(not_unrolled(_TABLES)):
            four, y = values + 4 * table * entry, band.scratch + places.tables + table * _ENTRIES * entry
            a, b = load(I32, four, half), load(I32, four + entry, half)
            c, d = load(I32, four + 2 * entry, half), load(I32, four + 3 * entry, half)
            for fourth in range(3):
                for third in range(3):
                    for second in range(3):
                        middle = _BIAS * (_UPPER + 1) + d * (fourth - 1) + c * (third - 1) + b * (second - 1)
                        for first in range(3):
                            number = (3 * fourth + third) << 4 | 3 * second + first
                            store(I32, y + number * entry, middle + a * (first - 1))

    return build


def _offset_writer(tiling: Tiling) -> Function:
    """`write(block, part, y)` gives each row four words, each with the 16-bit offsets of two entries."""
    lanes, codes, parts = tiling.shape.lanes, tiling.place("low"), tiling.block // _COLUMNS
    fields, read_codes = tiling.activations.fields, code_reader(tiling)
    even, odd = (byte_multiplier(byte, 2 * tiling.lookup_tokens) for byte in range(2))

    @inline
    def write_four(numbers: Tile, y: Address) -> None:
        store(I32, y, even(numbers))
        store(I32, y + 4 * lanes, odd(numbers))

    @inline
    def from_bits(block: Address, part: int, y: Address) -> None:
        for quad in range(2):
            bits = load(I32, block + codes + 4 * lanes * (2 * part + quad), lanes)
            write_four(bits - (bits >> 2 & 0x33333333), y + 8 * lanes * quad)

    @inline
    def read_two(block: Address, step: int) -> Tile:
        second = read_codes(block, (step + 1) // fields, (step + 1) % fields)
        return read_codes(block, step // fields, step % fields) + second * 3

    @inline
    def from_base_3(block: Address, part: int, y: Address) -> None:
        for known in range(parts):  # steps share their unpacking only where LLVM knows which they are
            if opaque(part) == known:
                for quad in range(2):
                    step = 8 * known + 4 * quad
                    write_four(read_two(block, step) | read_two(block, step + 2) << 4, y + 8 * lanes * quad)

    return from_base_3 if tiling.base_3 else from_bits


def _passer(tiling: Tiling, *, begins: bool = False, closes: bool = False) -> Function:
    """`run(band, block, part)` passes the band's rows by the tables, and adds to their group's sums."""
    lanes, tokens, block_size = tiling.shape.lanes, tiling.lookup_tokens, tiling.block
    groups, group_parts, places = block_size // tiling.group, tiling.group // _COLUMNS, _Scratch.of(tiling)
    half, entry, offset_bytes = tokens // 2, 2 * tokens, 2 * _TABLES * lanes
    block_at, (block_scales, _) = block_finder(tiling), factor_readers(tiling, "scales")
    write_offsets, add_entries, close = _offset_writer(tiling), _entry_adder(tiling), _closer(tiling)
    block_bytes, part_bytes = tiling.record.itemsize, tiling.record.itemsize * _COLUMNS // block_size
    start = (-_BIAS * tiling.group // 4 % _UPPER) * (_UPPER + 1)
    lines, run_rows = part_bytes // CACHE_LINE + 1, min(lanes, 16)

    @inline
    def run(band: Band, index: int, part: int) -> None:
        blocks, scratch = band.columns // block_size, band.scratch
        factors = band.x.start + band.columns + index * groups * FACTOR_BYTES
        x_scales = (
            load_apart(F32, factors, band.x.stride, tokens) * (1 / _UPPER),
            load_apart(F32, factors + (groups - 1) * FACTOR_BYTES, band.x.stride, tokens) * (1 / _UPPER),
        )
        number, sums = (
            band.first * blocks + index,
            scratch + places.sums + part // group_parts * LOOKUP_ROWS * entry,
        )
        block, offsets = block_at(band.streams, number), scratch + places.offsets
        write_offsets(block, part, offsets)
        for strip in range(band.strips):
            ahead = block + blocks * block_bytes  # STREAMS strips on
            prefetch(ahead + part * part_bytes, lines)
            if closes:
                prefetch(ahead)
                store(F32, scratch + places.scales, block_scales(block))
            picks, offsets = offsets, scratch + places.offsets + (strip + 1) % 2 * offset_bytes
            if strip + 1 < band.strips:
                block = block_at(band.streams, number + (strip + 1) * blocks)
                write_offsets(block, part, offsets)
            for first in range(0, lanes, run_rows):
                # Left to itself, LLVM makes dozens of addresses of these, and spills them.
                row, picks = strip * lanes + first, opaque(picks)
                y, results = opaque(sums + row * entry), opaque(scratch + 2 * row * entry)
                for pair in range(0, run_rows, 2):
                    one, other = integer_zeros(1, half) + start, integer_zeros(1, half) + start
                    if not begins:
                        one, other = (
                            load(I32, y + pair * entry, half),
                            load(I32, y + (pair + 1) * entry, half),
                        )
                    one, other = add_entries(one, other, scratch + places.tables, picks + 4 * (first + pair))
                    if closes:
                        scales = scratch + places.scales + 4 * first
                        close(one, pair, (y, results, scales), x_scales)
                        close(other, pair + 1, (y, results, scales), x_scales)
                    else:
                        store(I32, y + pair * entry, one)
                        store(I32, y + (pair + 1) * entry, other)

    return run


def _entry_adder(tiling: Tiling) -> Function:
    """`add(one, other, tables, offsets)` adds to the sums of two rows, whose offsets are read together."""
    lanes, half, table_bytes = (
        tiling.shape.lanes,
        tiling.lookup_tokens // 2,
        _ENTRIES * 2 * tiling.lookup_tokens,
    )

    @inline
    def add(one: Tile, other: Tile, tables: Address, offsets: Address) -> tuple[Tile, Tile]:
        for word in range(4):
            first = tables + (word // 2 * 4 + word % 2) * table_bytes
            second, four = first + 2 * table_bytes, peek(I64, offsets + 4 * lanes * word)
            one = add_halves(one, load(I32, first + (four & 0xFFFF), half))
            four = opaque(four >> 16)
            one = add_halves(one, load(I32, second + (four & 0xFFFF), half))
            four = opaque(four >> 16)
            other = add_halves(other, load(I32, first + (four & 0xFFFF), half))
            other = add_halves(other, load(I32, second + (four >> 16), half))
        return one, other

    return add


def _closer(tiling: Tiling) -> Function:
    """Adds a row's block to its results. The sums of a first group lie LOOKUP_ROWS before the last's."""
    tokens, has_two_groups = tiling.lookup_tokens, tiling.block > tiling.group
    half, entry = tokens // 2, 2 * tokens

    @inline
    def each_token(sums: Tile) -> Tile:
        """As floats, _UPPER times too large."""
        return to_floats(side_by_side(sums << 16, sums & -_UPPER))

    @inline
    def close(sums: Tile, row: int, places: tuple[Address, ...], x_scales: tuple[Tile, Tile]) -> None:
        last_sums, results, scales = places
        if has_two_groups:
            earlier = each_token(load(I32, last_sums + (row - LOOKUP_ROWS) * entry, half)) * x_scales[0]
            block_sums = fma(each_token(sums), x_scales[1], earlier)
        else:
            block_sums = each_token(sums) * x_scales[0]
        y = results + 2 * row * entry
        store(F32, y, fma(block_sums, load(F32, scales + 4 * row, 1), load(F32, y, tokens)))

    return close
