"""Attention without a cache. An item is one head for one block of queries.

It meets the keys a block at a time, and keeps each query's highest score, the sum of its shares and its
mix of values so far. The scores have a query to a lane, so the softmax never crosses lanes.
Blocks are counted from the start of their segment, so its results do not depend on the other segments.
"""

from typing import NamedTuple

from shohin.kernels.cpu.abi import (
    BLOCK_KEYS,
    BLOCK_QUERIES,
    ROW_LANES,
    Address,
    FlashArguments,
    QueryBlock,
    Rows,
)
from shohin.kernels.cpu.native.arithmetic import (
    INFINITY,
    exp,
    fma,
    maximum,
    peak,
    square_root,
    where,
    zeros,
)
from shohin.kernels.cpu.native.language import ISA, Function, inline
from shohin.kernels.cpu.native.memory import (
    F32,
    I32,
    load,
    load_rows,
    peek,
    prefetch,
    record,
    row_at,
    store,
    store_apart,
    store_rows,
)
from shohin.kernels.cpu.tiling import CACHE_LINE

_LANES, _HEIGHT = ISA.tile.lanes, ISA.tile.heights[-1]
_LINE = 4 * BLOCK_QUERIES  # the bytes of one number for each query


class Block(NamedTuple):
    """A thread's scratch."""

    size: int  # of a head
    rows: int  # of queries
    highest: Address
    sums: Address
    decays: Address  # by how much the latest keys shrank the earlier shares
    scores: Address  # [key][query]
    queries: Address  # [strip of queries][channel][lane]
    mixed: Address  # [strip of channels][query][lane]


