"""Matrix products. An item is one strip of the matrix times one batch of tokens.

Each result is summed in column order whatever the tile's height, so it does not depend on the batch.
A tile may be taller than the tokens that are left; its spare rows fall into the buffers' padding.
"""

from typing import NamedTuple

from shohin.kernels.cpu.abi import LARGEST_BATCH, LOOKUP_ROWS, Address, MatmulArguments, Rows
from shohin.kernels.cpu.native.arithmetic import fma, zeros
from shohin.kernels.cpu.native.blocks import block_finder, factor_readers, fetcher, offset_reader
from shohin.kernels.cpu.native.finish import finisher
from shohin.kernels.cpu.native.language import Function, Tile, by_height, inline
from shohin.kernels.cpu.native.lookups import Band, make_lookups
from shohin.kernels.cpu.native.memory import (
    F32,
    I32,
    I64,
    load,
    load_rows,
    peek,
    record,
    row_at,
    stack_bytes,
)
from shohin.kernels.cpu.native.products import settled
from shohin.kernels.cpu.native.signs import make_signed_sweep
from shohin.kernels.cpu.native.steps import weigher
from shohin.kernels.cpu.native.sums import group_summer
from shohin.kernels.cpu.native.sweep import MOST_TOKENS, ROW, SCRATCH_BYTES, SWEPT_SHAPE, Sweep, make_sweep
from shohin.kernels.cpu.native.triples import make_triple_sweep
from shohin.kernels.cpu.tiling import CACHE_LINE, FACTOR_BYTES, Method, Tiling


class Pass(NamedTuple):
    """One tile's walk along a strip."""

    streams: Rows
    first: int  # the number of the strip's first block
    x: Rows
    columns: int
    ahead: int  # the number of the block from which it prefetches, in fixed point
    pace: int  # by how much that grows with each block


_POINT = 16


def make_matmul(tiling: Tiling) -> Function:
    multiply = _by_triples(tiling) if tiling.method is Method.TRIPLES else _by_tiles(tiling)
    if tiling.lookup_tokens:
        return _by_lookups(tiling, multiply)
    if tiling.activations.halved_from:
        multiply = _by_signs(tiling, multiply)
    elif tiling.method is Method.BYTE_PAIRS and tiling.shape == SWEPT_SHAPE:
        multiply = _by_sweeps(tiling, multiply)

    def matmul(address: Address, item: int, thread: int) -> None:
        arguments = record(MatmulArguments, address, 0)
        index, first = item % arguments.strip_count, item // arguments.strip_count * arguments.batch
        multiply(arguments, index, first, min(first + arguments.batch, peek(I64, arguments.counter)))

    return matmul


