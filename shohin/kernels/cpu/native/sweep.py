"""AVX2's matmul for many tokens: some codes stay in registers while the tokens sweep past them.

A tile unpacks each code again for every four tokens, which costs up to half as much as the products.
A sweep unpacks it once, and keeps its sums in the L1 cache. Its arithmetic and order are the tile's.
"""

from typing import NamedTuple

from shohin.kernels.cpu.abi import Address, Rows
from shohin.kernels.cpu.isa import TileShape
from shohin.kernels.cpu.native.arithmetic import fma, integer_zeros, zeros
from shohin.kernels.cpu.native.blocks import block_finder, factor_readers, fetcher, offset_reader
from shohin.kernels.cpu.native.language import Function, Tile, inline, not_unrolled
from shohin.kernels.cpu.native.memory import F32, I32, load, load_rows, store, store_rows
from shohin.kernels.cpu.native.steps import steps_of, weigher
from shohin.kernels.cpu.tiling import FACTOR_BYTES, Tiling

SWEPT_SHAPE = TileShape(16, (1, 2, 3, 4))  # a taller tile unpacks seldom enough
MOST_TOKENS = 64
_RUN = 4  # steps whose codes fill half the registers
_HEIGHT, _CLOSING_HEIGHT = 2, 4  # tokens to a turn of the loops

# The scratch memory has rows of 16 lanes: for each token three, and then one for each group of a block.
ROW = 64
_BLOCK_SUMS, _GROUP_SUMS, _OFFSETS = (part * MOST_TOKENS * ROW for part in (1, 2, 3))
SCRATCH_BYTES = _OFFSETS + 16 * ROW


class Sweep(NamedTuple):
    streams: Rows
    strip: int
    x: Rows
    columns: int
    results: Address  # the start of the scratch memory
    end: Address  # of the results


def make_sweep(tiling: Tiling) -> Function:
    lanes, block_size = tiling.shape.lanes, tiling.block
    size, groups, block_at = tiling.group, block_size // tiling.group, block_finder(tiling)
    sweep_group, close_block = _group_sweeper(tiling), _block_closer(tiling)
    fetch = fetcher(tiling, groups)

    @inline
    def sweep(job: Sweep) -> None:
        for y in range(job.results, job.end, _CLOSING_HEIGHT * ROW):
            store_rows(F32, y, ROW, zeros(_CLOSING_HEIGHT, lanes))
            store_rows(F32, y + _BLOCK_SUMS, ROW, zeros(_CLOSING_HEIGHT, lanes))
        blocks = job.columns // block_size
        for index in range(blocks):
            block, values = (
                block_at(job.streams, job.strip * blocks + index),
                job.x.start + index * block_size,
            )
            factors = job.x.start + job.columns + index * groups * FACTOR_BYTES
            for group in range(not_unrolled(groups)):
                fetch(block, group, 0)
                sweep_group(job, block, group, values + group * size, factors + group * FACTOR_BYTES)
            if groups > 1:
                close_block(job, block, factors)

    return sweep


def _group_sweeper(tiling: Tiling) -> Function:
    """Adds a group to its block's sums, or straight to the results if it is the block's only one."""
    lanes, runs, alone = tiling.shape.lanes, tiling.group // (4 * _RUN), tiling.group == tiling.block
    has_offsets, has_start = tiling.layout.has_offsets, bool(tiling.activations.zero)
    block_scales, _ = factor_readers(tiling, "scales")
    read_offsets, (read_sub_scales, weigh) = offset_reader(tiling), weigher(tiling)
    read_run, add_run = _runner(tiling)

    @inline
    def sweep_group(job: Sweep, block: Address, group: int, values: Address, factors: Address) -> None:
        stride, scales, sub_scales = job.x.stride, block_scales(block), read_sub_scales(block, group)
        offsets = read_offsets(block, group)
        if has_offsets and not alone:
            store(F32, job.results + _OFFSETS + group * ROW, offsets)
        for run in range(runs):
            codes = read_run(block, group * runs + run)
            y, x = job.results, 0
            while y < job.end:
                sums = integer_zeros(_HEIGHT, lanes)
                if run:
                    sums = load_rows(I32, y + _GROUP_SUMS, ROW, _HEIGHT, lanes)
                elif has_start:
                    sums += load_rows(I32, factors + x + 4, stride, _HEIGHT, 1)
                sums = add_run(sums, codes, values + x + 4 * _RUN * run, stride)
                x_scales = load_rows(F32, factors + x, stride, _HEIGHT, 1)
                if run < runs - 1:
                    store_rows(I32, y + _GROUP_SUMS, ROW, sums)
                elif alone:
                    result = load_rows(F32, y, ROW, _HEIGHT, lanes)
                    if has_offsets:
                        result = fma(offsets, load_rows(F32, factors + x + 8, stride, _HEIGHT, 1), result)
                    store_rows(F32, y, ROW, fma(weigh(sums, sub_scales) * x_scales, scales, result))
                else:
                    block_sums = load_rows(F32, y + _BLOCK_SUMS, ROW, _HEIGHT, lanes)
                    store_rows(F32, y + _BLOCK_SUMS, ROW, fma(weigh(sums, sub_scales), x_scales, block_sums))
                y += _HEIGHT * ROW
                x += _HEIGHT * stride

    return sweep_group


def _runner(tiling: Tiling) -> tuple[Function, Function]:
    """`read(block, run)` gives a run's codes, and `add(sums, them, values, stride)` multiplies by them."""
    per_word, read_codes, add_step = steps_of(tiling)

    @inline
    def step(block: Address, index: int) -> Tile:
        return read_codes(block, index // per_word, index % per_word)

    @inline
    def read(block: Address, run: int) -> tuple[Tile, ...]:
        first = run * _RUN
        return step(block, first), step(block, first + 1), step(block, first + 2), step(block, first + 3)

    @inline
    def add(sums: Tile, codes: tuple[Tile, ...], values: Address, stride: int) -> Tile:
        sums = add_step(sums, codes[0], values, stride)
        sums = add_step(sums, codes[1], values + 4, stride)
        sums = add_step(sums, codes[2], values + 8, stride)
        return add_step(sums, codes[3], values + 12, stride)

    return read, add


def _block_closer(tiling: Tiling) -> Function:
    """Adds a block's offsets and its scaled sums to the results."""
    lanes, height = tiling.shape.lanes, _CLOSING_HEIGHT
    offset_groups = tiling.block // tiling.group * tiling.layout.has_offsets
    block_scales, _ = factor_readers(tiling, "scales")

    @inline
    def close(job: Sweep, block: Address, factors: Address) -> None:
        scales = block_scales(block)
        for y in range(job.results, job.end, height * ROW):
            result = load_rows(F32, y, ROW, height, lanes)
            for group in range(offset_groups):
                x_sums = load_rows(F32, factors + group * FACTOR_BYTES + 8, job.x.stride, height, 1)
                result = fma(load(F32, job.results + _OFFSETS + group * ROW, lanes), x_sums, result)
            block_sums = load_rows(F32, y + _BLOCK_SUMS, ROW, height, lanes)
            store_rows(F32, y, ROW, fma(block_sums, scales, result))
            store_rows(F32, y + _BLOCK_SUMS, ROW, zeros(height, lanes))
            factors += height * job.x.stride

    return close
