"""Matrix products. An item is one strip of the matrix times one batch of tokens.

Each result is summed in column order whatever the tile's height, so it does not depend on the batch.
A tile may be taller than the tokens that are left; its spare rows fall into the buffers' padding.
"""

from typing import NamedTuple

from shohin.kernels.cpu.abi import Address, Finish, MatmulArguments
from shohin.kernels.cpu.native.arithmetic import fma, silu, zeros
from shohin.kernels.cpu.native.blocks import factor_readers, offset_reader
from shohin.kernels.cpu.native.language import Function, Tile, by_height, inline
from shohin.kernels.cpu.native.memory import (
    F32,
    I64,
    load,
    load_rows,
    peek,
    prefetch,
    record,
    row_at,
    stack_bytes,
    store,
    store_rows,
)
from shohin.kernels.cpu.native.steps import weigher
from shohin.kernels.cpu.native.sums import group_summer
from shohin.kernels.cpu.native.sweep import MOST_TOKENS, ROW, SCRATCH_BYTES, Sweep, make_sweep
from shohin.kernels.cpu.tiling import CACHE_LINE, FACTOR_BYTES, PREFETCH_DISTANCE, Method, Tiling


class Pass(NamedTuple):
    """One tile's walk along a strip."""

    strip: Address
    x: Address
    x_stride: int
    columns: int
    ahead: Address  # where prefetching starts
    pace: int  # the bytes by which it advances for each cache line that the walk reads


def make_matmul(tiling: Tiling) -> Function:
    lanes, by_tiles = tiling.shape.lanes, _by_tiles(tiling)
    multiply = _by_sweeps(tiling, by_tiles) if tiling.method is Method.BYTE_PAIRS else by_tiles

    def matmul(address: Address, item: int, thread: int) -> None:
        arguments = record(MatmulArguments, address, 0)
        index, first = item % arguments.strip_count, item // arguments.strip_count * arguments.batch
        last = min(first + arguments.batch, peek(I64, arguments.counter))
        multiply(arguments, index, first, last)
        if arguments.finish == Finish.SILU:
            for token in range(first, last):
                y = row_at(arguments.y, token) + 4 * index * lanes
                store(F32, y, silu(load(F32, y, lanes)))

    return matmul


def _by_tiles(tiling: Tiling) -> Function:
    lanes, tallest = tiling.shape.lanes, tiling.shape.heights[-1]
    make_product = _float_product if tiling.method is Method.FLOATS else _integer_product

    def make_tile(height: int) -> Function:
        product, finish = make_product(tiling, height), _finisher(height, lanes)

        @inline
        def run(job: tuple[MatmulArguments, Pass, int, int]) -> None:
            arguments, walk, token, index = job
            finish(arguments, product(walk), token, index)

        return run

    run_tile = by_height(tiling.shape.heights, make_tile)

    @inline
    def multiply(arguments: MatmulArguments, index: int, first: int, last: int) -> None:
        strip, strip_bytes = row_at(arguments.strips, index), arguments.strips.stride
        # A lone pass fetches just ahead of itself. Several share out the fetching of the next strip.
        passes = (last - first + tallest - 1) // tallest
        ahead = strip + (PREFETCH_DISTANCE if passes == 1 else strip_bytes)
        pace = (CACHE_LINE + passes - 1) // passes
        for token in range(first, last, tallest):
            walk = Pass(strip, row_at(arguments.x, token), arguments.x.stride, arguments.columns, ahead, pace)
            run_tile(last - token, (arguments, walk, token, index))
            ahead += strip_bytes // passes

    return multiply


def _by_sweeps(tiling: Tiling, by_tiles: Function) -> Function:
    lanes = tiling.shape.lanes
    sweep, finish = make_sweep(tiling), _finisher(1, lanes)
    fewest = 6 if tiling.layout.group else 12  # tiles are faster below that; K-quants cost more to unpack

    @inline
    def multiply(arguments: MatmulArguments, index: int, first: int, last: int) -> None:
        strip, results = row_at(arguments.strips, index), stack_bytes(SCRATCH_BYTES)
        while last - first >= fewest:
            x, count = row_at(arguments.x, first), min(last - first, MOST_TOKENS)
            sweep(Sweep(strip, x, arguments.x.stride, arguments.columns, results, results + count * ROW))
            for token in range(count):
                finish(arguments, load(F32, results + token * ROW, lanes), first + token, index)
            first += count
        if first < last:
            by_tiles(arguments, index, first, last)

    return multiply


