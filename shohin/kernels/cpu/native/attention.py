"""Attention over pages of any precision. An item is one KV head for one run of a span's tokens.

It scores every page, takes each row's softmax, and then mixes every page's values. Each sum runs in
order of position, and a position that a row may not see adds an exact zero, so a row's result does
not depend on which tokens share its run.
"""

import functools
import math
from typing import NamedTuple

from shohin.kernels.cpu.abi import Address, AttendArguments, Cache, QueryRun, Rows
from shohin.kernels.cpu.native.arithmetic import (
    INFINITY,
    exp,
    fma,
    lane_numbers,
    maximum,
    peak,
    repeat,
    sigmoid,
    to_floats,
    total,
    where,
    zeros,
)
from shohin.kernels.cpu.native.language import ISA, Function, Tile, by_height, inline, not_unrolled
from shohin.kernels.cpu.native.memory import (
    F16,
    F32,
    I64,
    U8,
    load,
    load_rows,
    peek,
    poke,
    prefetch,
    record,
    row_at,
    store,
    store_rows,
)
from shohin.kernels.cpu.pages import head_layout
from shohin.kernels.cpu.tiling import CACHE_LINE
from shohin.kernels.kv import PAGE_TOKENS, PRECISION_MASK, KvPrecision
from shohin.kernels.layers import HEAD_SIZE_MULTIPLE

_HEIGHTS = ISA.tile.heights
_TALLEST = _HEIGHTS[-1]


class Visit(NamedTuple):
    """Some query rows' work on one head of one page."""

    head: Address
    ahead: Address  # what to prefetch meanwhile
    tokens: int
    queries: Address
    scores: Rows
    mixed: Address
    spare: Address