def _by_lookups(tiling: Tiling, by_tiles: Function) -> Function:
    """Tables pay only when many strips share them, so the first item of a run does the work of them all."""
    lanes, batch = tiling.shape.lanes, tiling.lookup_tokens
    longest, shortest, fewest_tokens = LOOKUP_ROWS // lanes, 256 // lanes, batch * 3 // 4
    (look_up, read), write = make_lookups(tiling), _writer(1, lanes)

    def matmul(address: Address, item: int, thread: int) -> None:
        arguments = record(MatmulArguments, address, 0)
        count, strips, threads = peek(I64, arguments.counter), arguments.strip_count, arguments.threads
        items = (count + batch - fewest_tokens) // batch * strips  # of the batches that are full enough
        end, scratch = item + 1, row_at(arguments.scratch, thread)
        if item < items:
            runs = -(-items // (threads * longest)) * threads  # as many for each thread
            run = -(-items // runs)
            if item % run:
                return
            end = min(item + run, items)
        while item < end:
            index, first = item % strips, item // strips * batch
            taken, last = min(end - item, strips - index), min(first + batch, count)
            if taken < shortest:
                by_tiles(arguments, index, first, last)
                item += 1
                continue
            x = Rows(row_at(arguments.x, first), arguments.x.stride)
            look_up(Band(arguments.streams, index, taken, x, arguments.columns, scratch))
            for strip in range(taken):
                for token in range(first, last):
                    write(arguments, read(scratch, strip, token - first), token, index + strip)
            item += taken

    return matmul


def _by_tiles(tiling: Tiling) -> Function:
    lanes, tallest, block_size = tiling.shape.lanes, tiling.shape.heights[-1], tiling.block
    make_product = _float_product if tiling.method is Method.FLOATS else _integer_product

    def make_tile(height: int) -> Function:
        product, write = make_product(tiling, height), _writer(height, lanes)

        @inline
        def run(job: tuple[MatmulArguments, Pass, int, int]) -> None:
            arguments, walk, token, index = job
            write(arguments, product(walk), token, index)

        return run

    run_tile = by_height(tiling.shape.heights, make_tile)

    @inline
    def multiply(arguments: MatmulArguments, index: int, first: int, last: int) -> None:
        blocks, passes = arguments.columns // block_size, -(-(last - first) // tallest)
        # A lone pass fetches just ahead of itself. Several share out the fetching of the next strip.
        ahead, pace = (index + (passes > 1)) * blocks << _POINT, (1 << _POINT) // passes
        for token in range(first, last, tallest):
            x = Rows(row_at(arguments.x, token), arguments.x.stride)
            walk = Pass(arguments.streams, index * blocks, x, arguments.columns, ahead, pace)
            ahead += blocks * pace
            run_tile(last - token, (arguments, walk, token, index))

    return multiply


def _by_sweeps(tiling: Tiling, by_tiles: Function) -> Function:
    lanes = tiling.shape.lanes
    sweep, write = make_sweep(tiling), _writer(1, lanes)
    fewest = 6 if tiling.layout.group else 12  # tiles are faster below that; K-quants cost more to unpack

    @inline
    def multiply(arguments: MatmulArguments, index: int, first: int, last: int) -> None:
        results = stack_bytes(SCRATCH_BYTES)
        while last - first >= fewest:
            x, count = Rows(row_at(arguments.x, first), arguments.x.stride), min(last - first, MOST_TOKENS)
            sweep(Sweep(arguments.streams, index, x, arguments.columns, results, results + count * ROW))
            for token in range(count):
                write(arguments, load(F32, results + token * ROW, lanes), first + token, index)
            first += count
        if first < last:
            by_tiles(arguments, index, first, last)

    return multiply


def _by_signs(tiling: Tiling, by_tiles: Function) -> Function:
    by_sweep, halved_from = (
        _by_one_sweep(tiling, make_signed_sweep(tiling), 1),
        tiling.activations.halved_from,
    )

    @inline
    def multiply(arguments: MatmulArguments, index: int, first: int, last: int) -> None:
        if peek(I64, arguments.counter) < halved_from:
            by_tiles(arguments, index, first, last)
        else:
            by_sweep(arguments, index, first, last)

    return multiply


def _by_triples(tiling: Tiling) -> Function:
    return _by_one_sweep(tiling, make_triple_sweep(tiling), 2)


def _by_one_sweep(tiling: Tiling, sweep: Function, rows_a_token: int) -> Function:
    lanes = tiling.shape.lanes
    write, row_bytes = _writer(1, lanes), 4 * lanes
    batch_bytes = LARGEST_BATCH * rows_a_token * row_bytes

    @inline
    def multiply(arguments: MatmulArguments, index: int, first: int, last: int) -> None:
        x, results = Rows(row_at(arguments.x, first), arguments.x.stride), stack_bytes(batch_bytes)
        end = results + (last - first) * row_bytes
        sweep(Sweep(arguments.streams, index, x, arguments.columns, results, end))
        for token in range(first, last):
            write(arguments, load(F32, results + (token - first) * row_bytes, lanes), token, index)

    return multiply


def _writer(height: int, lanes: int) -> Function:
    finish = finisher(height, lanes)

    @inline
    def write(arguments: MatmulArguments, result: Tile, token: int, index: int) -> None:
        if arguments.bias:
            result += load(F32, arguments.bias + 4 * index * lanes, lanes)
        finish(arguments.finish, result, row_at(arguments.y, token) + 4 * index * lanes, arguments.y.stride)

    return write


@inline
def _fetched(walk: Pass, index: int) -> int:
    return walk.ahead + index * walk.pace >> _POINT


def _float_product(tiling: Tiling, height: int) -> Function:
    lanes, block_size, block_at = tiling.shape.lanes, tiling.block, block_finder(tiling)
    kind, codes, column_bytes = (
        tiling.layout.coding.value,
        tiling.place("low"),
        tiling.layout.bits * lanes // 8,
    )
    block_scales, _ = factor_readers(tiling, "scales")
    run = max(1, CACHE_LINE // column_bytes)  # columns to a prefetch
    fetch = fetcher(tiling, block_size // run)

    @inline
    def product(walk: Pass) -> Tile:
        result = zeros(height, lanes)
        for index in range(walk.columns // block_size):
            block, x = block_at(walk.streams, walk.first + index), walk.x.start + 4 * index * block_size
            sums, ahead = zeros(height, lanes), block_at(walk.streams, _fetched(walk, index))
            for start in range(0, block_size, run):
                fetch(ahead, start // run, 0)
                for offset in range(run):
                    column = start + offset
                    weights = load(kind, block + codes + column * column_bytes, lanes)
                    sums = fma(weights, load_rows(F32, x + 4 * column, walk.x.stride, height, 1), sums)
            result = fma(sums, block_scales(block), result)
        return result

    return product


def _integer_product(tiling: Tiling, height: int) -> Function:
    lanes, block_size = tiling.shape.lanes, tiling.block
    groups, group_bytes = block_size // tiling.group, tiling.activations.value_bytes(tiling.group)
    has_offsets, read_multipliers = tiling.layout.has_offsets, _multiplier_reader(tiling, height)
    block_scales, _ = factor_readers(tiling, "scales")
    read_offsets, (_, weigh) = offset_reader(tiling), weigher(tiling)
    sum_group, block_at = group_summer(tiling, height), block_finder(tiling)

    @inline
    def product(walk: Pass) -> Tile:
        result = zeros(height, lanes)
        blocks, stride = walk.columns // block_size, walk.x.stride
        values, factors = walk.x.start, walk.x.start + blocks * groups * group_bytes
        for index in range(blocks):
            block = block_at(walk.streams, walk.first + index)
            block_sums, ahead = zeros(height, lanes), block_at(walk.streams, _fetched(walk, index))
            for group in range(groups):
                sums = sum_group(block, ahead, group, values, factors + 4, stride)
                weighed = weigh(sums, read_multipliers(block, group, factors, stride))
                x_scales = load_rows(F32, factors, stride, height, 1)
                block_sums = settled(fma(weighed, x_scales, block_sums)) if groups > 1 else weighed * x_scales
                if has_offsets:
                    x_sums = load_rows(F32, factors + 8, stride, height, 1)
                    result = fma(read_offsets(block, group), x_sums, result)
                values += group_bytes
                factors += FACTOR_BYTES
            result = fma(block_sums, block_scales(block), result)
        return result

    return product


def _multiplier_reader(tiling: Tiling, height: int) -> Function:
    """`read(block, group, factors, stride)` gives what a group's sums are weighed by."""
    if tiling.activations.in_shares:
        return inline(lambda block, group, factors, stride: load_rows(I32, factors + 8, stride, height, 1))
    read_sub_scales, _ = weigher(tiling)
    return inline(lambda block, group, factors, stride: read_sub_scales(block, group))
