"""The ternary matmul for many tokens, with tokens in lanes (Vec-LUT, arXiv 2512.06443).

Four trits can make only 81 sums of their columns' values. A table holds those for a batch of tokens, in
16 bits each, so one load and one addition do four products for each token. Eight tables fit the L1 cache
and cover a part of a block, and all the rows of a band pass by them before the next are built. The sums
are exact, and the floats are handled in a tile's order, so the results are a tile's.

A row has one sum for a block, or two if the block has two groups or its group two shares.
"""

from typing import NamedTuple

from shohin.kernels.cpu.abi import LOOKUP_ROWS, Address, Rows
from shohin.kernels.cpu.native.arithmetic import fma, integer_zeros, to_floats, zeros
from shohin.kernels.cpu.native.blocks import block_finder, factor_readers
from shohin.kernels.cpu.native.entries import (
    PART_COLUMNS,
    UPPER,
    Places,
    entry_adder,
    offset_writer,
    pair_up,
    sums_start,
    table_builders,
)
from shohin.kernels.cpu.native.language import Function, Tile, inline, not_unrolled, opaque
from shohin.kernels.cpu.native.memory import F32, I32, load, load_apart, prefetch, store
from shohin.kernels.cpu.native.products import join_pairs
from shohin.kernels.cpu.tiling import CACHE_LINE, FACTOR_BYTES, Tiling


class Band(NamedTuple):
    """Some neighbouring strips, times one batch."""

    streams: Rows
    first: int
    strips: int
    x: Rows
    columns: int
    scratch: Address


def _sum_columns(tiling: Tiling) -> int:
    return tiling.group // (2 if tiling.activations.in_shares else 1)


