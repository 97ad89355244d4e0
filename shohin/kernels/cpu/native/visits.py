"""Query rows' work on one head of one page. Codes are multiplied as 16-bit integers, with exact sums."""

import math
from typing import NamedTuple

from shohin.kernels.cpu.abi import Address
from shohin.kernels.cpu.native.arithmetic import (
    INFINITY,
    fma,
    integer_zeros,
    lane_numbers,
    repeat,
    to_floats,
    total,
    where,
    zeros,
)
from shohin.kernels.cpu.native.codes import (
    MULTIPLES_AT,
    QUERY_LENGTH,
    SHARES_LENGTH,
    SHIFT_AT,
    STEP_AT,
    choose_step,
    scale_reader,
    store_multiples,
)
from shohin.kernels.cpu.native.language import ISA, Function, by_height, inline, not_unrolled, opaque
from shohin.kernels.cpu.native.memory import (
    F16,
    F32,
    I32,
    I64,
    load,
    load_rows,
    peek,
    poke,
    prefetch,
    stack_bytes,
    store,
    store_rows,
)
from shohin.kernels.cpu.native.mixes import add_shares
from shohin.kernels.cpu.native.shorts import add_products, unpack
from shohin.kernels.cpu.pages import head_layout, row_layout
from shohin.kernels.cpu.tiling import CACHE_LINE
from shohin.kernels.kv import PAGE_TOKENS, KvPrecision
from shohin.kernels.layers import HEAD_SIZE_MULTIPLE

PAGES_AHEAD = 8
_STREAMS_BYTES = 8 * PAGES_AHEAD
_HEIGHTS = tuple(height for height in (2, 4, 8) if height <= ISA.tile.heights[-1])
_TALLEST = _HEIGHTS[-1]
_PAIRS_A_TURN = 4  # of a product's loop: a word's worth at Q4
_CHANNELS = HEAD_SIZE_MULTIPLE  # taken at a time


class Visit(NamedTuple):
    head: Address
    precision: int
    ahead: Address  # of a list of the PAGES_AHEAD heads that are visited next
    rows: int
    sharing: int  # rows to a token
    visible: int  # how many of the page's positions the first token sees
    queries: Address
    scratch: Address


class Product(NamedTuple):
    """One tile of rows' factors, times keys or values."""

    codes: Address
    factors: Address
    results: Address
    streams: Address  # of a list of where to prefetch, or 0 after the first tile


def visitor(size: int) -> Function:
    """`visit(it)` adds the page to each row's mix.

    Meanwhile it prefetches a share of each of the next few pages. Long streams side by side come half as
    fast again as the pieces of one page.
    """
    f16_share = head_layout(size, KvPrecision.F16).size // PAGES_AHEAD
    _, _, floats_at, query_at, factors_at, _ = row_layout(size)
    fold_q8, fold_q4 = _folder(size, KvPrecision.Q8), _folder(size, KvPrecision.Q4)
    score, weigh, mix = _multiplier(size, of_values=False), _weigher(size), _multiplier(size, of_values=True)

    @inline
    def visit(it: Visit) -> None:
        if it.precision == KvPrecision.Q8:
            fold_q8(it)
        elif it.precision == KvPrecision.Q4:
            fold_q4(it)
        streams, share = stack_bytes(_STREAMS_BYTES), f16_share >> it.precision
        for index in range(PAGES_AHEAD):  # the nearest page is fetched to its end, and the furthest is begun
            fetched = (PAGES_AHEAD - 1 - index) * share
            poke(I64, streams + 8 * index, peek(I64, it.ahead + 8 * index) + fetched)
        score(it, streams, it.scratch + (factors_at if it.precision else query_at), it.scratch + floats_at)
        weigh(it)
        mix(it, streams, it.scratch + factors_at, it.scratch)

    return visit


