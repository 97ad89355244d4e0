"""Byte products: the only arithmetic that differs by instruction set. Each 32-bit lane holds four bytes."""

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
from shohin.kernels.weights import NONLINEAR_LEVELS

_AVX512 = "avx512vnni" in ISA.features
_VNNI = _AVX512 or "avxvnni" in ISA.features
REGISTER_LANES = 16 if _AVX512 else 8 if "avx2" in ISA.features else 4
HAS_PAIR_SUMS = ISA.name == "avx2"

_WORDS = ir.VectorType(INT32, REGISTER_LANES)
_HALVES = ir.VectorType(INT16, 2 * REGISTER_LANES)
_BYTES = ir.VectorType(INT8, 4 * REGISTER_LANES)


def _per_register(builder: Builder, emit: Function, *operands: Tile) -> Tile:
    """Apply `emit` to each machine register's worth of the operands."""

    def apply(rows: tuple[Value, ...]) -> Value:
        spans = [range(i, i + REGISTER_LANES) for i in range(0, rows[0].type.count, REGISTER_LANES)]
        parts = [builder.bitcast(emit(*(shuffle(builder, row, s) for row in rows)), _WORDS) for s in spans]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [shuffle(builder, a, range(2 * a.type.count), b) for a, b in pairs]
        return parts[0]

    return [apply(rows) for rows in broadcast(builder, *operands)]


def _pair_products(builder: Builder, codes: Value, values: Value) -> Value:
    return intrinsic(builder, "llvm.x86.avx2.pmadd.ub.sw", _HALVES, codes, values)


def _sum_pairs(builder: Builder, pairs: Value) -> Value:
    return intrinsic(builder, "llvm.x86.avx2.pmadd.wd", _WORDS, pairs, _HALVES([1] * _HALVES.count))


def _dot(builder: Builder, sums: Value, codes: Value, values: Value, signed: bool) -> Value:
    codes, values = builder.bitcast(codes, _BYTES), builder.bitcast(values, _BYTES)
    if _VNNI:
        return intrinsic(
            builder, f"llvm.x86.avx512.vpdpbusd.{32 * REGISTER_LANES}", _WORDS, sums, codes, values
        )
    if ISA.name == "neon":
        return intrinsic(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", _WORDS, sums, codes, values)
    if ISA.name == "avx2":
        if signed:  # the instruction wants one side unsigned, so the signs move across
            codes, values = [
                intrinsic(builder, "llvm.x86.avx2.psign.b", _BYTES, x, codes) for x in (codes, values)
            ]
        return builder.add(sums, _sum_pairs(builder, _pair_products(builder, codes, values)))
    wide = ir.VectorType(INT16, _BYTES.count)
    products = builder.mul(builder.sext(codes, wide), builder.sext(values, wide))
    for byte in range(4):
        sums = builder.add(sums, builder.sext(shuffle(builder, products, range(byte, wide.count, 4)), _WORDS))
    return sums


@primitive
def dot(builder: Builder, sums: Tile, codes: Tile, values: Tile, signed: bool) -> Tile:
    """Add each lane's four products of a code and a signed value. See `Tiling.signed`."""
    return _per_register(builder, lambda *parts: _dot(builder, *parts, signed=signed), sums, codes, values)


@primitive
def dot_pairs(builder: Builder, sums: Tile, codes: Tile, values: Tile, signed: bool) -> Tile:
    """`dot` for AVX2 into two 16-bit sums a lane, a third cheaper while those cannot overflow."""

    def emit(sums: Value, codes: Value, values: Value) -> Value:
        products = _pair_products(builder, builder.bitcast(codes, _BYTES), builder.bitcast(values, _BYTES))
        return builder.add(builder.bitcast(sums, _HALVES), products)

    return _per_register(builder, emit, sums, codes, values)


@primitive
def join_pairs(builder: Builder, sums: Tile) -> Tile:
    return _per_register(builder, lambda part: _sum_pairs(builder, builder.bitcast(part, _HALVES)), sums)


@primitive
def add_entries(builder: Builder, sums: Tile, indices: Tile, tables: Tile) -> Tile:
    """Each byte of `indices` picks a signed byte from its row's 64-byte table; add a lane's four picks."""
    lanes = sums[0].type.count
    repeated = [shuffle(builder, table, [i % REGISTER_LANES for i in range(lanes)]) for table in tables]

    def emit(sums: Value, indices: Value, table: Value) -> Value:
        operands = builder.bitcast(table, _BYTES), builder.bitcast(indices, _BYTES)
        entries = intrinsic(builder, "llvm.x86.avx512.permvar.qi.512", _BYTES, *operands)
        return _dot(builder, sums, _BYTES([1] * _BYTES.count), entries, signed=False)

    return _per_register(builder, emit, sums, indices, repeated)


@primitive
def nonlinear_levels(builder: Builder, codes: Tile) -> Tile:
    """Replace each 4-bit code by its level plus 128."""
    table = _BYTES([level + 128 for level in NONLINEAR_LEVELS] * (REGISTER_LANES // 4))
    name = {16: "llvm.x86.avx512.pshuf.b.512", 8: "llvm.x86.avx2.pshuf.b", 4: "llvm.aarch64.neon.tbl1.v16i8"}

    def emit(part: Value) -> Value:
        indices = builder.bitcast(part, _BYTES)
        if ISA.name != "portable":
            return intrinsic(builder, name[REGISTER_LANES], _BYTES, table, indices)
        levels = _BYTES(None)
        for place in map(INT32, range(_BYTES.count)):
            level = builder.extract_element(table, builder.extract_element(indices, place))
            levels = builder.insert_element(levels, level, place)
        return levels

    return _per_register(builder, emit, codes)
