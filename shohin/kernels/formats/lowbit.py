"""The binary and ternary formats of the Bonsai models."""

import numpy as np

from shohin.kernels.formats.base import Format, Records, flat, round_scaled
from shohin.kernels.weights import Blocks, Coding, Floats, Layout, pack_codes


def _decode(records: Records) -> Blocks:
    return Blocks((flat(records["qs"]),), records["d"])


def _decode_three_as_zero(records: Records) -> Blocks:
    """OxiBonsai reads code 3 as zero where everyone else reads +2, so it becomes code 1."""
    codes = flat(records["qs"])
    return Blocks((codes & ~((codes & 0x55) << 1),), records["d"])


def _encode_binary(blocks: Floats, records: Records) -> None:
    records["d"] = np.abs(blocks).mean(axis=-1)
    records["qs"] = np.packbits(blocks >= 0, axis=-1, bitorder="little")


def _encode_ternary(blocks: Floats, records: Records) -> None:
    scales = np.abs(blocks).max(axis=-1)
    (plane,) = pack_codes(flat(round_scaled(blocks, scales) + 1).astype(np.uint8), (2,))
    records["d"], records["qs"] = scales, plane.reshape(records["qs"].shape)


def _ternary(block: int) -> Layout:
    return Layout(Coding.INTEGER, 2, block=block, zero=1)


Q1_0 = Format(
    "Q1_0",
    Layout(Coding.INTEGER, 1, block=128, zero=1, step=2),
    np.dtype([("d", "<f2"), ("qs", "u1", 16)]),
    _decode,
    _encode_binary,
)
Q2_0 = Format("Q2_0", _ternary(64), np.dtype([("d", "<f2"), ("qs", "u1", 16)]), _decode, _encode_ternary)
Q2_0_G128 = Format(
    "Q2_0_G128", _ternary(128), np.dtype([("d", "<f2"), ("qs", "u1", 32)]), _decode, _encode_ternary
)
TQ2_0_G128 = Format(
    "TQ2_0_G128",
    _ternary(128),
    np.dtype([("qs", "u1", 32), ("d", "<f2")]),
    _decode_three_as_zero,
    _encode_ternary,
)
