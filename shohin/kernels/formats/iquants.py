"""ggml's IQ formats. Below four bits, each run of 4 or 8 weights is a number in a grid, and perhaps signs.

The grids are looked up once, as the file is read, so that kernels see plain codes. That costs memory.
Most of these formats scale by a quarter or an eighth of a stored half, which only a float32 holds exactly.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shohin.kernels.formats.base import Format, Records, flat, squeeze, unstride
from shohin.kernels.formats.standard import IQ4_LEVELS
from shohin.kernels.weights import Blocks, Bytes, Coding, Floats, Layout, unpack_codes

_IQ3_XXS_MAGNITUDES = (4, 12, 20, 28, 36, 44, 52, 62)
_IQ3_XXS_LEVELS = (*(-level for level in reversed(_IQ3_XXS_MAGNITUDES)), *_IQ3_XXS_MAGNITUDES)
_IQ2_LEVELS = (8, 25, 43, 0, -8, -25, -43, 0)  # the third bit is the sign
_IQ1_M_LEVELS = (-7, 1, 9, 0, -9, -1, 7, 0)  # eighths; the third bit moves -1, 0 and 1 down instead of up


def _decode_iq4_xs(records: Records) -> Blocks:
    sub_scales = unpack_codes((flat(records["scales"]), flat(records["scales_high"])), (4, 2))
    return Blocks((unstride(records["qs"], 4, 16),), records["d"], sub_scales=sub_scales.view(np.int8) - 32)


def _decode_iq3_s(records: Records) -> Blocks:
    plane = _signed_nibbles("IQ3_S", _wide_numbers(records, 1), flat(records["signs"]))
    return Blocks((plane,), records["d"], sub_scales=_odd(_nibbles(records["scales"])))


def _decode_iq3_xxs(records: Records) -> Blocks:
    words = flat(records["words"])
    plane = _signed_nibbles("IQ3_XXS", flat(records["qs"]), _signs_in(words))
    return Blocks((plane,), _part(records["d"], 4), sub_scales=_odd(words >> 28))


def _decode_iq2_s(records: Records) -> Blocks:
    planes = _look_up(_grid("IQ2_S", 2), _wide_numbers(records, 2)), flat(records["signs"])
    return Blocks(planes, _part(records["d"], 8), sub_scales=_odd(_nibbles(records["scales"])))


def _decode_iq2_xs(records: Records) -> Blocks:
    runs = flat(records["qs"])
    planes = _look_up(_grid("IQ2_XS", 2), runs & 511), _with_parity((runs >> 9).astype(np.uint8))
    return Blocks(planes, _part(records["d"], 8), sub_scales=_odd(_nibbles(records["scales"])))


def _decode_iq2_xxs(records: Records) -> Blocks:
    pairs = flat(records["words"])
    numbers, words = np.ascontiguousarray(pairs[:, ::2]).view(np.uint8), pairs[:, 1::2]
    planes = _look_up(_grid("IQ2_XXS", 2), numbers), _signs_in(words)
    return Blocks(planes, _part(records["d"], 8), sub_scales=_odd(words >> 28))


def _decode_iq1_m(records: Records) -> Blocks:
    nibbles, words = _nibbles(records["qh"]), records["scales"]
    numbers = flat(records["qs"]) | (nibbles & 7).astype(np.uint16) << 8
    planes = _look_up(_grid("IQ1_S", 2), numbers), (nibbles >> 3) * np.uint8(255)
    scales = words[..., 0] >> 12
    for index in (1, 2, 3):  # the scale lies in the words' top nibbles
        scales |= words[..., index] >> 12 << 4 * index
    return Blocks(planes, _part(scales.view("<f2"), 8), sub_scales=_odd(_triples(flat(words))))


def _decode_iq1_s(records: Records) -> Blocks:
    """A group's trits move up or down by an eighth. Down is up with the trits and the sub-scale negated."""
    words = flat(records["qh"])
    numbers = flat(records["qs"]) | _triples(words) << 8
    is_down = words >> 15
    codes = _look_up(_grid("IQ1_S", 2), numbers).view("<u8")
    codes = np.where(is_down, 0xAAAA_AAAA_AAAA_AAAA - codes, codes)  # 2 - code, for a whole group
    sub_scales = _odd(words >> 12 & 7) * (1 - 2 * is_down.astype(np.int8))
    return Blocks((codes.view(np.uint8),), _part(records["d"], 8), sub_scales=sub_scales)


@cache
def _grid(name: str, width: int) -> NDArray[np.uint16]:
    """For each entry of a format's grid, the ranks of its values, in `width` bits each."""
    import gguf.quants

    quant = getattr(gguf.quants, name)
    quant.init_grid()
    ranks = np.searchsorted(quant.grid_map, quant.grid.reshape(quant.grid_shape)).astype(np.uint8)
    return squeeze(ranks, width).view("<u2").ravel()