def _folder(size: int, precision: KvPrecision) -> Function:
    """Makes the factors of a compressed page's keys, by folding its scales and offsets into the queries."""
    _, offsets_at, scales_at, _, end = head_layout(size, precision)
    _, _, floats_at, _, factors_at, stride = row_layout(size)
    group, zero, row_bytes = precision.key_group, 2 ** (precision.bits - 1), 4 * size
    groups = _CHANNELS // group

    @inline
    def fold(visit: Visit) -> None:
        for offset in range(offsets_at, end, CACHE_LINE):
            prefetch(peek(I64, visit.ahead) + offset)
        scales, centres = stack_bytes(row_bytes), stack_bytes(row_bytes)
        for channel in range(0, size, _CHANNELS):
            scale = repeat(load(F16, visit.head + scales_at + 2 * (channel // group), groups), group)
            offsets = load(F16, visit.head + offsets_at + 2 * channel, _CHANNELS)
            store(F32, scales + 4 * channel, scale)
            store(F32, centres + 4 * channel, fma(scale, zero, offsets))
        for row in range(visit.rows):
            place, squares, shifts = visit.scratch + row * stride, zeros(1, _CHANNELS), zeros(1, _CHANNELS)
            for offset in range(0, row_bytes, 4 * _CHANNELS):
                query = load(F32, visit.queries + row * row_bytes + offset, _CHANNELS)
                x = query * load(F32, scales + offset, _CHANNELS)
                store(F32, place + floats_at + offset, x)
                squares = fma(x, x, squares)
                shifts = fma(query, load(F32, centres + offset, _CHANNELS), shifts)
            choose_step(place + factors_at, squares, QUERY_LENGTH, total(shifts))
        for place in range(visit.scratch, visit.scratch + visit.rows * stride, stride):
            store_multiples(place + factors_at, place + floats_at, size)

    return fold


def _weigher(size: int) -> Function:
    """Turns scores into the factors of the values. Short loops let the processor overlap their rows."""
    _, _, floats_at, _, factors_at, stride = row_layout(size)
    read_f16, read_q8, read_q4 = (scale_reader(size, precision) for precision in KvPrecision)

    @inline
    def weigh(visit: Visit) -> None:
        head, precision, end = visit.head, visit.precision, visit.scratch + visit.rows * stride
        key_scales, value_scales = (
            read_q4(head) if precision == KvPrecision.Q4 else read_q8(head) if precision else read_f16(head)
        )
        for row in range(visit.rows):
            place = visit.scratch + row * stride
            scores, scales = load(F32, place + floats_at, PAGE_TOKENS) * key_scales, value_scales
            if visit.visible < PAGE_TOKENS:  # the rest of the page may hold anything
                seen = lane_numbers(PAGE_TOKENS) < visit.visible + row // visit.sharing
                scores, scales = where(seen, scores, -INFINITY), where(seen, scales, 0.0)
            store(F32, place + floats_at, add_shares(place, not_unrolled(size), scores) * scales)
        for place in range(visit.scratch, end, stride):
            scaled = load(F32, place + floats_at, PAGE_TOKENS)
            choose_step(place + factors_at, scaled * scaled, SHARES_LENGTH, 0.0)
        for place in range(visit.scratch, end, stride):
            store_multiples(place + factors_at, place + floats_at, PAGE_TOKENS)

    return weigh


def _multiplier(size: int, *, of_values: bool) -> Function:
    """`multiply(visit, streams, factors, results)`."""

    def variant(precision: KvPrecision) -> Function:
        return by_height(_HEIGHTS, lambda height: _tile_multiplier(size, of_values, precision, height))

    at_f16, at_q8, at_q4 = map(variant, KvPrecision)
    stride, f16_code_bytes = row_layout(size).size, head_layout(size, KvPrecision.F16).values

    @inline
    def multiply(visit: Visit, streams: Address, factors: Address, results: Address) -> None:
        codes = visit.head + (f16_code_bytes >> visit.precision if of_values else 0)
        for row in range(0, visit.rows, _TALLEST):
            product = Product(codes, factors + row * stride, results + row * stride, 0 if row else streams)
            if visit.precision == KvPrecision.F16:
                at_f16(visit.rows - row, product)
            elif visit.precision == KvPrecision.Q8:
                at_q8(visit.rows - row, product)
            else:
                at_q4(visit.rows - row, product)

    return multiply


def _tile_multiplier(size: int, of_values: bool, precision: KvPrecision, height: int) -> Function:
    """Products with values are added to the results, and those with keys replace them."""
    pairs, width = (PAGE_TOKENS // 2, size) if of_values else (size // 2, PAGE_TOKENS)
    lanes, stride, bits = math.gcd(ISA.tile.lanes, width), row_layout(size).size, precision.bits
    pairs_a_word = 16 // bits
    turn_bytes = 4 * lanes * _PAIRS_A_TURN // pairs_a_word
    lines = -(-turn_bytes // CACHE_LINE)  # that a turn prefetches, each from another stream
    pace, already = turn_bytes // PAGES_AHEAD, head_layout(size, precision).values // PAGES_AHEAD * of_values

    @inline
    def multiply(product: Product) -> None:
        codes, factors, results, streams = product
        fetched, due = already, 0
        for column in range(0, not_unrolled(width), lanes):
            sums = integer_zeros(height, lanes)
            for first in range(0, pairs, _PAIRS_A_TURN):
                if streams:
                    for line in range(lines):
                        prefetch(peek(I64, streams + due + 8 * line) + fetched)
                    # Without `opaque`, LLVM keeps these for each turn, and spills them.
                    fetched, due = opaque(fetched + pace), opaque(due + 8 * lines & _STREAMS_BYTES - 1)
                for index in range(_PAIRS_A_TURN):
                    word = first // pairs_a_word + index // pairs_a_word
                    words = load(I32, codes + 4 * (word * width + column), lanes)
                    multiples = load_rows(
                        I32, factors + MULTIPLES_AT + 4 * (first + index), stride, height, 1
                    )
                    sums = add_products(sums, unpack(words, bits, index % pairs_a_word), multiples)
            steps, place = load_rows(F32, factors + STEP_AT, stride, height, 1), results + 4 * column
            if of_values:
                new = fma(to_floats(sums), steps, load_rows(F32, place, stride, height, lanes))
            else:
                new = fma(to_floats(sums), steps, load_rows(F32, factors + SHIFT_AT, stride, height, 1))
            store_rows(F32, place, stride, new)

    return multiply
