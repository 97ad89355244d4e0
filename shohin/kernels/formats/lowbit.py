"""The binary and ternary formats: those of the Bonsai models, and ggml's own."""

import numpy as np

from shohin.kernels.formats.base import (
    Format,
    Records,
    flat,
    join_runs,
    round_scaled,
    squeeze,
    stride,
    unstride,
)
from shohin.kernels.weights import Blocks, Bytes, Coding, Floats, Layout

_TQ1_0_RUNS = (("head", 5), ("middle", 5), ("tail", 4))  # each field, and the trits in a byte of it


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
    """A byte is a fraction of 256 whose base-3 digits are the trits; digit n of a run's bytes is a run."""
    parts = []
    for name, digits in _TQ1_0_RUNS:
        fractions = np.ascontiguousarray(flat(records[name]))
        planes = [squeeze(_first_digit(fractions * 3**n), 2) for n in range(digits)]
        parts.append(join_runs(planes, records[name].shape[-1] // 4).reshape(*records.shape, -1))
    return Blocks((flat(np.concatenate(parts, axis=-1)),), records["d"])


def _first_digit(fractions: Bytes) -> Bytes:
    return (fractions > 256 // 3).view(np.uint8) + (fractions > 512 // 3).view(np.uint8)


def _encode_tq1_0(blocks: Floats, records: Records) -> None:
    trits = _trits(blocks, records)
    for name, digits in _TQ1_0_RUNS:
        run, trits = np.split(trits, [digits * records[name].shape[-1]], axis=-1)
        places = np.array([81, 27, 9, 3, 1], np.uint16)[:digits, None]
        number = (run.reshape(*records.shape, digits, -1) * places).sum(axis=-2, dtype=np.uint16)
        records[name] = (number * 256 + 242) // 243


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
    np.dtype([("head", "u1", 32), ("middle", "u1", 16), ("tail", "u1", 4), ("d", "<f2")]),
    _decode_tq1_0,
    _encode_tq1_0,
)
