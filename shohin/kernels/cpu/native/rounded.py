"""The kernels of cpu/rounded.py. Their sums are exact, so no result depends on its batch."""

from shohin.kernels.cpu.abi import (
    BAND_ROWS,
    ROUNDED_LENGTH,
    SHORTEST_LENGTH,
    Address,
    RoundArguments,
    RoundedProductArguments,
)
from shohin.kernels.cpu.native.arithmetic import (
    fma,
    integer_zeros,
    nearest,
    square_root,
    to_floats,
    total,
    zeros,
)
from shohin.kernels.cpu.native.finish import finisher
from shohin.kernels.cpu.native.language import Function, Tile, inline
from shohin.kernels.cpu.native.memory import (
    F32,
    I16,
    I32,
    I64,
    load,
    load_rows,
    peek,
    poke,
    prefetch,
    record,
    row_at,
    store,
)
from shohin.kernels.cpu.native.shorts import add_products
from shohin.kernels.layers import COLUMN_MULTIPLE

_RUN = 8  # pairs of columns to a turn of the loop


def make_round() -> Function:
    """An item is a band of rows."""

    @inline
    def gained(arguments: RoundArguments, values: Tile, column: int) -> Tile:
        return values * load(F32, arguments.gain + 4 * column, COLUMN_MULTIPLE) if arguments.gain else values

    def round_(address: Address, item: int, thread: int) -> None:
        arguments = record(RoundArguments, address, 0)
        columns = arguments.columns
        for row in range(item * BAND_ROWS, min((item + 1) * BAND_ROWS, peek(I64, arguments.counter))):
            x, y = row_at(arguments.x, row), row_at(arguments.y, row)
            squares, gained_squares = zeros(1, COLUMN_MULTIPLE), zeros(1, COLUMN_MULTIPLE)
            for column in range(0, columns, COLUMN_MULTIPLE):
                values = load(F32, x + 4 * column, COLUMN_MULTIPLE)
                squares, values = fma(values, values, squares), gained(arguments, values, column)
                gained_squares = fma(values, values, gained_squares)
            scale = (square_root(total(gained_squares)) + SHORTEST_LENGTH) / ROUNDED_LENGTH
            for column in range(0, columns, COLUMN_MULTIPLE):
                values = gained(arguments, load(F32, x + 4 * column, COLUMN_MULTIPLE), column)
                store(I16, y + 2 * column, nearest(values * (1 / scale)))
            if arguments.gain:
                scale /= square_root(total(squares) / columns + arguments.epsilon)
            poke(F32, y + 2 * columns, scale)

    return round_


def make_multiply(lanes: int, height: int) -> Function:
    """An item is one strip times one batch. A tile's spare rows fall into the buffers' padding."""
    finish = finisher(height, lanes)

    def multiply(address: Address, item: int, thread: int) -> None:
        arguments = record(RoundedProductArguments, address, 0)
        index, first = item % arguments.strip_count, item // arguments.strip_count * arguments.batch
        strip, stride = row_at(arguments.strips, index), arguments.x.stride
        for token in range(first, min(first + arguments.batch, peek(I64, arguments.counter)), height):
            x, sums = row_at(arguments.x, token), integer_zeros(height, lanes)
            y = row_at(arguments.y, token) + 4 * lanes * index
            for row in range(height):
                prefetch(y + row * arguments.y.stride)
            for start in range(0, 2 * arguments.columns, 4 * _RUN):
                for pair in range(_RUN):
                    offset = start + 4 * pair
                    codes = load(I32, strip + lanes * offset, lanes)
                    sums = add_products(sums, codes, load_rows(I32, x + offset, stride, height, 1))
            scaled = to_floats(sums) * load_rows(F32, x + 2 * arguments.columns, stride, height, 1)
            scales = load(F32, arguments.scales + 4 * lanes * index, lanes)
            result = fma(scaled, scales, load(F32, arguments.bias + 4 * lanes * index, lanes))
            finish(arguments.finish, result, y, arguments.y.stride)

    return multiply
