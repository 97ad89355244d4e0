"""ggml's formats of 32 weights to a block."""

import numpy as np

from shohin.kernels.formats.base import Format, Records, flat, round_scaled
from shohin.kernels.weights import Blocks, Coding, Floats, Layout


def _decode_q8_0(records: Records) -> Blocks:
    return Blocks((flat(records["qs"].view(np.uint8) ^ 0x80),), records["d"])


def _encode_q8_0(blocks: Floats, records: Records) -> None:
    scales = np.abs(blocks).max(axis=-1) / np.float32(127)
    records["d"], records["qs"] = scales, round_scaled(blocks, scales)


Q8_0 = Format(
    "Q8_0",
    Layout(Coding.INTEGER, 8, block=32, zero=128),
    np.dtype([("d", "<f2"), ("qs", "i1", 32)]),
    _decode_q8_0,
    _encode_q8_0,
)
