"""The 1-bit sweep on x86: 128 products in three instructions on AVX2, against a tile's four.

Flipping four weights negates their sum, so half of a table is enough, and one shuffle serves two tables.
Each row has two bytes, which pick from one half table each. A byte product then gives both picks their
signs and widens their sum. Parting a block's bits into indices and signs costs as much as two tokens, so
it is done once, into the L1 cache. The sums are exact, so the results are a tile's.
"""

from typing import NamedTuple

from shohin.kernels.cpu.abi import Address
from shohin.kernels.cpu.native.arithmetic import fma, integer_zeros, side_by_side, to_floats, zeros
from shohin.kernels.cpu.native.blocks import EACH_BYTE, block_finder, factor_readers, fetcher
from shohin.kernels.cpu.native.language import Function, by_height, inline
from shohin.kernels.cpu.native.memory import F32, I32, load, stack_bytes, store, store_rows
from shohin.kernels.cpu.native.products import (
    add_bytes,
    add_signed_picks,
    cancel_bias,
    looker,
    pair_bytes,
)
from shohin.kernels.cpu.native.sweep import Sweep
from shohin.kernels.cpu.tiling import FACTOR_BYTES, NARROW_UNIT, Tiling

_STEP_BYTES = 16  # of a token's two half tables
_RUN = 4  # steps to a turn of the loop


class Parted(NamedTuple):
    """One block of a strip, before some tokens."""

    steps: Address  # each has its indices and then its signs; the sums' start and the scales follow
    tables: Address
    factors: Address
    stride: int
    results: Address


def make_signed_sweep(tiling: Tiling) -> Function:
    lanes, block_size, heights = tiling.shape.lanes, tiling.block, tiling.shape.heights
    row_bytes, steps, tallest = 4 * lanes, block_size // 8, heights[-1]
    block_at, part, parted_bytes = block_finder(tiling), _parter(tiling), (steps + 2) * row_bytes
    add_block = by_height(heights, lambda height: _block_adder(tiling, height))

    @inline
    def sweep(job: Sweep) -> None:
        for y in range(job.results, job.end, tallest * row_bytes):
            store_rows(F32, y, row_bytes, zeros(tallest, lanes))
        parted, blocks, stride = stack_bytes(parted_bytes), job.columns // block_size, job.x.stride
        for index in range(blocks):
            part(block_at(job.streams, job.strip * blocks + index), parted)
            tables = job.x.start + index * steps * _STEP_BYTES
            factors = job.x.start + 4 * job.columns + index * FACTOR_BYTES
            for y in range(job.results, job.end, tallest * row_bytes):
                add_block((job.end - y) // row_bytes, Parted(parted, tables, factors, stride, y))
                tables += tallest * stride
                factors += tallest * stride

    return sweep


def _parter(tiling: Tiling) -> Function:
    lanes, steps, codes = tiling.shape.lanes, tiling.block // 8, tiling.place("low")
    words, pairs, row_bytes, fetch = lanes // 4, lanes // 2, 4 * lanes, fetcher(tiling, 1, steps // 2)
    block_scales, _ = factor_readers(tiling, "scales")
    index_of, sign_of = looker([*range(7, -1, -1), *range(8)]), looker([-1] * 8 + [1] * 8)

    @inline
    def part(block: Address, y: Address) -> None:
        signs_sum = integer_zeros(1, pairs)
        for step in range(0, steps, 2):
            fetch(block, 0, step // 2)
            first = block + codes + lanes * step
            bits = pair_bytes(load(I32, first, words), load(I32, first + lanes, words))
            for half in range(2):
                nibbles = bits >> 4 * half & 15 * EACH_BYTE
                store(I32, y, index_of(nibbles) | 0x08000800)
                store(I32, y + 2 * lanes, sign_of(nibbles))
                signs_sum = add_bytes(signs_sum, sign_of(nibbles))
                y += row_bytes
        store(I32, y, cancel_bias(signs_sum))
        store(F32, y + row_bytes, block_scales(block))

    return part


def _block_adder(tiling: Tiling, height: int) -> Function:
    lanes, steps = tiling.shape.lanes, tiling.block // 8
    words, row_bytes, sums_bytes = lanes // 2, 4 * lanes, 2 * lanes * height

    @inline
    def add_block(it: Parted) -> None:
        sums = integer_zeros(height, words) + load(I32, it.steps + steps * row_bytes, words)
        for first in range(0, steps, _RUN):
            for step in range(_RUN):
                place = it.steps + (first + step) * row_bytes
                indices, signs = load(I32, place, words), load(I32, place + 2 * lanes, words)
                sums = add_signed_picks(
                    sums, indices, signs, it.tables + (first + step) * _STEP_BYTES, it.stride
                )
        scales, kept = load(F32, it.steps + (steps + 1) * row_bytes, lanes), stack_bytes(sums_bytes)
        store_rows(I32, kept, 2 * lanes, sums)  # all of their floats at once would not fit the registers
        for token in range(height):
            pairs, y = load(I32, kept + 2 * lanes * token, words), it.results + token * row_bytes
            in_units = to_floats(side_by_side(pairs * NARROW_UNIT, pairs & -NARROW_UNIT))
            scaled = in_units * load(F32, it.factors + token * it.stride, 1)
            store(F32, y, fma(scaled, scales, load(F32, y, lanes)))

    return add_block
