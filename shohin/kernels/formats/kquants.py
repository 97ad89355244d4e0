"""ggml's K-quants: blocks of 256 weights, cut into groups that have small integer scales of their own."""

import numpy as np
from numpy.typing import NDArray

from shohin.kernels.formats.base import Format, Records, decode_signed_bytes, flat, unstride
from shohin.kernels.weights import Blocks, Bytes, Coding, Layout

_LOW_2, _LOW_4, _LOW_6 = 0x03030303, 0x0F0F0F0F, 0x3F3F3F3F  # of each byte in a word


def _decode_q2_k(records: Records) -> Blocks:
    pairs = flat(records["scales"])
    sub_scales, minimums = (pairs & 15).view(np.int8), (pairs >> 4).view(np.int8)
    return Blocks((unstride(records["qs"], 2, 32),), records["d"], -records["dmin"], sub_scales, minimums)


def _decode_q3_k(records: Records) -> Blocks:
    first, second, tops = np.moveaxis(records["scales"], -1, 0)
    nibbles = (first, second, first >> 4, second >> 4)
    sub_scales = _bytes_of(*(low & _LOW_4 | (tops >> 2 * i & _LOW_2) << 4 for i, low in enumerate(nibbles)))
    planes = unstride(records["qs"], 2, 32), unstride(records["qh"], 1, 32)
    return Blocks(planes, records["d"], sub_scales=sub_scales - np.int8(32))


def _decode_q4_k(records: Records) -> Blocks:
    return _with_minimums(records, unstride(records["qs"], 4, 32))


def _decode_q5_k(records: Records) -> Blocks:
    return _with_minimums(records, unstride(records["qs"], 4, 32), unstride(records["qh"], 1, 32))


def _decode_q6_k(records: Records) -> Blocks:
    planes = unstride(records["qs"], 4, 64), unstride(records["qh"], 2, 32)
    return Blocks(planes, records["d"], sub_scales=flat(records["scales"]))


def _with_minimums(records: Records, *planes: Bytes) -> Blocks:
    """Four 6-bit scales and minimums have a byte each, whose spare bits top up the other four's nibbles."""
    scales, minimums, nibbles = np.moveaxis(records["scales"], -1, 0)
    sub_scales = _bytes_of(scales & _LOW_6, nibbles & _LOW_4 | (scales >> 6 & _LOW_2) << 4)
    sub_offsets = _bytes_of(minimums & _LOW_6, nibbles >> 4 & _LOW_4 | (minimums >> 6 & _LOW_2) << 4)
    return Blocks(planes, records["d"], -records["dmin"], sub_scales, sub_offsets)


def _bytes_of(*words: NDArray[np.uint32]) -> NDArray[np.int8]:
    return flat(np.stack(words, axis=-1)).view(np.int8)


_SCALE, _MINIMUM, _SIX_BIT_SCALES = ("d", "<f2"), ("dmin", "<f2"), ("scales", "<u4", 3)

Q2_K = Format(
    "Q2_K",
    Layout(Coding.INTEGER, 2, block=256, group=16, has_offsets=True),
    np.dtype([("scales", "u1", 16), ("qs", "u1", 64), _SCALE, _MINIMUM]),
    _decode_q2_k,
)
Q3_K = Format(
    "Q3_K",
    Layout(Coding.INTEGER, 3, block=256, group=16, zero=4),
    np.dtype([("qh", "u1", 32), ("qs", "u1", 64), _SIX_BIT_SCALES, _SCALE]),
    _decode_q3_k,
)
Q4_K = Format(
    "Q4_K",
    Layout(Coding.INTEGER, 4, block=256, group=32, has_offsets=True),
    np.dtype([_SCALE, _MINIMUM, _SIX_BIT_SCALES, ("qs", "u1", 128)]),
    _decode_q4_k,
)
Q5_K = Format(
    "Q5_K",
    Layout(Coding.INTEGER, 5, block=256, group=32, has_offsets=True),
    np.dtype([_SCALE, _MINIMUM, _SIX_BIT_SCALES, ("qh", "u1", 32), ("qs", "u1", 128)]),
    _decode_q5_k,
)
Q6_K = Format(
    "Q6_K",
    Layout(Coding.INTEGER, 6, block=256, group=16, zero=32),
    np.dtype([("qs", "u1", 128), ("qh", "u1", 64), ("scales", "i1", 16), _SCALE]),
    _decode_q6_k,
)
Q8_K = Format(
    "Q8_K",
    Layout(Coding.INTEGER, 8, block=256, zero=128, scale_type=Coding.F32),
    np.dtype([("d", "<f4"), ("qs", "i1", 256), ("sums", "<i2", 16)]),
    decode_signed_bytes,
)
