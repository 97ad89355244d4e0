"""The order of the bytes in a KV page on the CPU: layer by layer, and within a layer head by head.

Keys lie as [channel][token] and values as [token][channel], so both of attention's products run down
the first index with the second in vector lanes. At Q4, two neighbours in the first index share a byte.
"""

from typing import NamedTuple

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