def make_attend(size: int) -> Function:
    row_bytes = 4 * size
    score_page, mix_page = _by_precision(size, _scorer), _by_precision(size, _mixer)
    f16_bytes, q8_bytes, q4_bytes = (head_layout(size, precision).size for precision in KvPrecision)
    f16_key_bytes = head_layout(size, KvPrecision.F16).values  # each step down in precision halves it

    @inline
    def locate(cache: Cache, head: int, pages: Address, index: int) -> tuple[Address, int]:
        page = peek(I64, pages + 8 * index)
        precision = page & PRECISION_MASK
        head_bytes = q4_bytes if precision == KvPrecision.Q4 else q8_bytes if precision else f16_bytes
        return cache.pool + page - precision + (cache.layer * cache.kv_heads + head) * head_bytes, precision

    def attend(address: Address, item: int, thread: int) -> None:
        arguments = record(AttendArguments, address, 0)
        cache, count = arguments.cache, peek(I64, arguments.counter)
        head, run = item // count, record(QueryRun, arguments.runs, item % count)
        rows, end = run.tokens * cache.sharing, run.position + run.tokens
        pages = (end + PAGE_TOKENS - 1) // PAGE_TOKENS
        queries = row_at(arguments.queries, head) + run.row * cache.sharing * row_bytes
        spare, mixed = row_at(arguments.spare, thread), row_at(arguments.mixed, thread)
        scores, stride = row_at(arguments.scores, thread), arguments.score_stride

        for index in range(pages):
            place, precision = locate(cache, head, run.pages, index)
            ahead, ahead_precision = locate(cache, head, run.pages, (index + 1) % pages)
            ahead += f16_key_bytes >> ahead_precision if index + 1 == pages else 0
            for row in range(0, rows, _TALLEST):
                part = Rows(scores + row * stride + 4 * PAGE_TOKENS * index, stride)
                visit = Visit(place, ahead, PAGE_TOKENS, queries + row * row_bytes, part, 0, spare)
                score_page(precision, rows - row, visit)

        for row in range(rows):
            _softmax(scores + row * stride, run.position + row // cache.sharing + 1, pages * PAGE_TOKENS)
            store(F32, mixed + row * row_bytes, zeros(1, size))

        for index in range(pages):
            place, precision = locate(cache, head, run.pages, index)
            ahead, ahead_precision = locate(cache, head, run.pages, min(index + 1, pages - 1))
            ahead += f16_key_bytes >> ahead_precision
            tokens = min(PAGE_TOKENS, end - index * PAGE_TOKENS)  # the rest of the page may hold anything
            for row in range(0, rows, _TALLEST):
                part = Rows(scores + row * stride + 4 * PAGE_TOKENS * index, stride)
                mix_page(
                    precision,
                    rows - row,
                    Visit(place, ahead, tokens, 0, part, mixed + row * row_bytes, spare),
                )

        for row in range(rows):
            token, query = run.row + row // cache.sharing, head * cache.sharing + row % cache.sharing
            y = row_at(arguments.y, token) + query * row_bytes
            share_sum = peek(F32, scores + row * stride + 4 * PAGE_TOKENS * pages)
            store(F32, y, load(F32, mixed + row * row_bytes, size) * (1 / share_sum))
            if arguments.gated.start:
                _gate(
                    y, row_at(arguments.gated, token) + (2 * query + 1) * row_bytes, not_unrolled(row_bytes)
                )

    return attend


@inline
def _gate(y: Address, gates: Address, size: int) -> None:
    for offset in range(0, size, 4 * HEAD_SIZE_MULTIPLE):
        shares = sigmoid(load(F32, gates + offset, HEAD_SIZE_MULTIPLE))
        store(F32, y + offset, load(F32, y + offset, HEAD_SIZE_MULTIPLE) * shares)


@inline
def _softmax(scores: Address, visible: int, padded: int) -> None:
    """Turn a row of scores into shares that are not yet normalised, and put their sum after them."""
    for start in range(visible // PAGE_TOKENS * PAGE_TOKENS, padded, PAGE_TOKENS):
        run = load(F32, scores + 4 * start, PAGE_TOKENS)
        store(F32, scores + 4 * start, where(lane_numbers(PAGE_TOKENS) < visible - start, run, -INFINITY))
    highest, sums = zeros(1, PAGE_TOKENS) - INFINITY, zeros(1, PAGE_TOKENS)
    for place in range(scores, scores + 4 * padded, 4 * PAGE_TOKENS):
        highest = maximum(load(F32, place, PAGE_TOKENS), highest)
    top = peak(highest)
    for place in range(scores, scores + 4 * padded, 4 * PAGE_TOKENS):
        shares = exp(load(F32, place, PAGE_TOKENS) - top)
        store(F32, place, shares)
        sums += shares
    poke(F32, scores + 4 * padded, total(sums))


def _by_precision(size: int, make: Function) -> Function:
    def variant(precision: KvPrecision) -> Function:
        return by_height(_HEIGHTS, lambda height: make(size, precision, height))

    at_f16, at_q8, at_q4 = map(variant, KvPrecision)

    @inline
    def run(precision: int, rows: int, visit: Visit) -> None:
        if precision == KvPrecision.F16:
            at_f16(rows, visit)
        elif precision == KvPrecision.Q8:
            at_q8(rows, visit)
        else:
            at_q4(rows, visit)

    return run


def _accumulator(precision: KvPrecision, height: int, lanes: int, width: int, zero: int) -> Function:
    """`accumulate(sums, x, codes, depth, ahead)` adds x times `lanes` of a matrix's `width` columns."""
    pace = min(CACHE_LINE, lanes * precision.bits // 8)

    @inline
    def over_halves(sums: Tile, x: Rows, codes: Address, depth: int, ahead: Address) -> Tile:
        for k in range(depth):
            prefetch(ahead + k * pace)
            row = load(F16, codes + 2 * width * k, lanes)
            sums = fma(row, load_rows(F32, x.start + 4 * k, x.stride, height, 1), sums)
        return sums

    per_byte, bits = 8 // min(8, precision.bits), precision.bits
    mask = 2**bits - 1

    @inline
    def over_codes(sums: Tile, x: Rows, codes: Address, depth: int, ahead: Address) -> Tile:
        for k in range(0, depth, per_byte):
            prefetch(ahead + k * pace)
            packed = load(U8, codes + width * (k // per_byte), lanes)
            for part in range(per_byte):
                row = to_floats((packed >> part * bits & mask) - zero)
                sums = fma(row, load_rows(F32, x.start + 4 * (k + part), x.stride, height, 1), sums)
        return sums

    return over_halves if precision is KvPrecision.F16 else over_codes


def _scorer(size: int, precision: KvPrecision, height: int) -> Function:
    lanes, compressed = ISA.tile.lanes, precision is not KvPrecision.F16
    accumulate = _accumulator(precision, height, lanes, PAGE_TOKENS, 0)
    code_bytes, chunk_bytes = max(1, precision.bits // 8), size * lanes * precision.bits // 8
    fold, shifts_at = _key_folder(size, precision), 4 * size * _TALLEST

    @inline
    def score(visit: Visit) -> None:
        queries = Rows(visit.spare if compressed else visit.queries, 4 * size)
        start = zeros(height, lanes)
        if compressed:
            fold(visit, not_unrolled(height))
            start += load_rows(F32, visit.spare + shifts_at, 4, height, 1)
        for token in range(0, not_unrolled(PAGE_TOKENS), lanes):
            ahead = visit.ahead + token // lanes * chunk_bytes
            sums = accumulate(start, queries, visit.head + token * code_bytes, size, ahead)
            store_rows(F32, visit.scores.start + 4 * token, visit.scores.stride, sums)

    return score


@functools.cache
def _key_folder(size: int, precision: KvPrecision) -> Function:
    """Writes the queries times the key scales to the spare room, then each query times the key offsets."""
    layout, group = head_layout(size, precision), precision.key_group
    offsets_at, scales_at, shifts_at = layout.key_offsets, layout.key_scales, 4 * size * _TALLEST
    groups = size // group

    @inline
    def fold(visit: Visit, height: int) -> None:
        offsets, scales = (
            load(F16, visit.head + offsets_at, size),
            repeat(load(F16, visit.head + scales_at, groups), group),
        )
        for row in range(height):
            query = load(F32, visit.queries + 4 * size * row, size)
            store(F32, visit.spare + 4 * size * row, query * scales)
            poke(F32, visit.spare + shifts_at + 4 * row, total(query * offsets))

    return fold


def _mixer(size: int, precision: KvPrecision, height: int) -> Function:
    lanes, compressed = math.gcd(ISA.tile.lanes, size), precision is not KvPrecision.F16
    accumulate = _accumulator(precision, height, lanes, size, 2 ** (precision.bits - 1))
    code_bytes, chunk_bytes = max(1, precision.bits // 8), PAGE_TOKENS * lanes * precision.bits // 8
    layout = head_layout(size, precision)
    values_at, scales_at = layout.values, layout.value_scales

    @inline
    def mix(visit: Visit) -> None:
        shares = visit.scores
        if compressed:
            scaled = load_rows(F32, shares.start, shares.stride, height, PAGE_TOKENS)
            shares = Rows(visit.spare, 4 * PAGE_TOKENS)
            store_rows(
                F32, shares.start, shares.stride, scaled * load(F16, visit.head + scales_at, PAGE_TOKENS)
            )
        for channel in range(0, not_unrolled(size), lanes):
            mixed, ahead = visit.mixed + 4 * channel, visit.ahead + channel // lanes * chunk_bytes
            sums = load_rows(F32, mixed, 4 * size, height, lanes)
            sums = accumulate(
                sums, shares, visit.head + values_at + channel * code_bytes, visit.tokens, ahead
            )
            store_rows(F32, mixed, 4 * size, sums)

    return mix