def _look_up(table: NDArray[Any], numbers: NDArray[Any]) -> Bytes:
    return table.take(numbers).view(np.uint8)


def _signed_nibbles(name: str, numbers: NDArray[Any], signs: Bytes) -> Bytes:
    """Codes in order of their levels: 8 + rank, or 7 - rank for a negative weight."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little")
    flips = squeeze(np.where(bits, np.uint8(7), np.uint8(8)), 4).view("<u4")
    return _look_up(_grid(name, 4), numbers) ^ _look_up(flips, signs)


def _wide_numbers(records: Records, width: int) -> NDArray[np.uint16]:
    """Numbers whose low byte is in `qs`, and whose `width` further bits are in `qh`."""
    bits = unpack_codes((np.arange(256, dtype=np.uint8)[:, None],), (width,)).astype("<u2") << 8
    high = bits.take(flat(records["qh"]), axis=0).reshape(len(records), -1)
    numbers: NDArray[np.uint16] = high | flat(records["qs"])
    return numbers


def _signs_in(words: NDArray[np.uint32]) -> Bytes:
    """Each word has four runs of seven signs."""
    runs = words & 0x7F | words << 1 & 0x7F00 | words << 2 & 0x7F_0000 | words << 3 & 0x7F00_0000
    return _with_parity(runs.view(np.uint8))


def _with_parity(signs: Bytes) -> Bytes:
    """The eighth sign is not stored: it makes the count of negative weights even."""
    whole: Bytes = signs | np.bitwise_count(signs) * np.uint8(128)
    return whole


def _nibbles(field: Bytes) -> Bytes:
    pairs = flat(field).astype("<u2")
    nibbles: Bytes = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    return nibbles


def _triples(words: NDArray[np.uint16]) -> NDArray[np.uint16]:
    """The four fields of three bits that each word starts with."""
    return np.stack([words >> shift & 7 for shift in (0, 3, 6, 9)], axis=-1).reshape(len(words), -1)


def _odd(codes: NDArray[Any]) -> NDArray[np.int8]:
    return codes.astype(np.int8) * np.int8(2) + np.int8(1)


def _part(scales: NDArray[np.float16], divisor: int) -> Floats:
    with np.errstate(invalid="ignore"):  # a damaged scale is for `validate` to report
        return scales.astype(np.float32) / np.float32(divisor)


def _layout(levels: tuple[int, ...], group: int) -> Layout:
    bits = len(levels).bit_length() - 1
    return Layout(Coding.NONLINEAR, bits, block=256, group=group, scale_type=Coding.F32, levels=levels)


_SCALE, _SIGNS = ("d", "<f2"), ("signs", "u1", 32)

IQ4_XS = Format(
    "IQ4_XS",
    Layout(Coding.NONLINEAR, 4, block=256, group=32, levels=IQ4_LEVELS),
    np.dtype([_SCALE, ("scales_high", "u1", 2), ("scales", "u1", 4), ("qs", "u1", 128)]),
    _decode_iq4_xs,
)
IQ3_S = Format(
    "IQ3_S",
    Layout(Coding.INTEGER, 4, block=256, group=32, zero=15, step=2),
    np.dtype([_SCALE, ("qs", "u1", 64), ("qh", "u1", 8), _SIGNS, ("scales", "u1", 4)]),
    _decode_iq3_s,
)
IQ3_XXS = Format(
    "IQ3_XXS",
    _layout(_IQ3_XXS_LEVELS, group=32),
    np.dtype([_SCALE, ("qs", "u1", 64), ("words", "<u4", 8)]),
    _decode_iq3_xxs,
)
IQ2_S = Format(
    "IQ2_S",
    _layout(_IQ2_LEVELS, group=16),
    np.dtype([_SCALE, ("qs", "u1", 32), _SIGNS, ("qh", "u1", 8), ("scales", "u1", 8)]),
    _decode_iq2_s,
)
IQ2_XS = Format(
    "IQ2_XS",
    _layout(_IQ2_LEVELS, group=16),
    np.dtype([_SCALE, ("qs", "<u2", 32), ("scales", "u1", 8)]),
    _decode_iq2_xs,
)
IQ2_XXS = Format(
    "IQ2_XXS", _layout(_IQ2_LEVELS, group=32), np.dtype([_SCALE, ("words", "<u4", 16)]), _decode_iq2_xxs
)
IQ1_M = Format(
    "IQ1_M",
    _layout(_IQ1_M_LEVELS, group=16),
    np.dtype([("qs", "u1", 32), ("qh", "u1", 16), ("scales", "<u2", 4)]),
    _decode_iq1_m,
)
IQ1_S = Format(
    "IQ1_S",
    Layout(Coding.INTEGER, 2, block=256, group=32, zero=7, step=8, scale_type=Coding.F32),
    np.dtype([_SCALE, ("qs", "u1", 32), ("qh", "<u2", 8)]),
    _decode_iq1_s,
)
