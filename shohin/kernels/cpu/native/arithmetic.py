"""Elementwise operations and reductions on tiles. Nothing here is reordered or fused by the compiler."""

import math
import operator
from collections.abc import Sequence

from llvmlite import ir

from shohin.kernels.cpu.native.language import (
    FLOAT,
    INT32,
    INT64,
    ISA,
    Builder,
    Function,
    Tile,
    Value,
    broadcast,
    inline,
    intrinsic,
    like,
    number,
    primitive,
    shuffle,
    tile_operator,
)

INFINITY = math.inf
_ROUNDER = 1.5 * 2**23  # adding it pushes the fraction out of a float32
_ROUNDER_BITS = 0x4B400000
_SQRT_HALF_BITS = 0x3F3504F3
_LN2_HIGH = 0.693359375  # few bits, so that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH


def _binary(on_integers: str, on_floats: str) -> Function:
    def emit(builder: Builder, x: Tile, y: Tile) -> Tile:
        return [
            getattr(builder, on_floats if a.type.element == FLOAT else on_integers)(a, b)
            for a, b in broadcast(builder, x, y)
        ]

    return emit


def _compare(builder: Builder, symbol: str, a: Value, b: Value) -> Value:
    return (builder.fcmp_ordered if a.type.element == FLOAT else builder.icmp_signed)(symbol, a, b)


def _comparison(symbol: str) -> Function:
    return lambda builder, x, y: [_compare(builder, symbol, a, b) for a, b in broadcast(builder, x, y)]


for _name, _instructions in {
    "add": ("add", "fadd"),
    "sub": ("sub", "fsub"),
    "mul": ("mul", "fmul"),
    "truediv": ("", "fdiv"),
    "and": ("and_", ""),
    "or": ("or_", ""),
    "xor": ("xor", ""),
    "lshift": ("shl", ""),
    "rshift": ("lshr", ""),  # shifts zeros in
}.items():
    tile_operator(getattr(operator, f"__{_name}__"), _binary(*_instructions))
    tile_operator(getattr(operator, f"__i{_name}__"), _binary(*_instructions))
for _name, _symbol in {"lt": "<", "le": "<=", "eq": "==", "ge": ">=", "gt": ">"}.items():
    tile_operator(getattr(operator, _name), _comparison(_symbol))


@primitive
def zeros(builder: Builder, rows: int, lanes: int) -> Tile:
    return [ir.VectorType(FLOAT, lanes)(None)] * rows


@primitive
def integer_zeros(builder: Builder, rows: int, lanes: int) -> Tile:
    return [ir.VectorType(INT32, lanes)(None)] * rows


@primitive
def lane_numbers(builder: Builder, lanes: int) -> Tile:
    return [ir.VectorType(INT32, lanes)(list(range(lanes)))]


@primitive
def to_floats(builder: Builder, x: Tile) -> Tile:
    return [builder.sitofp(row, like(row, FLOAT)) for row in x]


@primitive
def reinterpret(builder: Builder, x: Tile) -> Tile:
    """The same bits, as floats if they were integers and as integers if they were floats."""
    return [builder.bitcast(row, like(row, INT32 if row.type.element == FLOAT else FLOAT)) for row in x]


@primitive
def fma(builder: Builder, x: Tile, y: Tile, z: Tile) -> Tile:
    """x * y + z."""
    rows = broadcast(builder, x, y, z)
    if ISA.is_minimal:
        return [builder.fadd(builder.fmul(a, b), c) for a, b, c in rows]
    return [intrinsic(builder, "llvm.fma.{}", a.type, a, b, c) for a, b, c in rows]


@primitive
def where(builder: Builder, condition: Tile, x: Tile, y: Tile) -> Tile:
    return [builder.select(*row) for row in broadcast(builder, condition, x, y)]


def _larger(builder: Builder, a: Value, b: Value) -> Value:
    return builder.select(_compare(builder, ">", a, b), a, b)


@primitive
def maximum(builder: Builder, x: Tile, y: Tile) -> Tile:
    """The larger of the two, and y where x is NaN."""
    return [_larger(builder, a, b) for a, b in broadcast(builder, x, y)]


@primitive
def magnitude(builder: Builder, x: Tile) -> Tile:
    return [intrinsic(builder, "llvm.fabs.{}", row.type, row) for row in x]


@primitive
def square_root(builder: Builder, x: Value) -> Value:
    return intrinsic(builder, "llvm.sqrt.f32", FLOAT, number(builder, x, FLOAT))


def _scalar(builder: Builder, row: Value, index: Value) -> Value:
    value = builder.extract_element(row, number(builder, index, INT32))
    return value if value.type == FLOAT else builder.sext(value, INT64)


