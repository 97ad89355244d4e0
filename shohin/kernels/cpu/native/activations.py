"""Preparing the input of a matmul. An item is one token."""

from shohin.kernels.cpu.abi import Address, PrepareArguments
from shohin.kernels.cpu.native.arithmetic import (
    fma,
    lane_numbers,
    largest,
    magnitude,
    nearest,
    permuter,
    square_root,
    swap_lanes,
    to_floats,
    total,
    transpose_runs,
    where,
    zeros,
)
from shohin.kernels.cpu.native.hadamard import transformer
from shohin.kernels.cpu.native.language import Function, Tile, inline
from shohin.kernels.cpu.native.memory import (
    F32,
    I8,
    I16,
    I32,
    load,
    load_rows,
    poke,
    record,
    row_at,
    stack_bytes,
    store,
    store_rows,
)
from shohin.kernels.cpu.tiling import FACTOR_BYTES, TABLE_BIAS, Activations, Method
from shohin.kernels.layers import COLUMN_MULTIPLE

_SMALLEST_PEAK = 1e-30  # keeps the inverse of a scale finite


def make_prepare(form: Activations, rotated_block: int) -> Function:
    """Applies the norm and the rotation, where there are any, and writes the form that the matmul wants."""
    size, group_bytes = form.group, form.value_bytes(form.group)
    in_tables = form.method in (Method.TABLES, Method.NARROW_TABLES)
    write = (
        _write_floats
        if form.method is Method.FLOATS
        else (_table_writer if in_tables else _integer_writer)(form)
    )
    run = max(size, rotated_block, COLUMN_MULTIPLE)  # all are powers of two
    run_bytes, transform = 4 * run, transformer(rotated_block or 1)

    @inline
    def normalised(arguments: PrepareArguments, x: Address, inverse: float, group: int) -> Tile:
        values = load(F32, x + 4 * size * group, size)
        return (
            values * inverse * load(F32, arguments.gain + 4 * size * group, size)
            if arguments.gain
            else values
        )

    def prepare(address: Address, item: int, thread: int) -> None:
        arguments = record(PrepareArguments, address, 0)
        x, y, groups = row_at(arguments.x, item), row_at(arguments.y, item), arguments.columns // size
        inverse = _inverse_rms(x, arguments.columns, arguments.epsilon) if arguments.gain else 1.0
        rotated = stack_bytes(run_bytes)
        for group in range(groups):
            place = size * group % run
            if rotated_block and not place:
                for index in range(run // size):
                    signs = load(F32, arguments.signs + 4 * size * (group + index), size)
                    store(
                        F32,
                        rotated + 4 * size * index,
                        normalised(arguments, x, inverse, group + index) * signs,
                    )
                transform(rotated, run)
            values = (
                load(F32, rotated + 4 * place, size)
                if rotated_block
                else normalised(arguments, x, inverse, group)
            )
            write(values, y + group * group_bytes, y + groups * group_bytes + group * FACTOR_BYTES)

    return prepare


@inline
def _inverse_rms(x: Address, columns: int, epsilon: float) -> float:
    squares = zeros(1, COLUMN_MULTIPLE)
    for offset in range(0, 4 * columns, 4 * COLUMN_MULTIPLE):
        values = load(F32, x + offset, COLUMN_MULTIPLE)
        squares = fma(values, values, squares)
    return 1 / float(square_root(total(squares) / columns + epsilon))


@inline
def _write_floats(values: Tile, y: Address, factors: Address) -> None:
    store(F32, y, values)


def _integer_writer(form: Activations) -> Function:
    size, zero, in_pairs = form.group, form.zero, form.method is Method.BYTE_PAIRS
    kind, top, split = (I16, 32767, 2) if form.method is Method.SHORTS else (I8, 127, 1)
    in_step_order = permuter(form.columns)

    @inline
    def write(values: Tile, y: Address, factors: Address) -> None:
        peak = largest(magnitude(values), _SMALLEST_PEAK)
        codes = in_step_order(nearest(values * (top / peak)))
        store(kind, y, transpose_runs(codes, 2, split))  # shorts meet a step's even bytes, then its odd ones
        scale, code_sum = peak * (1 / top), total(codes)
        start = -zero * code_sum
        if in_pairs:  # the lower sum gets the first two bytes of each step
            lower = -zero * total(where(lane_numbers(size) & 2 == 0, codes, 0))
            start = start - lower << 16 | lower & 0xFFFF
        poke(F32, factors, scale)
        poke(I32, factors + 4, start)
        poke(F32, factors + 8, scale * code_sum)

    return write


def _table_writer(form: Activations) -> Function:
    """A sum of four is rounded once where four values are rounded each, which is as accurate."""
    size = form.group
    # A wide table serves the same nibble of a word's four bytes; narrow tables follow the columns.
    apart, second, bias = (32, 16, 0) if form.method is Method.TABLES else (16, 64, TABLE_BIAS)

    @inline
    def four_tables(first: Address) -> Tile:
        sums = zeros(4, 16) + bias
        for bit in range(4):
            signs = to_floats((lane_numbers(16) >> bit & 1) * 2 - 1)
            sums = fma(signs, load_rows(F32, first + 4 * bit, apart, 4, 1), sums)
        return nearest(sums)

    @inline
    def write(values: Tile, y: Address, factors: Address) -> None:
        pairs = magnitude(values) + swap_lanes(magnitude(values), 1)
        peak = largest(pairs + swap_lanes(pairs, 2), _SMALLEST_PEAK)
        poke(F32, factors, peak * (1 / 127))
        store(F32, y, values * (127 / peak))  # four floats take the room of the table that replaces them
        for word in range(y, y + 4 * size, 128):
            tables = four_tables(word), four_tables(word + second)
            store_rows(I8, word, 16, tables[0])
            store_rows(I8, word + 64, 16, tables[1])

    return write
