"""The binary and ternary formats: those of the Bonsai models, and ggml's own."""

from functools import partial

import numpy as np

from shohin.kernels import trits
from shohin.kernels.formats.base import Format, Records, flat, round_scaled, squeeze, stride, unstride
from shohin.kernels.weights import Blocks, Bytes, Coding, Floats, Layout

_TQ1_0_RUNS = ((32, 5), (16, 5), (4, 4))


def _decode(records: Records) -> Blocks:
    return Blocks((flat(records["qs"]),), records["d"])


def _decode_three_as_zero(records: Records) -> Blocks:
    """OxiBonsai reads code 3 as zero where everyone else reads +2, so it becomes code 1."""
    codes = flat(records["qs"])
    return Blocks((codes & ~((codes & 0x55) << 1),), records["d"])


def _encode_binary(blocks: Floats, records: Records) -> None:
    records["d"] = np.abs(blocks).mean(axis=-1)
    records["qs"] = np.packbits(blocks >= 0, axis=-1, bitorder="little")


def _trits(blocks: Floats, records: Records) -> Bytes:
    """Store the scales and return the codes."""
    records["d"] = scales = np.abs(blocks).max(axis=-1)
    return (round_scaled(blocks, scales) + 1).astype(np.uint8, order="C")


def _encode_ternary(blocks: Floats, records: Records) -> None:
    records["qs"] = squeeze(_trits(blocks, records), 2)


def _decode_tq2_0(records: Records) -> Blocks:
    return Blocks((unstride(records["qs"], 2, 32),), records["d"])


def _encode_tq2_0(blocks: Floats, records: Records) -> None:
    records["qs"] = stride(_trits(blocks, records), 2, 32)


def _decode_tq1_0(records: Records) -> Blocks:
    return Blocks((squeeze(trits.unpack(flat(records["qs"]), _TQ1_0_RUNS), 2),), records["d"])


def _encode_base_3(runs: trits.Runs, blocks: Floats, records: Records) -> None:
    records["qs"] = trits.pack(flat(_trits(blocks, records)), runs).reshape(*records.shape, -1)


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
TQ2_0 = Format(
    "TQ2_0", _ternary(256), np.dtype([("qs", "u1", 64), ("d", "<f2")]), _decode_tq2_0, _encode_tq2_0
)
TQ1_0 = Format(
    "TQ1_0",
    _ternary(256),
    np.dtype([("qs", "u1", 52), ("d", "<f2")]),
    _decode_tq1_0,
    partial(_encode_base_3, _TQ1_0_RUNS),
)
PTQ1_0 = Format(
    "PTQ1_0",
    Layout(Coding.TRITS, 2, block=128, zero=1),
    np.dtype([("qs", "u1", trits.BLOCK_BYTES), ("d", "<f2")]),
    _decode,
    partial(_encode_base_3, trits.RUNS),
)