def make_attend() -> Function:
    def attend(address: Address, item: int, thread: int) -> None:
        arguments = record(FlashArguments, address, 0)
        size, heads, stride = arguments.head_size, arguments.heads, arguments.qkv.stride
        head, index = item // arguments.block_count, item % arguments.block_count
        first, count, segment_row = record(QueryBlock, arguments.blocks, index)
        visible = arguments.visible + index * _LINE
        keys = row_at(arguments.qkv, segment_row) + 4 * size * (heads + head // (heads // arguments.kv_heads))
        values = keys + 4 * size * arguments.kv_heads

        block = _lay_out(row_at(arguments.scratch, thread), size, count)
        _begin(block, Rows(row_at(arguments.qkv, first) + 4 * size * head, stride))
        ends = load(I32, visible, BLOCK_QUERIES)
        seen_by_all, end = -peak(0 - ends), peak(ends)
        for key in range(0, end, BLOCK_KEYS):
            depth, offset = min(BLOCK_KEYS, end - key), key * stride
            _score(block, Rows(keys + offset, stride), depth, values + offset)
            if key + depth > seen_by_all:
                _hide(block, visible, key, depth)
            _share(block, depth)
            _mix(block, Rows(values + offset, stride), depth, keys + offset + BLOCK_KEYS * stride)
        _end(block, Rows(row_at(arguments.y, first) + 4 * size * head, arguments.y.stride))

    return attend


@inline
def _lay_out(start: Address, size: int, count: int) -> Block:
    queries = start + (3 + BLOCK_KEYS) * _LINE
    return Block(
        size,
        count,
        start,
        start + _LINE,
        start + 2 * _LINE,
        start + 3 * _LINE,
        queries,
        queries + size * _LINE,
    )


@inline
def _strips(block: Block) -> int:
    return (block.rows + _LANES - 1) // _LANES


@inline
def _begin(block: Block, queries: Rows) -> None:
    scale = 1 / square_root(block.size)
    for query in range(_strips(block) * _LANES):
        x = row_at(queries, min(query, block.rows - 1))
        column = block.queries + 4 * (query // _LANES * _LANES * block.size + query % _LANES)
        for channel in range(0, block.size, ROW_LANES):
            store_apart(
                F32, column + 4 * _LANES * channel, 4 * _LANES, load(F32, x + 4 * channel, ROW_LANES) * scale
            )
    store(F32, block.highest, zeros(1, BLOCK_QUERIES) - INFINITY)
    store(F32, block.sums, zeros(1, BLOCK_QUERIES))
    for channel in range(block.size):
        store(F32, block.mixed + channel * _LINE, zeros(1, BLOCK_QUERIES))


@inline
def _fetch(start: Address, size: int) -> None:
    for line in range(start, start + size, CACHE_LINE):
        prefetch(line)


@inline
def _score(block: Block, keys: Rows, depth: int, ahead: Address) -> None:
    """Meanwhile it fetches the rows that start at `ahead`."""
    for key in range(0, depth, _HEIGHT):
        for query in range(0, block.rows, _LANES):
            strip, sums = block.queries + 4 * query * block.size, zeros(_HEIGHT, _LANES)
            row = key + query // _LANES
            while row < key + _HEIGHT:
                _fetch(ahead + row * keys.stride, 4 * block.size)
                row += _strips(block)
            for start in range(0, block.size, 4):  # unrolled by four
                for step in range(4):
                    channel = start + step
                    x = load_rows(F32, row_at(keys, key) + 4 * channel, keys.stride, _HEIGHT, 1)
                    sums = fma(load(F32, strip + 4 * _LANES * channel, _LANES), x, sums)
            store_rows(F32, block.scores + key * _LINE + 4 * query, _LINE, sums)


@inline
def _hide(block: Block, visible: Address, first_key: int, depth: int) -> None:
    """By adding, since LLVM turns a choice of scores into a masked store, which is slow on AMD."""
    for key in range(depth):
        scores, seen = block.scores + key * _LINE, load(I32, visible, BLOCK_QUERIES) > first_key + key
        store(F32, scores, load(F32, scores, BLOCK_QUERIES) + where(seen, zeros(1, BLOCK_QUERIES), -INFINITY))


@inline
def _share(block: Block, depth: int) -> None:
    """Turn the scores into shares that are not yet normalised."""
    for offset in range(0, 4 * block.rows, 4 * _LANES):
        scores = block.scores + offset
        earlier = highest = load(F32, block.highest + offset, _LANES)
        for key in range(depth):
            highest = maximum(load(F32, scores + key * _LINE, _LANES), highest)
        sums = zeros(1, _LANES)
        for key in range(depth):
            shares = exp(load(F32, scores + key * _LINE, _LANES) - highest)
            store(F32, scores + key * _LINE, shares)
            sums += shares
        decays = exp(earlier - highest)
        store(F32, block.highest + offset, highest)
        store(F32, block.decays + offset, decays)
        store(F32, block.sums + offset, fma(load(F32, block.sums + offset, _LANES), decays, sums))


@inline
def _mix(block: Block, values: Rows, depth: int, ahead: Address) -> None:
    """Meanwhile it fetches the rows that start at `ahead`."""
    keys_per_tile = BLOCK_KEYS * _HEIGHT // BLOCK_QUERIES
    for channel in range(0, block.size, _LANES):
        for query in range(0, block.rows, _HEIGHT):
            for row in range(keys_per_tile):
                _fetch(
                    ahead + (query // _HEIGHT * keys_per_tile + row) * values.stride + 4 * channel, 4 * _LANES
                )
            mixed = block.mixed + channel * _LINE + 4 * _LANES * query
            decays = load_rows(F32, block.decays + 4 * query, 4, _HEIGHT, 1)
            sums = load_rows(F32, mixed, 4 * _LANES, _HEIGHT, _LANES) * decays
            for key in range(depth):
                shares = load_rows(F32, block.scores + key * _LINE + 4 * query, 4, _HEIGHT, 1)
                sums = fma(load(F32, row_at(values, key) + 4 * channel, _LANES), shares, sums)
            store_rows(F32, mixed, 4 * _LANES, sums)


@inline
def _end(block: Block, y: Rows) -> None:
    for query in range(block.rows):
        inverse = 1 / peek(F32, block.sums + 4 * query)
        for channel in range(0, block.size, _LANES):
            mixed = load(F32, block.mixed + channel * _LINE + 4 * _LANES * query, _LANES)
            store(F32, row_at(y, query) + 4 * channel, mixed * inverse)
