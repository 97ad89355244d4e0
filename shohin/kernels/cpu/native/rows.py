"""Kernels whose item is one token: looking it up, and preparing its activations for a matmul."""

from shohin.kernels.cpu.abi import Address, DrawPlan, EmbedArguments, GatherArguments, PrepareArguments, Token
from shohin.kernels.cpu.native.arithmetic import (
    fma,
    lane,
    lane_numbers,
    magnitude,
    nearest,
    peak,
    square_root,
    swap_lanes,
    to_floats,
    total,
    transpose_runs,
    zeros,
)
from shohin.kernels.cpu.native.blocks import code_reader, factor_reader
from shohin.kernels.cpu.native.language import Function, Tile, inline
from shohin.kernels.cpu.native.memory import (
    F32,
    I8,
    I32,
    load,
    load_rows,
    poke,
    record,
    row_at,
    store,
    store_rows,
)
from shohin.kernels.cpu.tiling import FACTOR_BYTES, Activations, Tiling
from shohin.kernels.layers import COLUMN_MULTIPLE
from shohin.kernels.weights import FLOAT_TYPES

_SMALLEST_PEAK = 1e-30  # keeps the inverse of a scale finite


def make_embed(tiling: Tiling) -> Function:
    """Reads the tiled table that a tied head multiplies by, so that it is held only once."""
    lanes, block_size, block_bytes = tiling.shape.lanes, tiling.block, tiling.record.itemsize
    group_size = tiling.group
    read_scales, read_offsets = factor_reader(tiling, "scales"), factor_reader(tiling, "offsets")
    write_levels = (_float_levels if tiling.layout.coding in FLOAT_TYPES else _integer_levels)(tiling)

    def embed(address: Address, item: int, thread: int) -> None:
        arguments = record(EmbedArguments, address, 0)
        token = record(Token, arguments.tokens, item).id
        row = token % lanes
        for index in range(arguments.columns // block_size):
            block = row_at(arguments.strips, token // lanes) + index * block_bytes
            y = row_at(arguments.y, item) + 4 * index * block_size
            write_levels(block, row, y)
            for group in range(block_size // group_size):
                scale, offset = lane(read_scales(block, group), row), lane(read_offsets(block, group), row)
                store(F32, y, load(F32, y, group_size) * scale + offset)
                y += 4 * group_size

    return embed


def _float_levels(tiling: Tiling) -> Function:
    lanes, block_size, codes = tiling.shape.lanes, tiling.block, tiling.place("low")
    kind, size = tiling.layout.coding.value, tiling.layout.bits // 8

    @inline
    def write(block: Address, row: int, y: Address) -> None:
        for column in range(block_size):
            store(F32, y + 4 * column, load(kind, block + codes + (column * lanes + row) * size, 1))

    return write


def _integer_levels(tiling: Tiling) -> Function:
    fields, step, zero = 8 // tiling.layout.planes[0], tiling.layout.step, tiling.zero
    words, run = tiling.block // (4 * fields), 4 * fields
    read_codes = code_reader(tiling)

    @inline
    def write(block: Address, row: int, y: Address) -> None:
        for word in range(words):
            for field in range(fields):
                codes = lane(read_codes(block, word, field), row) >> lane_numbers(4) * 8 & 0xFF
                store(F32, y + 16 * field, to_floats(codes * step - zero))
            store(F32, y, transpose_runs(load(F32, y, run), fields, 4))
            y += 4 * run

    return write


def make_gather() -> Function:
    def gather(address: Address, item: int, thread: int) -> None:
        arguments = record(GatherArguments, address, 0)
        x, y = row_at(arguments.x, record(DrawPlan, arguments.draws, item).row), row_at(arguments.y, item)
        for offset in range(0, 4 * arguments.columns, 4 * COLUMN_MULTIPLE):
            store(F32, y + offset, load(F32, x + offset, COLUMN_MULTIPLE))

    return gather


def make_prepare(form: Activations) -> Function:
    """Applies the norm, if there is one, and writes the token in the form that the matmul wants."""
    size = form.group or COLUMN_MULTIPLE
    group_bytes = form.value_bytes(size)
    write = _write_tables(form) if form.tables else _write_bytes(form) if form.group else _write_floats

    def prepare(address: Address, item: int, thread: int) -> None:
        arguments = record(PrepareArguments, address, 0)
        x, y, groups = row_at(arguments.x, item), row_at(arguments.y, item), arguments.columns // size
        inverse = _inverse_rms(x, arguments.columns, arguments.epsilon) if arguments.gain else 1.0
        for group in range(groups):
            values = load(F32, x + 4 * size * group, size)
            if arguments.gain:
                values = values * inverse * load(F32, arguments.gain + 4 * size * group, size)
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


def _write_bytes(form: Activations) -> Function:
    fields, zero = form.fields, form.zero

    @inline
    def write(values: Tile, y: Address, factors: Address) -> None:
        largest = max(peak(magnitude(values)), _SMALLEST_PEAK)
        codes = nearest(values * (127 / largest))
        store(I8, y, transpose_runs(codes, 4, fields))
        scale, code_sum = largest * (1 / 127), total(codes)
        poke(F32, factors, scale)
        poke(I32, factors + 4, -zero * code_sum)
        poke(F32, factors + 8, scale * code_sum)

    return write


def _write_tables(form: Activations) -> Function:
    """A sum of four is rounded once where four values are rounded each, which is as accurate."""
    size = form.group

    @inline
    def write(values: Tile, y: Address, factors: Address) -> None:
        pairs = magnitude(values) + swap_lanes(magnitude(values), 1)
        largest = max(peak(pairs + swap_lanes(pairs, 2)), _SMALLEST_PEAK)
        poke(F32, factors, largest * (1 / 127))
        store(F32, y, values * (127 / largest))  # four floats take the room of the table that replaces them
        for word in range(y, y + 4 * size, 128):
            tables = _table(word), _table(word + 16)
            store_rows(I8, word, 16, tables[0])
            store_rows(I8, word + 64, 16, tables[1])

    return write


@inline
def _table(first: Address) -> Tile:
    """For one nibble of each of a word's four bytes, the 16 signed sums of its four values."""
    sums = zeros(4, 16)
    for bit in range(4):
        signs = to_floats((lane_numbers(16) >> bit & 1) * 2 - 1)
        sums = fma(signs, load_rows(F32, first + 4 * bit, 32, 4, 1), sums)
    return nearest(sums)
