"""Byte products: the only arithmetic that differs by instruction set. Each 32-bit lane holds four bytes."""

from collections.abc import Iterable, Sequence
from functools import partial

from llvmlite import ir

from shohin.kernels.cpu.native.language import (
    INT8,
    INT16,
    INT32,
    ISA,
    Builder,
    Function,
    Tile,
    Value,
    broadcast,
    intrinsic,
    primitive,
    shuffle,
)

_AVX512 = "avx512vnni" in ISA.features
_VNNI = _AVX512 or "avxvnni" in ISA.features
REGISTER_LANES = 16 if _AVX512 else 8 if "avx2" in ISA.features else 4

_WORDS = ir.VectorType(INT32, REGISTER_LANES)
_HALVES = ir.VectorType(INT16, 2 * REGISTER_LANES)
_BYTES = ir.VectorType(INT8, 4 * REGISTER_LANES)
_SHUFFLE = {16: "llvm.x86.avx512.pshuf.b.512", 8: "llvm.x86.avx2.pshuf.b", 4: "llvm.aarch64.neon.tbl1.v16i8"}[
    REGISTER_LANES
]


def _registers(builder: Builder, row: Value) -> list[Value]:
    starts = range(0, row.type.count, REGISTER_LANES)
    return [shuffle(builder, row, range(start, start + REGISTER_LANES)) for start in starts]


def _joined(builder: Builder, registers: Iterable[Value]) -> Value:
    parts = [builder.bitcast(register, _WORDS) for register in registers]
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffle(builder, a, range(2 * a.type.count), b) for a, b in pairs]
    return parts[0]


def _per_register(builder: Builder, emit: Function, *operands: Tile) -> Tile:
    """Apply `emit` to each machine register's worth of the operands."""
    return [
        _joined(builder, map(emit, *(_registers(builder, row) for row in rows)))
        for rows in broadcast(builder, *operands)
    ]


def _pair_products(builder: Builder, codes: Value, values: Value) -> Value:
    name = "llvm.x86.avx512.pmaddubs.w.512" if _AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
    return intrinsic(builder, name, _HALVES, codes, values)


def _short_products(builder: Builder, x: Value, y: Value) -> Value:
    operands = builder.bitcast(x, _HALVES), builder.bitcast(y, _HALVES)
    return intrinsic(builder, "llvm.x86.avx2.pmadd.wd", _WORDS, *operands)


def _add_in_turn(builder: Builder, sums: Value, terms: Value) -> Value:
    """Add, behind an empty instruction. LLVM would regroup a chain of sums into a tree, and spill it."""
    result = builder.add(builder.bitcast(sums, terms.type), terms)
    fence = ir.InlineAsm(ir.FunctionType(result.type, [result.type]), "", "=x,0", side_effect=True)
    return builder.call(fence, [result], attrs=["readnone"])


