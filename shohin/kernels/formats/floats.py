"""Floating-point tensors: plain ones, and FP8 with a scale to each block."""

import numpy as np

from shohin.kernels.formats.base import Format, Records, flat
from shohin.kernels.weights import FLOAT_TYPES, Blocks, Coding, Floats, Layout


def _plain(coding: Coding, bits: int) -> Format:
    def decode(records: Records) -> Blocks:
        return Blocks((records.view(np.uint8),))

    def encode(blocks: Floats, records: Records) -> None:
        records.view(FLOAT_TYPES[coding])[:] = blocks[..., 0]

    return Format(coding.name, Layout(coding, bits), np.dtype(f"<u{bits // 8}"), decode, encode)


def _fp8(coding: Coding, largest: float) -> Format:
    def decode(records: Records) -> Blocks:
        return Blocks((flat(records["qs"]),), records["d"])

    def encode(blocks: Floats, records: Records) -> None:
        records["d"] = scales = _half_at_least(np.abs(blocks).max(axis=-1) / largest)
        scaled = blocks / np.where(scales == 0, np.float32(1), scales)[..., None]
        records["qs"] = scaled.clip(-largest, largest).astype(FLOAT_TYPES[coding]).view(np.uint8)

    record = np.dtype([("qs", "u1", 32), ("d", "<f2")])
    return Format(f"F8_{coding.name}", Layout(coding, 8, block=32), record, decode, encode)


def _half_at_least(scales: Floats) -> Floats:
    """Round up to a finite half. E5M2's scales are subnormal: the nearest would clip a block, or erase it."""
    scales = np.minimum(scales, np.finfo(np.float16).max)
    nearest = scales.astype(np.float16)
    following = (nearest.view(np.uint16) + 1).view(np.float16)
    return np.where(nearest < scales, following, nearest).astype(np.float32)


F32, F16, BF16 = _plain(Coding.F32, 32), _plain(Coding.F16, 16), _plain(Coding.BF16, 16)
F8_E4M3, F8_E5M2 = _fp8(Coding.E4M3, largest=448), _fp8(Coding.E5M2, largest=57344)