def _fold(builder: Builder, row: Value, combine: Function) -> Value:
    """Combine a row's lanes as a tree."""
    while (count := row.type.count) > 1:
        parts = next(factor for factor in range(2, count + 1) if count % factor == 0)
        size = count // parts
        row, *others = [shuffle(builder, row, range(i, i + size)) for i in range(0, count, size)]
        for other in others:
            row = combine(row, other)
    return _scalar(builder, row, 0)


@primitive
def total(builder: Builder, x: Tile) -> Value:
    (row,) = x
    return _fold(builder, row, builder.fadd if row.type.element == FLOAT else builder.add)


@primitive
def peak(builder: Builder, x: Tile) -> Value:
    (row,) = x
    return _fold(builder, row, lambda a, b: _larger(builder, a, b))


@primitive
def lane(builder: Builder, x: Tile, index: Value) -> Value:
    (row,) = x
    return _scalar(builder, row, index)


@primitive
def any_lane(builder: Builder, condition: Tile) -> Value:
    (row,) = condition
    return intrinsic(builder, "llvm.vector.reduce.or.{}", row.type.element, row)


@primitive
def transpose_runs(builder: Builder, x: Tile, rows: int, columns: int) -> Tile:
    """Treat each run of rows * columns lanes as a matrix, and transpose it."""
    run = [row * columns + column for column in range(columns) for row in range(rows)]
    order = [start + index for start in range(0, x[0].type.count, len(run)) for index in run]
    return [shuffle(builder, row, order) for row in x]


def permuter(order: Sequence[int]) -> Function:
    """`permute(x)`, in which lane i takes the value of lane order[i]."""
    return primitive(lambda builder, x: [shuffle(builder, row, order) for row in x])


@primitive
def side_by_side(builder: Builder, x: Tile, y: Tile) -> Tile:
    return [shuffle(builder, a, range(2 * a.type.count), b) for a, b in zip(x, y, strict=True)]


@primitive
def repeat(builder: Builder, x: Tile, times: int) -> Tile:
    """Each lane, `times` times over."""
    return [shuffle(builder, row, [i // times for i in range(row.type.count * times)]) for row in x]


@primitive
def swap_lanes(builder: Builder, x: Tile, distance: int) -> Tile:
    """Lane i takes the value of lane i ^ distance."""
    return [shuffle(builder, row, [i ^ distance for i in range(row.type.count)]) for row in x]


@primitive
def reverse_bytes(builder: Builder, x: Tile) -> Tile:
    return [intrinsic(builder, "llvm.bswap.{}", row.type, row) for row in x]


@inline
def nearest(x: Tile) -> Tile:
    """Round floats below 2**22 to integers, halves to even."""
    return reinterpret(x + _ROUNDER) - _ROUNDER_BITS


@inline
def exp(x: Tile) -> Tile:
    """e**x for x <= 0, to about 2e-7, and exactly 0 below -80, which keeps subnormals out of later sums."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    power = shifted - _ROUNDER
    r = fma(power, -_LN2_LOW, fma(power, -_LN2_HIGH, x))
    series = fma(fma(fma(fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6), r, 1 / 2), r, 1.0), r, 1.0)
    return where(x > -80.0, reinterpret(reinterpret(series) + (reinterpret(shifted) << 23)), 0.0)


@inline
def log(x: Tile) -> Tile:
    """The natural logarithm of positive normal floats, accurate near 1 too."""
    power = ((reinterpret(x) + (0x3F800000 - _SQRT_HALF_BITS)) >> 23) - 127
    mantissa = reinterpret(reinterpret(x) - (power << 23))
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = fma(fma(fma(fma(square, 2 / 9, 2 / 7), square, 2 / 5), square, 2 / 3), square, 2.0)
    return fma(to_floats(power), math.log(2), ratio * series)


@inline
def silu(x: Tile) -> Tile:
    decay = exp(0.0 - magnitude(x))
    return where(x < 0.0, x * decay, x) / (decay + 1.0)


@inline
def sigmoid(x: Tile) -> Tile:
    decay = exp(0.0 - magnitude(x))
    return where(x < 0.0, decay, _unless_nan(x, 1.0)) / (decay + 1.0)


@inline
def softplus(x: Tile) -> Tile:
    return where(x < 0.0, 0.0, x) + log(exp(0.0 - magnitude(x)) + 1.0)


@inline
def _unless_nan(x: Tile, value: float) -> Tile:
    return where(x == x, value, x)


@inline
def largest(magnitudes: Tile, least: float) -> float:
    """The greatest, or `least`. Their bits are compared, so that a NaN wins and is not lost."""
    top = peak(maximum(reinterpret(magnitudes), reinterpret(zeros(1, 1) + least)))
    return float(lane(reinterpret(integer_zeros(1, 1) + top), 0))
