"""Cutting and reordering matrices as they are read. They stay packed, and nothing is lost."""

from dataclasses import replace

import numpy as np

from shohin.errors import ModelError
from shohin.kernels.weights import Blocks, Floats, Weight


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

        return replace(source, columns=count, read=read)

    return [cut(sum(counts[:index]), count) for index, count in enumerate(counts)]


def pairs_to_halves(source: Weight, head_size: int) -> Weight:
    """Queries or keys whose rope turns adjacent pairs, reordered for a rope that turns a head's halves."""

    def read(start: int, stop: int) -> Blocks:
        first, last = start - start % head_size, stop + -stop % head_size
        order = np.arange(last - first).reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel()
        rows = order[start - first : stop - first]
        blocks = source.read(first, last)
        factors = (None if array is None else array[rows] for array in blocks[1:])
        return Blocks(tuple(plane[rows] for plane in blocks.planes), *factors)

    return replace(source, read=read)


def vector_pairs_to_halves(values: Floats, head_size: int) -> Floats:
    return values.reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel()