def _dot(builder: Builder, sums: Value, codes: Value, values: Value) -> Value:
    codes, values = builder.bitcast(codes, _BYTES), builder.bitcast(values, _BYTES)
    if _VNNI:
        return intrinsic(
            builder, f"llvm.x86.avx512.vpdpbusd.{32 * REGISTER_LANES}", _WORDS, sums, codes, values
        )
    if ISA.name == "neon":
        return intrinsic(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", _WORDS, sums, codes, values)
    if ISA.name == "avx2":
        pairs = _pair_products(builder, codes, values)
        return _add_in_turn(builder, sums, _short_products(builder, pairs, _HALVES([1] * _HALVES.count)))
    wide = ir.VectorType(INT16, _BYTES.count)
    products = builder.mul(builder.sext(codes, wide), builder.sext(values, wide))
    for byte in range(4):
        sums = builder.add(sums, builder.sext(shuffle(builder, products, range(byte, wide.count, 4)), _WORDS))
    return sums


@primitive
def dot(builder: Builder, sums: Tile, codes: Tile, values: Tile) -> Tile:
    """Add each lane's four products of a code and a signed value. See `Tiling.signed`."""
    return _per_register(builder, partial(_dot, builder), sums, codes, values)


@primitive
def dot_pairs(builder: Builder, sums: Tile, codes: Tile, values: Tile) -> Tile:
    """`dot` into two 16-bit sums a lane. They wrap around, so only their final values must fit."""

    def emit(sums: Value, codes: Value, values: Value) -> Value:
        products = _pair_products(builder, builder.bitcast(codes, _BYTES), builder.bitcast(values, _BYTES))
        return _add_in_turn(builder, sums, products)

    return _per_register(builder, emit, sums, codes, values)


@primitive
def join_pairs(builder: Builder, sums: Tile, factors: Tile) -> Tile:
    """Add each lane's two 16-bit sums, each times its 16-bit factor."""
    return _per_register(builder, partial(_short_products, builder), sums, factors)


@primitive
def dot_shorts(builder: Builder, sums: Tile, codes: Tile, values: Tile) -> Tile:
    """Add each lane's two products of 16-bit numbers."""

    def emit(sums: Value, codes: Value, values: Value) -> Value:
        return _add_in_turn(builder, sums, _short_products(builder, codes, values))

    return _per_register(builder, emit, sums, codes, values)


@primitive
def upper_bytes(builder: Builder, x: Tile) -> Tile:
    """The upper byte of each 16 bits."""
    shift = _HALVES([8] * _HALVES.count)
    return _per_register(builder, lambda part: builder.lshr(builder.bitcast(part, _HALVES), shift), x)


@primitive
def add_entries(builder: Builder, sums: Tile, indices: Tile, tables: Tile) -> Tile:
    """Each byte of `indices` picks a signed byte from its row's 64-byte table; add a lane's four picks."""
    lanes = sums[0].type.count
    repeated = [shuffle(builder, table, [i % REGISTER_LANES for i in range(lanes)]) for table in tables]

    def emit(sums: Value, indices: Value, table: Value) -> Value:
        operands = builder.bitcast(table, _BYTES), builder.bitcast(indices, _BYTES)
        entries = intrinsic(builder, "llvm.x86.avx512.permvar.qi.512", _BYTES, *operands)
        return _dot(builder, sums, _BYTES([1] * _BYTES.count), entries)

    return _per_register(builder, emit, sums, indices, repeated)


@primitive
def add_picks(builder: Builder, sums: Tile, indices: Tile, tables: Tile) -> Tile:
    """On AVX2, each of 32 bytes of `indices` picks an unsigned byte from its row's 16-byte table.

    Widening the picks would cost more than picking them. So one register sums them two to a 16-bit
    lane, carries and all, and a second sums the upper ones alone; `join_picks` sorts them out.
    """

    def add(row: Value, table: Value) -> Value:
        operands = (
            builder.bitcast(x, _BYTES) for x in (shuffle(builder, table, [0, 1, 2, 3] * 2), indices[0])
        )
        picks = intrinsic(builder, "llvm.x86.avx2.pshuf.b", _BYTES, *operands)
        both, upper = _registers(builder, row)
        both = _add_in_turn(builder, both, builder.bitcast(picks, _HALVES))
        # A multiply, since a shift would compete with the shuffle for its execution ports.
        upper = _add_in_turn(builder, upper, _pair_products(builder, picks, _BYTES([0, 1] * 16)))
        return _joined(builder, [both, upper])

    return [add(row, table) for row, table in zip(sums, tables, strict=True)]


@primitive
def join_picks(builder: Builder, sums: Tile) -> Tile:
    """The sum of the picks of each of the 32 bytes, as a signed 16-bit number."""

    def join(row: Value) -> Value:
        both, upper = (builder.bitcast(part, _HALVES) for part in _registers(builder, row))
        lower = builder.sub(both, builder.shl(upper, _HALVES([8] * 16)))
        in_order = shuffle(builder, lower, [i // 2 + 16 * (i % 2) for i in range(32)], upper)
        return builder.sext(in_order, ir.VectorType(INT32, 32))

    return [join(row) for row in sums]


def looker(entries: Sequence[int]) -> Function:
    """`look_up(codes)` replaces each byte by the one of up to 16 `entries` that it numbers."""
    table = _BYTES([*entries, *[0] * (16 - len(entries))] * (REGISTER_LANES // 4))

    @primitive
    def look_up(builder: Builder, codes: Tile) -> Tile:
        def emit(part: Value) -> Value:
            indices = builder.bitcast(part, _BYTES)
            if ISA.name != "portable":
                return intrinsic(builder, _SHUFFLE, _BYTES, table, indices)
            found = _BYTES(None)
            for place in map(INT32, range(_BYTES.count)):
                entry = builder.extract_element(table, builder.extract_element(indices, place))
                found = builder.insert_element(found, entry, place)
            return found

        return _per_register(builder, emit, codes)

    return look_up


def byte_multiplier(byte: int, factor: int) -> Function:
    """`multiply(x)` replaces each 16 bits by `factor` times their lower (0) or upper (1) `byte`."""
    factors = _BYTES([factor * (place % 2 == byte) for place in range(_BYTES.count)])

    @primitive
    def multiply(builder: Builder, x: Tile) -> Tile:
        def emit(part: Value) -> Value:
            if "avx2" in ISA.features:
                return _pair_products(builder, builder.bitcast(part, _BYTES), factors)
            halves = builder.lshr(builder.bitcast(part, _HALVES), _HALVES(8 * byte))
            return builder.mul(builder.and_(halves, _HALVES(0xFF)), _HALVES(factor))

        return _per_register(builder, emit, x)

    return multiply


@primitive
def join_upper_bytes(builder: Builder, first: Tile, second: Tile) -> Tile:
    """Each 16 bits get the upper byte of `first` below the upper byte of `second`."""

    def emit(lower: Value, upper: Value) -> Value:
        lowered = builder.bitcast(builder.lshr(builder.bitcast(lower, _HALVES), _HALVES(8)), _BYTES)
        places = [place + place % 2 * _BYTES.count for place in range(_BYTES.count)]
        return shuffle(builder, lowered, places, builder.bitcast(upper, _BYTES))

    return _per_register(builder, emit, first, second)
