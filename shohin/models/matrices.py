"""Cutting and reordering matrices as they are read. They stay packed, and nothing is lost."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shohin.errors import ModelError
from shohin.kernels.formats import FORMATS
from shohin.kernels.rotation import Rotation
from shohin.kernels.weights import Blocks, Bytes, Floats, Weight, dequantize

Order = NDArray[np.intp]


def split_rows(source: Weight, *counts: int) -> list[Weight]:
    def cut(first: int, count: int) -> Weight:
        return replace(source, rows=count, read=lambda start, stop: source.read(first + start, first + stop))

    return [cut(sum(counts[:index]), count) for index, count in enumerate(counts)]


def split_columns(source: Weight, *counts: int) -> list[Weight]:
    block = source.layout.block or 1
    if any(count % block for count in counts):
        raise ModelError(f"a matrix in blocks of {block} cannot be cut into widths of {counts}")

    def cut(first: int, count: int) -> Weight:
        def part(items: int) -> slice:
            return slice(first * items // source.columns, (first + count) * items // source.columns)

        def read(start: int, stop: int) -> Blocks:
            blocks = source.read(start, stop)
            factors = (None if array is None else array[:, part(array.shape[1])] for array in blocks[1:])
            return Blocks(tuple(plane[:, part(plane.shape[1])] for plane in blocks.planes), *factors)

        whole = source.rotation
        rotation = whole and Rotation(whole.block, whole.signs[first : first + count])
        return replace(source, columns=count, read=read, rotation=rotation)

    return [cut(sum(counts[:index]), count) for index, count in enumerate(counts)]


def take_rows(source: Weight, order: Order) -> Weight:
    """The matrix whose row i is row order[i] of `source`."""

    def read(start: int, stop: int) -> Blocks:
        rows, places = np.unique(order[start:stop], return_inverse=True)
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
        planes, *factors = zip(*(source.read(int(run[0]), int(run[-1]) + 1) for run in runs), strict=True)
        return Blocks(
            tuple(np.concatenate(parts)[places] for parts in zip(*planes, strict=True)),
            *(None if parts[0] is None else np.concatenate(parts)[places] for parts in factors),
        )

    return replace(source, read=read)


def take_columns(source: Weight, order: Order) -> Weight:
    """The same for columns. They share scales with their neighbours, so these alone become floats."""

    def read_rows(start: int, stop: int) -> Bytes:
        return dequantize(source.layout, source.read(start, stop)).take(order, axis=1).view(np.uint8)

    return FORMATS["F32"].weight(source.rows, source.columns, read_rows)


def spread_rows(source: Weight, places: Order, rows: int) -> Weight:
    """A matrix of zeros, but for the rows of `source` at these rising `places`."""
    if rows == source.rows:
        return source

    def read(start: int, stop: int) -> Blocks:
        first, end = np.searchsorted(places, [start, stop]).tolist()

        def spread(part: NDArray[Any]) -> NDArray[Any]:
            zeros = np.zeros((stop - start, part.shape[1]), part.dtype)
            zeros[places[first:end] - start] = part[: end - first]
            return zeros

        planes, *factors = source.read(first, end) if first < end else source.read(0, 1)
        return Blocks(
            tuple(map(spread, planes)), *(None if part is None else spread(part) for part in factors)
        )

    return replace(source, rows=rows, read=read)


def spread_columns(source: Weight, places: Order, columns: int) -> Weight:
    """The same for columns. That breaks up blocks, so a quantized matrix becomes one of 16-bit floats."""
    if columns == source.columns:
        return source
    form = FORMATS["F16" if source.layout.block else source.layout.coding.name]

    def read_rows(start: int, stop: int) -> Bytes:
        values = np.zeros((stop - start, columns), np.float32)
        values[:, places] = dequantize(source.layout, source.read(start, stop))
        return form.encode(values)

    return form.weight(source.rows, columns, read_rows)


def transposing(tables: int, height: int, width: int, cell: int = 1) -> Order:
    """The order that reads tables, stored row by row with `cell` items to an entry, column by column."""
    return np.arange(tables * height * width * cell).reshape(-1, height, width, cell).swapaxes(1, 2).ravel()


def pairs_to_halves(source: Weight, head_size: int) -> Weight:
    """Queries or keys whose rope turns adjacent pairs, reordered for a rope that turns a head's halves."""
    return take_rows(source, transposing(source.rows // head_size, head_size // 2, 2))


def vector_pairs_to_halves(values: Floats, head_size: int) -> Floats:
    return values.reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel()