def _finisher(height: int, lanes: int) -> Function:
    @inline
    def finish(arguments: MatmulArguments, result: Tile, token: int, index: int) -> None:
        if arguments.bias:
            result += load(F32, arguments.bias + 4 * index * lanes, lanes)
        y, stride = row_at(arguments.y, token) + 4 * index * lanes, arguments.y.stride
        if arguments.finish == Finish.ADD:
            result += load_rows(F32, y, stride, height, lanes)
        elif arguments.finish == Finish.MULTIPLY:
            result *= load_rows(F32, y, stride, height, lanes)
        store_rows(F32, y, stride, result)

    return finish


@inline
def _fetch(ahead: Address, pace: int, lines: int) -> Address:
    for line in range(lines):
        prefetch(ahead + line * pace)
    return ahead + lines * pace


def _float_product(tiling: Tiling, height: int) -> Function:
    lanes, block_size, block_bytes = tiling.shape.lanes, tiling.block, tiling.record.itemsize
    kind, codes, column_bytes = (
        tiling.layout.coding.value,
        tiling.place("low"),
        tiling.layout.bits * lanes // 8,
    )
    block_scales, _ = factor_readers(tiling, "scales")
    run = max(1, CACHE_LINE // column_bytes)  # columns to a prefetch
    lines = run * column_bytes // CACHE_LINE

    @inline
    def product(walk: Pass) -> Tile:
        result = zeros(height, lanes)
        for index in range(walk.columns // block_size):
            block, x = walk.strip + index * block_bytes, walk.x + 4 * index * block_size
            ahead = walk.ahead + index * block_bytes * walk.pace // CACHE_LINE
            sums = zeros(height, lanes)
            for start in range(0, block_size, run):
                ahead = _fetch(ahead, walk.pace, lines)
                for offset in range(run):
                    column = start + offset
                    weights = load(kind, block + codes + column * column_bytes, lanes)
                    sums = fma(weights, load_rows(F32, x + 4 * column, walk.x_stride, height, 1), sums)
            result = fma(sums, block_scales(block), result)
        return result

    return product


def _integer_product(tiling: Tiling, height: int) -> Function:
    lanes, block_size, block_bytes = tiling.shape.lanes, tiling.block, tiling.record.itemsize
    groups, group_bytes = block_size // tiling.group, tiling.activations.value_bytes(tiling.group)
    has_offsets = tiling.layout.has_offsets
    block_scales, _ = factor_readers(tiling, "scales")
    read_offsets, (read_sub_scales, weigh) = offset_reader(tiling), weigher(tiling)
    sum_group = group_summer(tiling, height)
    lines = -(-block_bytes // (groups * CACHE_LINE))

    @inline
    def product(walk: Pass) -> Tile:
        result = zeros(height, lanes)
        blocks, stride = walk.columns // block_size, walk.x_stride
        values, factors = walk.x, walk.x + blocks * groups * group_bytes
        for index in range(blocks):
            block = walk.strip + index * block_bytes
            ahead = walk.ahead + index * block_bytes * walk.pace // CACHE_LINE
            block_sums = zeros(height, lanes)
            for group in range(groups):
                ahead = _fetch(ahead, walk.pace, lines)
                sums = sum_group(block, group, values, factors + 4, stride)
                weighed = weigh(sums, read_sub_scales(block, group))
                block_sums = fma(weighed, load_rows(F32, factors, stride, height, 1), block_sums)
                if has_offsets:
                    x_sums = load_rows(F32, factors + 8, stride, height, 1)
                    result = fma(read_offsets(block, group), x_sums, result)
                values += group_bytes
                factors += FACTOR_BYTES
            result = fma(block_sums, block_scales(block), result)
        return result

    return product
