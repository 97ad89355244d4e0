"""The bytes of a KV page on the CPU: layer by layer, and within a layer head by head.

Every precision holds signed integer codes. Keys lie as [channel][token] and values as [token][channel],
so both of attention's products run down the first index with the second in vector lanes. A lane is a
32-bit word, with the codes of even first indices in its lower half and those of odd ones in its upper.

Q8 and Q4 hold the codes of kv.py less their zero. F16 holds 16-bit codes in place of halves, with one
scale for a token's key and one for its value. A page has no room for those, so the lowest bits of the
key's first 16 codes spell them (native/codes.py).
"""

from typing import NamedTuple

from shohin.kernels.cpu.tiling import CACHE_LINE, row_stride
from shohin.kernels.kv import PAGE_TOKENS, KvPrecision


class HeadLayout(NamedTuple):
    """Where each part of one head starts; the keys come first."""

    values: int
    key_offsets: int
    key_scales: int
    value_scales: int
    size: int


def head_layout(head_size: int, precision: KvPrecision) -> HeadLayout:
    codes = PAGE_TOKENS * head_size * precision.bits // 8
    if precision is KvPrecision.F16:
        return HeadLayout(codes, 0, 0, 0, 2 * codes)
    key_scales = 2 * codes + 2 * head_size
    value_scales = key_scales + 2 * (head_size // precision.key_group)
    return HeadLayout(codes, 2 * codes, key_scales, value_scales, value_scales + 2 * PAGE_TOKENS)


class RowLayout(NamedTuple):
    """Where each part of a query row's scratch starts; the mix of the segment in hand comes first.

    A mix is a sum of values times shares, the sum of those shares for each place in a page, and the score
    whose share is 1. Factors are a step, a number to add to their products, and 16-bit multiples of the step.
    """

    mix_bytes: int
    whole_mix: int  # of all the segments so far
    floats: int  # scores, or what is about to be rounded to factors
    query: int  # this and the next are factors
    factors: int  # for the page in hand
    size: int


def row_layout(head_size: int) -> RowLayout:
    longest = max(head_size, PAGE_TOKENS)
    mix, factors = 4 * (head_size + PAGE_TOKENS) + CACHE_LINE, CACHE_LINE + 2 * longest
    query = 2 * mix + 4 * longest
    return RowLayout(mix, mix, 2 * mix, query, query + factors, row_stride(query + 2 * factors))
