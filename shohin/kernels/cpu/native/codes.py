"""Rounding attention's operands to 16-bit codes, so that no sum of their products can leave 32 bits.

A sum of products is at most the product of the two vectors' lengths, so it is lengths that are bounded.
"""

import math

from shohin.kernels.cpu.abi import Address
from shohin.kernels.cpu.native.arithmetic import (
    fma,
    integer_zeros,
    lane,
    lane_numbers,
    largest,
    magnitude,
    nearest,
    reinterpret,
    square_root,
    to_floats,
    total,
    where,
    zeros,
)
from shohin.kernels.cpu.native.language import Function, Tile, inline
from shohin.kernels.cpu.native.memory import F16, F32, I16, I32, load, poke, store
from shohin.kernels.cpu.pages import head_layout
from shohin.kernels.kv import PAGE_TOKENS, KvPrecision
from shohin.kernels.layers import HEAD_SIZE_MULTIPLE

_MARGIN = 16  # more than rounding can add to a length
QUERY_LENGTH, _KEY_LENGTH = 2**15 - _MARGIN, 2**16 - _MARGIN
_LARGEST_KEY, _LARGEST_VALUE = 2**15 - _MARGIN, 2**14
SHARES_LENGTH = int(2**31 / (_LARGEST_VALUE * math.sqrt(PAGE_TOKENS))) - _MARGIN
STEP_AT, SHIFT_AT, _INVERSE_AT, MULTIPLES_AT = 0, 4, 8, 64  # in a row's factors

# A scale is a byte: a float with three bits of fraction, from 2**-27 up. The last stands for NaN.
_SCALE_SHIFT, _NOT_A_SCALE = 20, 255
_LEAST_SCALE_BITS = (127 - 27) << 23
_SCALE_CHANNELS = 16
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float32's lowest bits
_TINY = 2.0**-126


@inline
def choose_step(factors: Address, squares: Tile, length: int, shift: float) -> None:
    """Begin the factors of a vector, given its squares or partial sums of them. It is `length` steps long."""
    norm = square_root(lane(zeros(1, 1) + total(squares) + _TINY, 0))
    store(F32, factors + STEP_AT, (zeros(1, 1) + 1 / length) * norm)
    poke(F32, factors + SHIFT_AT, shift)
    store(F32, factors + _INVERSE_AT, (zeros(1, 1) + length) / norm)


@inline
def store_multiples(factors: Address, x: Address, count: int) -> None:
    inverse = load(F32, factors + _INVERSE_AT, 1)
    for index in range(0, count, HEAD_SIZE_MULTIPLE):
        shifted = fma(load(F32, x + 4 * index, HEAD_SIZE_MULTIPLE), inverse, _ROUNDER)
        store(I16, factors + MULTIPLES_AT + 2 * index, reinterpret(shifted))


@inline
def _scale_code(scale: float) -> int:
    """The first that is no smaller."""
    bits = lane(reinterpret(zeros(1, 1) + scale), 0) & 0x7FFFFFFF
    return int(min(max(-((_LEAST_SCALE_BITS - bits) >> _SCALE_SHIFT), 0), _NOT_A_SCALE))


@inline
def _scales(codes: Tile) -> Tile:
    return reinterpret((codes << _SCALE_SHIFT) + _LEAST_SCALE_BITS)


@inline
def encode_token(key: Tile, value: Tile, codes: Address) -> Tile:
    """Leave the key's 16-bit codes at `codes`, and return the value's. A NaN in either spoils the value."""
    least = square_root(total(key * key)) * (_LARGEST_KEY / _KEY_LENGTH)
    key_code = _scale_code(largest(magnitude(key), least) / _LARGEST_KEY)
    value_code = _scale_code(largest(magnitude(value), 0.0) / _LARGEST_VALUE)
    value_code = _NOT_A_SCALE if key_code == _NOT_A_SCALE else value_code
    steps = key * (1.0 / _scales(integer_zeros(1, 1) + key_code))
    store(F32, codes, steps)
    first = load(F32, codes, _SCALE_CHANNELS)
    bits = (key_code | value_code << 8) >> lane_numbers(_SCALE_CHANNELS) & 1
    store(I16, codes, nearest(steps))
    store(I16, codes, nearest((first - to_floats(bits)) * 0.5) << 1 | bits)
    return nearest(value * (1.0 / _scales(integer_zeros(1, 1) + value_code)))


def scale_reader(size: int, precision: KvPrecision) -> Function:
    """`read(head)` gives each token's scales, for its key and for its value."""
    if precision is KvPrecision.F16:
        return _spelled_scales
    scales_at = head_layout(size, precision).value_scales
    return inline(lambda head: (zeros(1, PAGE_TOKENS) + 1.0, load(F16, head + scales_at, PAGE_TOKENS)))


@inline
def _spelled_scales(head: Address) -> tuple[Tile, Tile]:
    bits = integer_zeros(1, PAGE_TOKENS)
    for pair in range(_SCALE_CHANNELS // 2):
        bits |= (load(I32, head + 4 * PAGE_TOKENS * pair, PAGE_TOKENS) & 0x10001) << 2 * pair
    bits |= bits >> 15
    value_codes = bits >> 8 & 0xFF
    return _scales(bits & 0xFF), where(value_codes < _NOT_A_SCALE, _scales(value_codes), math.nan)
