"""Signed 16-bit integers, two to a 32-bit lane."""

from llvmlite import ir

from shohin.kernels.cpu.native.language import (
    INT16,
    INT32,
    ISA,
    Builder,
    Tile,
    Value,
    broadcast,
    intrinsic,
    like,
    number,
    primitive,
    shuffle,
)
from shohin.kernels.cpu.native.products import (
    REGISTER_LANES,
    SHORT_PRODUCTS,
    add_in_turn,
    in_turn,
    joined,
    registers,
)

_WORDS = ir.VectorType(INT32, REGISTER_LANES)
Row = list[Value]  # as machine registers


def _halves(builder: Builder, row: Value) -> Value:
    return builder.bitcast(row, ir.VectorType(INT16, 2 * row.type.count))


@primitive
def unpack(builder: Builder, words: Tile, bits: int, index: Value) -> Tile:
    """Replace each 16 bits by the signed code of `bits` bits that stands `index` codes up in them."""
    halves = _halves(builder, words[0])
    above = builder.sub(INT16(16 - bits), builder.mul(number(builder, index, INT16), INT16(bits)))
    [(_, shifts)] = broadcast(builder, [halves], above)
    codes = builder.ashr(builder.shl(halves, shifts), halves.type(16 - bits))
    return [builder.bitcast(codes, words[0].type)]


def _add_with_vnni(builder: Builder, sums: Row, codes: Row, factors: Value) -> Row:
    """No sum is large enough to saturate, but LLVM would split the plain instruction in two."""
    name = f"llvm.x86.avx512.vpdpwssds.{32 * REGISTER_LANES}"
    return [intrinsic(builder, name, _WORDS, *each, factors) for each in zip(sums, codes, strict=True)]


def _add_in_pairs(builder: Builder, sums: Row, codes: Row, factors: Value) -> Row:
    terms = [intrinsic(builder, SHORT_PRODUCTS, _WORDS, part, factors) for part in codes]
    return add_in_turn(builder, sums, terms)


def _add_on_arm(builder: Builder, sums: Row, codes: Row, factors: Value) -> Row:
    """It multiplies four codes by one factor, so the pairs are parted first: once, for all of the rows."""
    (words,) = in_turn(builder, builder.bitcast(factors, _WORDS))  # or LLVM loads their halves apart
    factors, sums = _halves(builder, words), list(sums)
    for half in range(2):
        factor = shuffle(builder, factors, [half] * 4)
        for index in range(len(sums)):
            parted = shuffle(builder, codes[index & ~1], range(half, 16, 2), codes[index | 1])
            four = shuffle(builder, parted, range(index % 2 * 4, index % 2 * 4 + 4))
            terms = intrinsic(builder, "llvm.aarch64.neon.smull.v4i32", _WORDS, four, factor)
            (sums[index],) = add_in_turn(builder, [sums[index]], [terms])
    return sums


def _add_anywhere(builder: Builder, sums: Row, codes: Row, factors: Value) -> Row:
    def add(sums: Value, codes: Value) -> Value:
        terms = builder.mul(*(builder.sext(each, like(each, INT32)) for each in (codes, factors)))
        return builder.add(
            sums, builder.add(*(shuffle(builder, terms, range(half, 8, 2)) for half in (0, 1)))
        )

    return list(map(add, sums, codes))


@primitive
def add_products(builder: Builder, sums: Tile, codes: Tile, factors: Tile) -> Tile:
    """To each lane, add the products of its two codes and its row's two factors. No sum may overflow."""
    if ISA.has_vnni or ISA.adds_in_pairs:
        add = _add_with_vnni if ISA.has_vnni else _add_in_pairs
    else:
        add = _add_on_arm if ISA.is_arm else _add_anywhere
    parts = [_halves(builder, part) for part in registers(builder, codes[0])]
    pairs = (_halves(builder, shuffle(builder, pair, [0] * REGISTER_LANES)) for pair in factors)
    rows = zip(sums, pairs, strict=True)
    return [joined(builder, add(builder, registers(builder, row), parts, pair)) for row, pair in rows]
