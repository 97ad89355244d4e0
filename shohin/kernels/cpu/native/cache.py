"""Writing KV pages: a token's keys and values, and a full page's compressed copy."""

import math

from shohin.kernels.cpu.abi import Address, CompressArguments, StoreArguments, Token
from shohin.kernels.cpu.native.arithmetic import (
    fma,
    lane,
    magnitude,
    maximum,
    nearest,
    peak,
    square_root,
    to_floats,
    total,
    where,
    zeros,
)
from shohin.kernels.cpu.native.codes import encode_token, scale_reader
from shohin.kernels.cpu.native.language import Function, Tile, inline
from shohin.kernels.cpu.native.memory import (
    F16,
    F32,
    I16,
    I32,
    I64,
    load,
    peek,
    prefetch,
    record,
    row_at,
    stack_bytes,
    store,
    store_apart,
)
from shohin.kernels.cpu.pages import head_layout
from shohin.kernels.cpu.tiling import CACHE_LINE
from shohin.kernels.kv import PAGE_TOKENS, KvPrecision

_LARGEST_HALF = 65504.0
_TOKENS_AHEAD = 2  # whose heads are prefetched, since they lie too far apart for the processor to foresee


def make_store(size: int, pairs: int, gated: bool) -> Function:
    """An item is one KV head of one token, with the queries that share it. Rope turns `pairs` of a head.

    Queries are scaled so that a share is 2 to the power of its score.
    """
    half, layout = size // 2, head_layout(size, KvPrecision.F16)
    head_bytes, values_at, query_scale = layout.size, layout.values, size**-0.5 / math.log(2)
    row_bytes, query_bytes, lines = 4 * size, 4 * size * (1 + gated), 4 * size // CACHE_LINE

    @inline
    def turned(x: Address, gain: Address, epsilon: float, rope: Address) -> Tile:
        head, spare = load(F32, x, size), stack_bytes(row_bytes)
        if gain:
            low, high = load(F32, x, half), load(F32, x + 4 * half, half)
            inverse = 1 / square_root(total(fma(low, low, high * high)) / size + epsilon)
            head = head * inverse * load(F32, gain, size)
        store(F32, spare, head)
        first, second = load(F32, spare, pairs), load(F32, spare + 4 * pairs, pairs)
        cos, sin = load(F32, rope, pairs), load(F32, rope + 4 * pairs, pairs)
        store(F32, spare, first * cos - second * sin)
        store(F32, spare + 4 * pairs, second * cos + first * sin)
        return load(F32, spare, size)

    def store_token(address: Address, item: int, thread: int) -> None:
        arguments = record(StoreArguments, address, 0)
        cache, count = arguments.cache, peek(I64, arguments.counter)
        head, row = item // count, item % count
        token, qkv = record(Token, arguments.tokens, row), row_at(arguments.qkv, row)
        rope = row_at(arguments.rope, token.rope_row)
        queries, key = (
            qkv + query_bytes * head * cache.sharing,
            qkv + query_bytes * cache.kv_heads * cache.sharing + row_bytes * head,
        )
        value, ahead = key + row_bytes * cache.kv_heads, _TOKENS_AHEAD * arguments.qkv.stride
        prefetch(key + ahead, lines)
        prefetch(value + ahead, lines)
        for index in range(cache.sharing):
            query = queries + query_bytes * index
            prefetch(query + ahead, lines)
            place = row_at(arguments.queries, head) + row_bytes * (row * cache.sharing + index)
            store(
                F32, place, turned(query, arguments.query_gain, arguments.query_epsilon, rope) * query_scale
            )

        page = cache.pool + token.page + (cache.layer * cache.kv_heads + head) * head_bytes
        slot = token.position % PAGE_TOKENS
        keys = _finite_half(turned(key, arguments.key_gain, arguments.key_epsilon, rope))
        values, key_codes = (
            _finite_half(load(F32, value, size)),
            stack_bytes(row_bytes),
        )
        value_codes = encode_token(keys, values, key_codes)
        store_apart(I32, page + 4 * slot, 4 * PAGE_TOKENS, load(I32, key_codes, half))
        store_apart(I16, page + values_at + row_bytes * (slot // 2) + 2 * (slot % 2), 4, value_codes)

    return store_token


@inline
def _finite_half(x: Tile) -> Tile:
    """A NaN stays one and an infinity becomes one, so that damage reaches the logits and is reported."""
    return x * 0.0 + where(x > _LARGEST_HALF, _LARGEST_HALF, where(x < -_LARGEST_HALF, -_LARGEST_HALF, x))


@inline
def _clamp(x: Tile, lowest: float, highest: float) -> Tile:
    return where(x > highest, highest, maximum(x, lowest))


@inline
def _rounded_to_half(address: Address, value: float) -> float:
    """Store `value` as a half, and return what was stored."""
    store(F16, address, zeros(1, 1) + value)
    return float(lane(load(F16, address, 1), 0))


@inline
def _codes(x: Tile, scale: float, lowest: int, highest: int) -> Tile:
    quotients = x / scale if scale else x * 0.0
    return nearest(_clamp(quotients, lowest, highest))


def make_compress(size: int, source: KvPrecision, target: KvPrecision) -> Function:
    """An item is one head of one layer. kv.py gives the arithmetic."""
    read_scales, (read_key, read_value) = scale_reader(size, source), _readers(size, source)
    source_bytes, layout = head_layout(size, source).size, head_layout(size, target)
    values_at, offsets_at, key_scales_at, value_scales_at, target_bytes = layout
    group, top, zero = target.key_group, 2**target.bits - 1, 2 ** (target.bits - 1)
    put_key, put_value = _code_writer(PAGE_TOKENS, target), _code_writer(size, target)

    def compress(address: Address, item: int, thread: int) -> None:
        arguments = record(CompressArguments, address, 0)
        old, new = arguments.source + item * source_bytes, arguments.target + item * target_bytes
        key_scales, value_scales = read_scales(old)
        for first in range(0, size, group):
            widest = zeros(1, PAGE_TOKENS)
            for channel in range(first, first + group):
                keys = read_key(old, channel, key_scales)
                widest = maximum(
                    keys - _rounded_to_half(new + offsets_at + 2 * channel, -peak(0.0 - keys)), widest
                )
            scale = _rounded_to_half(new + key_scales_at + 2 * (first // group), peak(widest / top))
            for channel in range(first, first + group):
                above = read_key(old, channel, key_scales) - load(F16, new + offsets_at + 2 * channel, 1)
                put_key(new, channel, _codes(above, scale, 0, top) - zero)
        for token in range(PAGE_TOKENS):
            values = read_value(old, token, lane(value_scales, token))
            highest, lowest = peak(values), -peak(0.0 - values)
            largest = highest if highest >= -lowest else lowest
            scale = _rounded_to_half(new + value_scales_at + 2 * token, largest / -zero)
            put_value(new + values_at, token, _codes(values, scale, -zero, top - zero))

    return compress


def _readers(size: int, precision: KvPrecision) -> tuple[Function, Function]:
    """A channel's keys and a token's values, as floats, from a head at F16 or Q8 and its tokens' scales."""
    values_at, offsets_at, key_scales_at, *_ = head_layout(size, precision)
    key_codes, value_codes = _code_reader(PAGE_TOKENS, precision), _code_reader(size, precision)
    group, zero = precision.key_group, 2 ** (precision.bits - 1)
    if precision is KvPrecision.F16:
        round_key, round_value = _half_rounder(PAGE_TOKENS), _half_rounder(size)
        return (
            inline(lambda head, channel, scales: round_key(key_codes(head, channel), scales)),
            inline(lambda head, token, scale: round_value(value_codes(head + values_at, token), scale)),
        )

    @inline
    def read_key(head: Address, channel: int, scales: Tile) -> Tile:
        scale = load(F16, head + key_scales_at + 2 * (channel // group), 1)
        return (key_codes(head, channel) + zero) * scale + load(F16, head + offsets_at + 2 * channel, 1)

    return read_key, inline(lambda head, token, scale: value_codes(head + values_at, token) * scale)


def _half_rounder(lanes: int) -> Function:
    """`rounded(codes, steps)` gives the nearest halves, as other back ends hold, where that loses nothing."""
    half_bytes = 2 * lanes

    @inline
    def rounded(codes: Tile, steps: Tile) -> Tile:
        x, room = _finite_half(codes * steps), stack_bytes(half_bytes)
        store(F16, room, x)
        halves = load(F16, room, lanes)
        return where(magnitude(halves - x) <= steps, halves, x)

    return rounded


def _code_reader(lanes: int, precision: KvPrecision) -> Function:
    bits, per_word, zero = precision.bits, 32 // precision.bits, 2 ** (precision.bits - 1)

    @inline
    def read(start: Address, index: int) -> Tile:
        words = load(I32, start + 4 * lanes * (index // per_word), lanes)
        return to_floats(((words >> _place(index, bits) & 2 * zero - 1) ^ zero) - zero)

    return read


def _code_writer(lanes: int, precision: KvPrecision) -> Function:
    """`put(start, index, codes)`, to be called in order of index."""
    bits, per_word = precision.bits, 32 // precision.bits

    @inline
    def put(start: Address, index: int, codes: Tile) -> None:
        words, placed = (
            start + 4 * lanes * (index // per_word),
            (codes & (1 << bits) - 1) << _place(index, bits),
        )
        store(I32, words, load(I32, words, lanes) | placed if index % per_word else placed)

    return put


@inline
def _place(index: int, bits: int) -> int:
    """The lowest bit of a code in its word."""
    return index % 2 * 16 + index // 2 * bits % 16
