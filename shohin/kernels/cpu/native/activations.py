"""Preparing the input of a matmul. An item is one piece of one token."""

from shohin.kernels.cpu.abi import PREPARED_COLUMNS, Address, PrepareArguments
from shohin.kernels.cpu.native.arithmetic import (
    fma,
    lane,
    lane_numbers,
    largest,
    magnitude,
    nearest,
    permuter,
    reverse_bytes,
    side_by_side,
    square_root,
    swap_lanes,
    to_floats,
    total,
    transpose_runs,
    where,
    zeros,
)
from shohin.kernels.cpu.native.blocks import EACH_BYTE
from shohin.kernels.cpu.native.hadamard import transformer
from shohin.kernels.cpu.native.language import Function, Tile, inline
from shohin.kernels.cpu.native.memory import (
    F32,
    I8,
    I16,
    I32,
    I64,
    load,
    peek,
    poke,
    prefetch,
    prefetch_to_write,
    record,
    row_at,
    stack_bytes,
    store,
)
from shohin.kernels.cpu.native.triples import write_tables
from shohin.kernels.cpu.tiling import (
    CACHE_LINE,
    FACTOR_BYTES,
    NARROW_UNIT,
    SMALLEST_PEAK,
    TABLE_BIAS,
    Activations,
    Method,
)
from shohin.kernels.layers import COLUMN_MULTIPLE

_MOST_UNITS = 32766
_TWICE_THE_BIAS = 2 * TABLE_BIAS * EACH_BYTE % 2**32  # in each byte, with its carry in the next
_UPWARDS = 0.501  # added before rounding, so that no multiple is 0 or too small


def make_prepare(form: Activations, rotated_block: int) -> Function:
    """Applies the norm and the rotation, where there are any, and writes the form that the matmul wants."""
    size, group_bytes = form.group, form.value_bytes(form.group)
    write, halved_from = _writer(form), form.halved_from
    write_halved = _table_writer(form, halved=True) if halved_from else write
    run = max(size, rotated_block, COLUMN_MULTIPLE)  # all are powers of two
    piece_columns = max(run, PREPARED_COLUMNS)
    piece_groups = piece_columns // size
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
        token, piece = divmod(item, -(-arguments.columns // piece_columns))
        x, y, groups = row_at(arguments.x, token), row_at(arguments.y, token), arguments.columns // size
        first, end = piece * piece_groups, min((piece + 1) * piece_groups, groups)
        halved = 0 < halved_from <= peek(I64, arguments.counter)
        spacing = group_bytes // 2 if halved else group_bytes
        for line in range(x + 4 * size * first, x + 4 * size * end, CACHE_LINE):
            prefetch(line)
        for line in range(y + spacing * first, y + spacing * end, CACHE_LINE):
            prefetch_to_write(line)
        inverse = _inverse_rms(x, arguments.columns, arguments.epsilon) if arguments.gain else 1.0
        rotated = stack_bytes(run_bytes)
        for group in range(first, end):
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
            factors = y + groups * group_bytes + group * FACTOR_BYTES
            if halved:
                write_halved(values, y + group * spacing, factors)
            else:
                write(values, y + group * spacing, factors)

    return prepare


def _writer(form: Activations) -> Function:
    if form.method in (Method.TABLES, Method.NARROW_TABLES):
        return _table_writer(form, halved=False)
    if form.method is Method.TRIPLES:
        return write_tables
    return _write_floats if form.method is Method.FLOATS else _integer_writer(form)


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
    def write_codes(scaled: Tile, y: Address, factors: Address) -> int:
        codes = in_step_order(nearest(scaled))
        store(kind, y, transpose_runs(codes, 2, split))  # shorts meet a step's even bytes, then its odd ones
        code_sum = total(codes)
        start = -zero * code_sum
        if in_pairs:  # the lower sum gets the first two bytes of each step
            lower = -zero * total(where(lane_numbers(size) & 2 == 0, codes, 0))
            start = start - lower << 16 | lower & 0xFFFF
        poke(I32, factors + 4, start)
        return int(code_sum)

    @inline
    def write(values: Tile, y: Address, factors: Address) -> None:
        peak = largest(magnitude(values), SMALLEST_PEAK)
        scale, code_sum = peak * (1 / top), write_codes(values * (top / peak), y, factors)
        poke(F32, factors, scale)
        poke(F32, factors + 8, scale * code_sum)

    @inline
    def write_shares(values: Tile, y: Address, factors: Address) -> None:
        """Each share's scale is a 15-bit multiple of one unit."""
        is_lower = lane_numbers(size) & 8 == 0  # the columns of a word's first two bytes
        lower = largest(where(is_lower, magnitude(values), 0.0), SMALLEST_PEAK)
        upper = largest(where(is_lower, 0.0, magnitude(values)), SMALLEST_PEAK)
        peaks = where(lane_numbers(2) == 0, lower, zeros(1, 2) + upper)
        unit = largest(peaks, 0.0) * (1 / _MOST_UNITS)
        multiples = nearest(peaks / unit + _UPWARDS)
        inverses = top / (to_floats(multiples) * unit)
        write_codes(
            values * where(is_lower, lane(inverses, 0), zeros(1, size) + lane(inverses, 1)), y, factors
        )
        poke(F32, factors, unit * (1 / top))
        store(I16, factors + 8, multiples)

    return write_shares if form.in_shares else write


def _table_writer(form: Activations, *, halved: bool) -> Function:
    """A sum of four is rounded once where four values are rounded each, which is as accurate.

    The upper half of a table adds its fourth value, and is all that signs.py needs. The lower mirrors it.
    """
    wide = form.method is Method.TABLES
    # A wide table serves the same nibble of a word's four bytes, and two halves that of two bytes.
    order = (0, 2, 4, 6, 1, 3, 5, 7) if wide else (0, 2, 1, 3, 4, 6, 5, 7) if halved else range(8)
    first, second, third, fourth = (
        permuter([4 * at + bit for at in order for _ in range(2)]) for bit in range(4)
    )
    in_tables = permuter([2 * table + word for table in range(8) for word in (17, 16, 0, 1)])
    size, flip, unit = form.group, 0x80808080 if wide else 0, 1 if wide else NARROW_UNIT
    group_bytes = 4 * size

    @inline
    def eight_halves(values: Tile) -> Tile:
        """A lane is a word of four entries, which differ in the signs of their first two values."""
        shared = fma(to_floats((lane_numbers(16) & 1) * 2 - 1), third(values), fourth(values))
        both, between = first(values) + second(values), first(values) - second(values)
        words = nearest(shared - both) + (nearest(shared + between) << 8) + TABLE_BIAS * EACH_BYTE
        return words + (nearest(shared - between) << 16) + (nearest(shared + both) << 24)

    @inline
    def write(values: Tile, y: Address, factors: Address) -> None:
        pairs = magnitude(values) + swap_lanes(magnitude(values), 1)
        peak, scaled = largest(pairs + swap_lanes(pairs, 2), SMALLEST_PEAK), stack_bytes(group_bytes)
        poke(F32, factors, peak * (1 / (127 * unit)))
        store(F32, scaled, values * (127 / peak))
        for offset in range(0, group_bytes, 128):
            halves = eight_halves(load(F32, scaled + offset, 32))
            if halved:
                store(I32, y + offset // 2, halves)
            else:
                mirrored = reverse_bytes(_TWICE_THE_BIAS - halves)
                store(I32, y + offset, in_tables(side_by_side(halves, mirrored)) ^ flip)

    return write
