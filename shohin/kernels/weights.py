"""The one shape that every file format is decoded into, and from which each back end tiles its own.

A row is cut into blocks, and each block into groups. Weight j of block b and group g is

    scales[b] * sub_scales[g] * level(code[j]) + offsets[b] * sub_offsets[g]

where a part that the layout lacks drops out. Decoding into this shape loses nothing.
"""

import importlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shohin.kernels import trits
from shohin.kernels.rotation import Rotation

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

_WEIGHTS_PER_READ = 1 << 22  # bounds the scratch memory of loading


class Coding(StrEnum):
    """How a code, or a scale, turns into a number."""

    INTEGER = "integer"  # step * code - zero
    NONLINEAR = "nonlinear"  # levels[code]
    TRITS = "trits"  # as INTEGER, but five codes to a byte: see trits.py
    E4M3 = "e4m3"
    E5M2 = "e5m2"
    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"


class _FloatTypes(Mapping[Coding, np.dtype[Any]]):
    """Imports ml_dtypes only when one of its types is wanted, since that takes most of a second."""

    _NUMPY: ClassVar = {Coding.F16: "float16", Coding.F32: "float32"}
    _EXTENDED: ClassVar = {Coding.E4M3: "float8_e4m3fn", Coding.E5M2: "float8_e5m2", Coding.BF16: "bfloat16"}

    def __getitem__(self, coding: Coding) -> np.dtype[Any]:
        if coding in self._NUMPY:
            return np.dtype(self._NUMPY[coding])
        name = self._EXTENDED[coding]
        dtype: np.dtype[Any] = np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
        return dtype

    def __contains__(self, coding: object) -> bool:
        return coding in self._NUMPY or coding in self._EXTENDED

    def __iter__(self) -> Iterator[Coding]:
        return iter(self._NUMPY | self._EXTENDED)

    def __len__(self) -> int:
        return len(self._NUMPY) + len(self._EXTENDED)


FLOAT_TYPES = _FloatTypes()


@dataclass(frozen=True)
class Layout:
    """All that a kernel needs to know of a format. Formats with equal layouts share their kernels."""

    coding: Coding
    bits: int
    block: int = 0  # weights to a scale; 0 for plain floats, which have none
    group: int = 0  # weights to a sub-scale; 0 without sub-scales
    zero: int = 0
    step: int = 1
    has_offsets: bool = False
    scale_type: Coding = Coding.F16  # of scales and offsets
    levels: tuple[int, ...] = ()  # an int8 for each NONLINEAR code

    @property
    def planes(self) -> tuple[int, ...]:
        """The widths of the bit planes, lowest bits first. Each width divides a byte or is whole bytes."""
        return {3: (2, 1), 5: (4, 1), 6: (4, 2)}.get(self.bits, (self.bits,))


class Blocks(NamedTuple):
    """Some rows of a matrix. The arrays may be strided views."""

    planes: tuple[Bytes, ...]  # each (rows, columns * width / 8), in column order, low bits first
    scales: NDArray[Any] | None = None  # (rows, columns / block)
    offsets: NDArray[Any] | None = None
    sub_scales: NDArray[np.int8] | None = None  # (rows, columns / group)
    sub_offsets: NDArray[np.int8] | None = None  # present with both offsets and sub-scales


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix that is read on demand, so that loading never holds a model twice.

    With a `rotation`, the stored rows are rotated ones, and so must be whatever they multiply.
    """

    layout: Layout
    rows: int
    columns: int
    read: Callable[[int, int], Blocks]  # rows from start up to stop
    rotation: Rotation | None = None

    @property
    def nbytes(self) -> int:
        """The size of its codes, scales and offsets."""
        blocks = self.read(0, 1)
        return self.rows * sum(array.nbytes for array in (*blocks.planes, *blocks[1:]) if array is not None)

    def pieces(self, multiple: int = 1) -> Iterator[tuple[int, Blocks]]:
        """Yield (first row, blocks) over the matrix; each first row is a multiple of `multiple`."""
        stride = max(1, _WEIGHTS_PER_READ // (self.columns * multiple)) * multiple
        for start in range(0, self.rows, stride):
            yield start, self.read(start, min(start + stride, self.rows))

    def to_floats(self) -> Floats:
        stored = dequantize(self.layout, self.read(0, self.rows))
        return self.rotation.undo(stored) if self.rotation else stored

    def in_bit_planes(self) -> "Weight":
        """The same matrix with its trits in two bits each, for a back end that has no kernel for them."""
        if self.layout.coding is not Coding.TRITS:
            return self

        def read(start: int, stop: int) -> Blocks:
            blocks = self.read(start, stop)
            return blocks._replace(planes=pack_codes(trits.unpack(blocks.planes[0]), (2,)))

        return replace(self, layout=replace(self.layout, coding=Coding.INTEGER), read=read)


def unpack_codes(planes: tuple[Bytes, ...], widths: tuple[int, ...]) -> Bytes:
    """Merge bit planes into one byte for each code."""
    parts, position = [], 0
    for plane, width in zip(planes, widths, strict=True):
        fields = plane[..., None] >> np.arange(0, 8, width, dtype=np.uint8) & np.uint8(2**width - 1)
        parts.append(fields.reshape(len(plane), -1) << np.uint8(position))
        position += width
    codes: Bytes = np.bitwise_or.reduce(parts)
    return codes


def pack_codes(codes: Bytes, widths: tuple[int, ...]) -> tuple[Bytes, ...]:
    """Split codes of shape (rows, columns) into bit planes."""
    planes, position = [], 0
    for width in widths:
        fields = codes >> np.uint8(position) & np.uint8(2**width - 1)
        per_byte = 8 // width
        plane = fields[:, ::per_byte].copy()
        for index in range(1, per_byte):
            plane |= fields[:, index::per_byte] << np.uint8(index * width)
        planes.append(plane)
        position += width
    return tuple(planes)


def dequantize(layout: Layout, blocks: Blocks) -> Floats:
    levels = _levels(layout, blocks.planes)
    if blocks.scales is None:
        return levels
    columns = levels.shape[1]
    weights = levels * _spread(blocks.scales, blocks.sub_scales, columns)
    if blocks.offsets is not None:
        weights += _spread(blocks.offsets, blocks.sub_offsets, columns)
    return weights


def _levels(layout: Layout, planes: tuple[Bytes, ...]) -> Floats:
    if layout.coding in FLOAT_TYPES:
        return np.ascontiguousarray(planes[0]).view(FLOAT_TYPES[layout.coding]).astype(np.float32)
    codes = trits.unpack(planes[0]) if layout.coding is Coding.TRITS else unpack_codes(planes, layout.planes)
    if layout.coding is Coding.NONLINEAR:
        return np.array(layout.levels, np.float32)[codes]
    return codes.astype(np.float32) * np.float32(layout.step) - np.float32(layout.zero)


def _spread(per_block: NDArray[Any], per_group: NDArray[np.int8] | None, columns: int) -> Floats:
    factors = per_block.astype(np.float32)
    if per_group is not None:
        factors = factors.repeat(per_group.shape[1] // factors.shape[1], axis=1) * per_group
    return factors.repeat(columns // factors.shape[1], axis=1)