def make_lookups(tiling: Tiling) -> tuple[Function, Function]:
    """`look_up(band)`, and then `read(scratch, strip of the band, token of the batch)` gives the results."""
    lanes, tokens, block_size = tiling.shape.lanes, tiling.lookup_tokens, tiling.block
    parts, sum_parts, row_bytes = block_size // PART_COLUMNS, _sum_columns(tiling) // PART_COLUMNS, 4 * tokens
    transpose, build = table_builders(tiling)
    begin_sum, go_on, close_block = (
        _passer(tiling, begins=True),
        _passer(tiling),
        _passer(tiling, closes=True),
    )

    @inline
    def look_up(band: Band) -> None:
        for row in range(band.strips * lanes):
            store(F32, band.scratch + row * row_bytes, zeros(1, tokens))
        for index in range(band.columns // block_size):
            transpose(band.x.start + index * block_size, band.x.stride, band.scratch)
            for part in range(not_unrolled(parts)):
                build(part, band.scratch)
                if part == parts - 1:
                    close_block(band, index, parts - 1)
                elif part % sum_parts:
                    go_on(band, index, part)
                else:
                    begin_sum(band, index, part)

    @inline
    def read(scratch: Address, strip: int, token: int) -> Tile:
        return load_apart(F32, scratch + strip * lanes * row_bytes + 4 * token, row_bytes, lanes)

    return look_up, read


def _passer(tiling: Tiling, *, begins: bool = False, closes: bool = False) -> Function:
    """`run(band, block, part)` passes the band's rows by the tables."""
    lanes, block_size, block_bytes = tiling.shape.lanes, tiling.block, tiling.record.itemsize
    places, entry, sum_parts = (
        Places.of(tiling),
        2 * tiling.lookup_tokens,
        _sum_columns(tiling) // PART_COLUMNS,
    )
    block_at, write_offsets = block_finder(tiling), offset_writer(tiling)
    block_scales, _ = factor_readers(tiling, "scales")
    read_factors, close = _closer(tiling)
    add_rows, run_rows = _row_adder(tiling, begins, close if closes else None), min(lanes, 16)
    stretches = sum_parts if tiling.activations.in_shares else block_size // PART_COLUMNS  # that parts read
    lines, offset_bytes = block_bytes // stretches // CACHE_LINE + 1, 16 * lanes

    @inline
    def run(band: Band, index: int, part: int) -> None:
        blocks, scratch, factors = band.columns // block_size, band.scratch, read_factors(band, index)
        sums = scratch + places.sums + part // sum_parts * LOOKUP_ROWS * entry
        number, offsets = band.first * blocks + index, scratch + places.offsets
        block, ahead = block_at(band.streams, number), blocks * block_bytes  # a few strips on, in its stream
        write_offsets(block, part, offsets)
        for strip in range(band.strips):
            prefetch(block + ahead + part % stretches * (block_bytes // stretches), lines)
            if closes:
                prefetch(block + ahead)
                store(F32, scratch + places.scales, block_scales(block))
            picks, offsets = offsets, scratch + places.offsets + (strip + 1) % 2 * offset_bytes
            if strip + 1 < band.strips:
                block = block_at(band.streams, number + (strip + 1) * blocks)
                write_offsets(block, part, offsets)
            for first in range(0, lanes, run_rows):
                # Left to itself, LLVM makes dozens of addresses of these, and spills them.
                row = strip * lanes + first
                rows = (
                    opaque(picks + 4 * first),
                    opaque(sums + row * entry),
                    opaque(scratch + 2 * row * entry),
                )
                add_rows(scratch + places.tables, *rows, scratch + places.scales + 4 * first, factors)

    return run


def _row_adder(tiling: Tiling, begins: bool, close: Function | None) -> Function:
    """Adds a part to the sums of up to 16 rows."""
    half, entry, count = tiling.lookup_tokens // 2, 2 * tiling.lookup_tokens, min(tiling.shape.lanes, 16)
    add_entries, start = entry_adder(tiling), sums_start(_sum_columns(tiling))

    @inline
    def keep(
        total: Tile, sums: Address, results: Address, scale: Address, factors: tuple[Tile, Tile]
    ) -> None:
        store(I32, sums, total)

    @inline
    def read(sums: Address) -> Tile:
        return integer_zeros(1, half) + start if begins else load(I32, sums, half)

    settle = close or keep

    @inline
    def add_rows(
        tables: Address,
        offsets: Address,
        sums: Address,
        results: Address,
        scales: Address,
        factors: tuple[Tile, Tile],
    ) -> None:
        for row in range(0, count, 2):
            place, y = sums + row * entry, results + 2 * row * entry
            one, other = add_entries(read(place), read(place + entry), tables, offsets + 4 * row)
            settle(one, place, y, scales + 4 * row, factors)
            settle(other, place + entry, y + 2 * entry, scales + 4 * row + 4, factors)

    return add_rows


def _closer(tiling: Tiling) -> tuple[Function, Function]:
    """`read(band, block)` gives the tokens' factors, and `close` adds a row's block to its results."""
    tokens, groups, in_shares = (
        tiling.lookup_tokens,
        tiling.block // tiling.group,
        tiling.activations.in_shares,
    )
    half, apart = tokens // 2, LOOKUP_ROWS * 2 * tokens  # from a row's first sum to its second

    @inline
    def read_shares(band: Band, index: int) -> tuple[Tile, Tile]:
        factors = band.x.start + band.columns + index * FACTOR_BYTES
        return load_apart(F32, factors, band.x.stride, tokens), load_apart(
            I32, factors + 8, band.x.stride, tokens
        )

    @inline
    def read_scales(band: Band, index: int) -> tuple[Tile, Tile]:
        first = band.x.start + band.columns + index * groups * FACTOR_BYTES
        last = load_apart(F32, first + (groups - 1) * FACTOR_BYTES, band.x.stride, tokens)
        return load_apart(F32, first, band.x.stride, tokens) * (1 / UPPER), last * (1 / UPPER)

    @inline
    def weigh_shares(total: Tile, sums: Address, factors: tuple[Tile, Tile]) -> Tile:
        return to_floats(join_pairs(pair_up(load(I32, sums - apart, half), total), factors[1])) * factors[0]

    @inline
    def weigh_groups(total: Tile, sums: Address, factors: tuple[Tile, Tile]) -> Tile:
        last = to_floats(pair_up(integer_zeros(1, half), total))
        if groups == 1:
            return last * factors[1]
        first = to_floats(pair_up(integer_zeros(1, half), load(I32, sums - apart, half)))
        return fma(last, factors[1], first * factors[0])

    weigh = weigh_shares if in_shares else weigh_groups

    @inline
    def close(
        total: Tile, sums: Address, results: Address, scale: Address, factors: tuple[Tile, Tile]
    ) -> None:
        store(F32, results, fma(weigh(total, sums, factors), load(F32, scale, 1), load(F32, results, tokens)))

    return read_shares if in_shares else read_scales, close
