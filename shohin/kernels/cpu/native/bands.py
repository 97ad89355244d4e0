"""The eager operations that take a row at a time. An item is a band of rows.

A row's last tile may overhang it, into the spare columns of a tensor or the padding of a vector.
"""

from typing import Any

from shohin.kernels.cpu.abi import (
    BAND_ROWS,
    GELU_TERMS,
    MOMENT_ROWS,
    ROW_LANES,
    Address,
    GeluArguments,
    ModulateArguments,
    MomentArguments,
    RotateArguments,
    ScaleArguments,
    TakeArguments,
)
from shohin.kernels.cpu.native.arithmetic import (
    fma,
    lane_numbers,
    sigmoid,
    silu,
    square_root,
    total,
    where,
    zeros,
)
from shohin.kernels.cpu.native.language import Function, Tile, inline
from shohin.kernels.cpu.native.memory import F32, I32, load, peek, record, row_at, store

_TILE_BYTES = 4 * ROW_LANES


def _for_each_row(kind: Any, work: Function) -> Function:
    def run(address: Address, item: int, thread: int) -> None:
        arguments = record(kind, address, 0)
        for row in range(item * BAND_ROWS, min((item + 1) * BAND_ROWS, arguments.row_count)):
            work(arguments, row)

    return run


@inline
def _tile(address: Address) -> Tile:
    return load(F32, address, ROW_LANES)


def make_take() -> Function:
    @inline
    def take(arguments: TakeArguments, row: int) -> None:
        size = 4 * arguments.columns
        for piece in range(arguments.pieces):  # each overwrites the overhang of the last
            pick = peek(I32, arguments.picks + 4 * (row * arguments.pieces + piece))
            x, y = row_at(arguments.x, pick), row_at(arguments.y, row) + piece * size
            for offset in range(0, size, _TILE_BYTES):
                store(F32, y + offset, _tile(x + offset) if pick >= 0 else zeros(1, ROW_LANES))

    return _for_each_row(TakeArguments, take)


def make_scale() -> Function:
    @inline
    def scale(arguments: ScaleArguments, row: int) -> None:
        x, bias, y = row_at(arguments.x, row), row_at(arguments.bias, row), row_at(arguments.y, row)
        for offset in range(0, 4 * arguments.columns, _TILE_BYTES):
            result = fma(_tile(x + offset), _tile(arguments.gain + offset), _tile(bias + offset))
            store(F32, y + offset, silu(result) if arguments.silu else result)

    return _for_each_row(ScaleArguments, scale)


def make_gelu() -> Function:
    @inline
    def gelu(arguments: GeluArguments, row: int) -> None:
        start = row_at(arguments.x, row)
        for place in range(start, start + 4 * arguments.columns, _TILE_BYTES):
            x = _tile(place)
            factor = zeros(1, ROW_LANES) + load(F32, arguments.coefficients, 1)
            for term in range(1, GELU_TERMS):
                factor = fma(factor, x * x, load(F32, arguments.coefficients + 4 * term, 1))
            store(F32, place, x * sigmoid(x * factor))

    return _for_each_row(GeluArguments, gelu)


@inline
def _means(x: Address, columns: int, centre: float) -> tuple[float, float]:
    """The means of x - centre and of its square."""
    sums, squares = zeros(1, ROW_LANES), zeros(1, ROW_LANES)
    for column in range(0, columns, ROW_LANES):
        values = where(lane_numbers(ROW_LANES) < columns - column, _tile(x + 4 * column) - centre, 0.0)
        sums, squares = sums + values, fma(values, values, squares)
    return total(sums) / columns, total(squares) / columns


def make_modulate() -> Function:
    @inline
    def modulate(arguments: ModulateArguments, row: int) -> None:
        x, y = row_at(arguments.x, row), row_at(arguments.y, row)
        mean = _means(x, arguments.columns, 0.0)[0]
        inverse = 1 / square_root(_means(x, arguments.columns, mean)[1] + arguments.epsilon)
        for offset in range(0, 4 * arguments.columns, _TILE_BYTES):
            standard = (_tile(x + offset) - mean) * inverse
            store(
                F32, y + offset, fma(standard, _tile(arguments.gain + offset), _tile(arguments.bias + offset))
            )

    return _for_each_row(ModulateArguments, modulate)


def make_rotate() -> Function:
    @inline
    def rotate(arguments: RotateArguments, row: int) -> None:
        half, table = 2 * arguments.head_size, row_at(arguments.table, row)  # in bytes
        for head in range(arguments.heads):
            x = row_at(arguments.x, row) + 2 * half * head
            inverse = 1.0
            if arguments.epsilon >= 0:  # or else there is no norm
                inverse = 1 / square_root(_means(x, arguments.head_size, 0.0)[1] + arguments.epsilon)
            for offset in range(0, half, _TILE_BYTES):
                low = _tile(x + offset) * inverse * _tile(arguments.gain + offset)
                high = _tile(x + half + offset) * inverse * _tile(arguments.gain + half + offset)
                cos, sin = _tile(table + offset), _tile(table + half + offset)
                store(F32, x + offset, low * cos - high * sin)
                store(F32, x + half + offset, high * cos + low * sin)

    return _for_each_row(RotateArguments, rotate)


def make_moments() -> Function:
    """The mean and the spread of each column over a band, added to zeroed rows."""

    def moments(address: Address, item: int, thread: int) -> None:
        arguments = record(MomentArguments, address, 0)
        first, end = item * MOMENT_ROWS, min((item + 1) * MOMENT_ROWS, arguments.row_count)
        means, squares = row_at(arguments.means, item), row_at(arguments.squares, item)
        size = 4 * arguments.columns
        for row in range(first, end):
            x = row_at(arguments.x, row)
            for offset in range(0, size, _TILE_BYTES):
                store(F32, means + offset, _tile(means + offset) + _tile(x + offset))
        for offset in range(0, size, _TILE_BYTES):
            mean, sums = _tile(means + offset) / (end - first), zeros(1, ROW_LANES)
            for row in range(first, end):
                distance = _tile(row_at(arguments.x, row) + offset) - mean
                sums = fma(distance, distance, sums)
            store(F32, means + offset, mean)
            store(F32, squares + offset, sums)

    return moments
