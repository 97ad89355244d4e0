"""ggml's formats of 32 weights to a block."""

import numpy as np

from shohin.kernels.formats.base import (
    Format,
    Records,
    decode_signed_bytes,
    flat,
    round_scaled,
    scale_down,
    stride,
    unstride,
)
from shohin.kernels.weights import Blocks, Coding, Floats, Layout

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _decode_nibbles(records: Records) -> Blocks:
    """Four bits in `qs`, perhaps a fifth in `qh`, and perhaps an offset `m`."""
    fields = records.dtype.names or ()
    fifth = (flat(records["qh"]),) if "qh" in fields else ()
    return Blocks(
        (unstride(records["qs"], 4, 16), *fifth), records["d"], records["m"] if "m" in fields else None
    )


def _encode_q4_0(blocks: Floats, records: Records) -> None:
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=-1, keepdims=True), axis=-1)
    records["d"] = scales = peaks[..., 0] / np.float32(-8)
    codes = (scale_down(blocks, scales) + np.float32(8.5)).astype(np.uint8)
    records["qs"] = stride(np.minimum(codes, 15), 4, 16)


def _encode_q8_0(blocks: Floats, records: Records) -> None:
    scales = np.abs(blocks).max(axis=-1) / np.float32(127)
    records["d"], records["qs"] = scales, round_scaled(blocks, scales)


_SCALE, _OFFSET, _FIFTH_BITS, _NIBBLES = ("d", "<f2"), ("m", "<f2"), ("qh", "u1", 4), ("qs", "u1", 16)

Q4_0 = Format(
    "Q4_0",
    Layout(Coding.INTEGER, 4, block=32, zero=8),
    np.dtype([_SCALE, _NIBBLES]),
    _decode_nibbles,
    _encode_q4_0,
)
Q4_1 = Format(
    "Q4_1",
    Layout(Coding.INTEGER, 4, block=32, has_offsets=True),
    np.dtype([_SCALE, _OFFSET, _NIBBLES]),
    _decode_nibbles,
)
Q5_0 = Format(
    "Q5_0",
    Layout(Coding.INTEGER, 5, block=32, zero=16),
    np.dtype([_SCALE, _FIFTH_BITS, _NIBBLES]),
    _decode_nibbles,
)
Q5_1 = Format(
    "Q5_1",
    Layout(Coding.INTEGER, 5, block=32, has_offsets=True),
    np.dtype([_SCALE, _OFFSET, _FIFTH_BITS, _NIBBLES]),
    _decode_nibbles,
)
IQ4_NL = Format(
    "IQ4_NL",
    Layout(Coding.NONLINEAR, 4, block=32, levels=IQ4_LEVELS),
    np.dtype([_SCALE, _NIBBLES]),
    _decode_nibbles,
)
Q8_0 = Format(
    "Q8_0",
    Layout(Coding.INTEGER, 8, block=32, zero=128),
    np.dtype([_SCALE, ("qs", "i1", 32)]),
    decode_signed_bytes,
    _encode_q8_0,
)
