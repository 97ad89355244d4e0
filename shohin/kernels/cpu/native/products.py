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
    like,
    pointer,
    primitive,
    shuffle,
)
from shohin.kernels.cpu.native.memory import places
from shohin.kernels.cpu.tiling import TABLE_BIAS

REGISTER_LANES = ISA.register_lanes

_WORDS = ir.VectorType(INT32, REGISTER_LANES)
_HALVES = ir.VectorType(INT16, 2 * REGISTER_LANES)
_BYTES = ir.VectorType(INT8, 4 * REGISTER_LANES)
_SHUFFLE, _PAIR_PRODUCTS, SHORT_PRODUCTS = (
    ("wasm.shuffle", "wasm.pair_products", "wasm.short_products")  # see ../webassembly.py
    if ISA.is_wasm
    else {
        16: ("llvm.x86.avx512.pshuf.b.512", "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
        8: ("llvm.x86.avx2.pshuf.b", "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
        4: ("llvm.aarch64.neon.tbl1.v16i8", "", ""),
    }[REGISTER_LANES]
)


def registers(builder: Builder, row: Value) -> list[Value]:
    starts = range(0, row.type.count, REGISTER_LANES)
    return [shuffle(builder, row, range(start, start + REGISTER_LANES)) for start in starts]


def joined(builder: Builder, pieces: Iterable[Value]) -> Value:
    parts = [builder.bitcast(piece, _WORDS) for piece in pieces]
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffle(builder, a, range(2 * a.type.count), b) for a, b in pairs]
    return parts[0]


def _per_register(builder: Builder, emit: Function, *operands: Tile) -> Tile:
    """Apply `emit` to each machine register's worth of the operands."""
    return [
        joined(builder, map(emit, *(registers(builder, row) for row in rows)))
        for rows in broadcast(builder, *operands)
    ]


def _pair_products(builder: Builder, codes: Value, values: Value) -> Value:
    operands = builder.bitcast(codes, _BYTES), builder.bitcast(values, _BYTES)
    return intrinsic(builder, _PAIR_PRODUCTS, _HALVES, *operands)


def _short_products(builder: Builder, x: Value, y: Value) -> Value:
    operands = builder.bitcast(x, _HALVES), builder.bitcast(y, _HALVES)
    return intrinsic(builder, SHORT_PRODUCTS, _WORDS, *operands)


def in_turn(builder: Builder, *values: Value) -> list[Value]:
    """The values, behind an empty instruction that LLVM keeps in order and cannot see through."""
    if ISA.name == "portable":
        return list(values)
    if ISA.is_wasm:
        fenced = (intrinsic(builder, "wasm.fence", _WORDS, builder.bitcast(each, _WORDS)) for each in values)
        return [builder.bitcast(new, old.type) for new, old in zip(fenced, values, strict=True)]
    kinds, register = [value.type for value in values], "=w" if ISA.is_arm else "=v"
    constraints = ",".join([register] * len(values) + [str(place) for place in range(len(values))])
    signature = ir.FunctionType(ir.LiteralStructType(kinds) if values[1:] else kinds[0], kinds)
    result = builder.call(
        ir.InlineAsm(signature, "", constraints, side_effect=True), values, attrs=["readnone"]
    )
    return [builder.extract_value(result, place) for place in range(len(values))] if values[1:] else [result]


def add_in_turn(builder: Builder, sums: Sequence[Value], terms: Sequence[Value]) -> list[Value]:
    """Add a row's registers. Left to itself, LLVM would regroup a chain of sums into a tree, and spill it.

    Zen 3 shares out its ports a tenth better if all of a row's products come before its additions.
    """
    pairs = zip(sums, in_turn(builder, *terms) if ISA.is_x86 and terms[1:] else terms, strict=True)
    return in_turn(builder, *(builder.add(builder.bitcast(a, b.type), b) for a, b in pairs))


def _stepper(make_term: Function | None) -> Function:
    """`add(sums, codes, values, stride)` multiplies by a word of each token's values.

    Each word is loaded just before it is used, or the tile's would take up registers.
    """

    @primitive
    def add(builder: Builder, sums: Tile, codes: Tile, values: Value, stride: Value) -> Tile:
        parts = registers(builder, codes[0])

        def add_row(row: Value, address: Value) -> Value:
            word = builder.load(pointer(builder, address, ir.VectorType(INT32, 1)), align=1)
            before, word = registers(builder, row), shuffle(builder, word, [0] * REGISTER_LANES)
            if make_term is None:
                return joined(
                    builder, (_dot(builder, *each, word) for each in zip(before, parts, strict=True))
                )
            return joined(
                builder, add_in_turn(builder, before, [make_term(builder, part, word) for part in parts])
            )

        return list(map(add_row, sums, places(builder, values, stride, len(sums))))

    return add


def _word_products(builder: Builder, codes: Value, values: Value) -> Value:
    return _short_products(builder, _pair_products(builder, codes, values), _HALVES(1))


def _dot(builder: Builder, sums: Value, codes: Value, values: Value) -> Value:
    codes, values = builder.bitcast(codes, _BYTES), builder.bitcast(values, _BYTES)
    if ISA.has_vnni:
        return intrinsic(
            builder, f"llvm.x86.avx512.vpdpbusd.{32 * REGISTER_LANES}", _WORDS, sums, codes, values
        )
    if ISA.is_arm:
        return intrinsic(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", _WORDS, sums, codes, values)
    wide = ir.VectorType(INT16, _BYTES.count)
    products = builder.mul(builder.sext(codes, wide), builder.sext(values, wide))
    for byte in range(4):
        sums = builder.add(sums, builder.sext(shuffle(builder, products, range(byte, wide.count, 4)), _WORDS))
    return sums


dot = _stepper(_word_products if ISA.adds_in_pairs else None)  # four bytes' products; see `Tiling.signed`
dot_pairs = _stepper(
    _pair_products
)  # into two 16-bit sums, which wrap around: only their last values must fit
dot_shorts = _stepper(_short_products)  # two products of 16-bit numbers


@primitive
def settled(builder: Builder, x: Tile) -> Tile:
    """The same floats, computed by now. LLVM would put that off, and hold on to their operands."""
    rows = (builder.bitcast(row, like(row, INT32)) for row in x)
    fenced = (
        joined(builder, (in_turn(builder, part)[0] for part in registers(builder, row))) for row in rows
    )
    return [builder.bitcast(row, x[0].type) for row in fenced]


@primitive
def join_pairs(builder: Builder, sums: Tile, factors: Tile) -> Tile:
    """Add each lane's two 16-bit sums, each times its 16-bit factor."""
    return _per_register(builder, partial(_short_products, builder), sums, factors)


@primitive
def upper_bytes(builder: Builder, x: Tile) -> Tile:
    """The upper byte of each 16 bits."""
    shift = _HALVES([8] * _HALVES.count)
    return _per_register(builder, lambda part: builder.lshr(builder.bitcast(part, _HALVES), shift), x)


def _wide_picks(builder: Builder, table: Value, indices: Value) -> Value:
    operands = builder.bitcast(table, _BYTES), builder.bitcast(indices, _BYTES)
    return intrinsic(builder, "llvm.x86.avx512.permvar.qi.512", _BYTES, *operands)


@primitive
def add_signed_entries(builder: Builder, sums: Tile, indices: Tile, signs: Tile, table: Value) -> Tile:
    """Each byte of `indices` picks one of 64 unsigned bytes. Add a lane's four picks, times `signs`."""
    entries = builder.load(pointer(builder, table, _BYTES), align=1)

    def emit(sums: Value, indices: Value, signs: Value) -> Value:
        return _dot(builder, sums, _wide_picks(builder, entries, indices), signs)

    return _per_register(builder, emit, sums, indices, signs)


@primitive
def add_entries(builder: Builder, sums: Tile, indices: Tile, tables: Tile) -> Tile:
    """Each byte of `indices` picks a signed byte from its row's 64-byte table; add a lane's four picks."""
    lanes = sums[0].type.count
    repeated = [shuffle(builder, table, [i % REGISTER_LANES for i in range(lanes)]) for table in tables]

    def emit(sums: Value, indices: Value, table: Value) -> Value:
        return _dot(builder, sums, _BYTES([1] * _BYTES.count), _wide_picks(builder, table, indices))

    return _per_register(builder, emit, sums, indices, repeated)


def _table_at(builder: Builder, address: Value) -> Value:
    table = builder.load(pointer(builder, address, ir.VectorType(INT8, 16)), align=1)
    return shuffle(builder, table, list(range(16)) * (REGISTER_LANES // 4))


def _picks(builder: Builder, table: Value, indices: Value) -> Value:
    return intrinsic(builder, _SHUFFLE, _BYTES, table, builder.bitcast(indices, _BYTES))


@primitive
def add_picks(builder: Builder, sums: Tile, bits: Tile, tables: Value, stride: Value) -> Tile:
    """The two nibbles of each byte of `bits` pick unsigned bytes from a token's two 16-byte tables.

    Widening the picks would cost more than picking them. So the first half of a row sums them two to 16
    bits, carries and all, and the second sums the upper ones alone. `part_picks` sorts them out.
    """
    in_bytes = [builder.bitcast(part, _BYTES) for part in registers(builder, bits[0])]
    nibbles = (
        [builder.and_(part, _BYTES(15)) for part in in_bytes],
        [builder.lshr(part, _BYTES(4)) for part in in_bytes],
    )

    def upper(picks: Value) -> Value:
        if ISA.is_x86:  # a shift would compete with the shuffle for its execution ports
            return _pair_products(builder, picks, _BYTES([0, 1] * _HALVES.count))
        return builder.lshr(picks, _HALVES(8))

    def add_row(row: Value, first: Value) -> Value:
        parts = registers(builder, row)
        for indices, address in zip(nibbles, places(builder, first, 16, 2), strict=True):
            table = _table_at(builder, address)
            picks = [builder.bitcast(_picks(builder, table, part), _HALVES) for part in indices]
            terms = zip(parts, [*picks, *map(upper, picks)], strict=True)
            parts = [add_in_turn(builder, [part], [term])[0] for part, term in terms]
        return joined(builder, parts)

    return list(map(add_row, sums, places(builder, tables, stride, len(sums))))


@primitive
def part_picks(builder: Builder, sums: Tile) -> Tile:
    """The sums of every word's first bytes, then of its second, and so on, each in a lane's upper half."""

    def part(row: Value) -> Value:
        words = row.type.count // 2
        halves = builder.bitcast(row, ir.VectorType(INT16, 4 * words))
        both, upper = (shuffle(builder, halves, range(start, start + 2 * words)) for start in (0, 2 * words))
        lower = builder.sub(both, builder.shl(upper, upper.type(8)))
        pairs = builder.bitcast(shuffle(builder, lower, range(4 * words), upper), row.type)
        first, second = builder.shl(pairs, pairs.type(16)), builder.and_(pairs, pairs.type(-(1 << 16)))
        return shuffle(builder, first, range(4 * words), second)

    return list(map(part, sums))


@primitive
def pair_bytes(builder: Builder, first: Tile, second: Tile) -> Tile:
    """16 bits for each byte of `first` and the same of `second`: the even bytes, and then the odd ones."""
    count = 4 * first[0].type.count
    lower, upper = (builder.bitcast(each[0], ir.VectorType(INT8, count)) for each in (first, second))
    order = [place + side for place in (*range(0, count, 2), *range(1, count, 2)) for side in (0, count)]
    return [builder.bitcast(shuffle(builder, lower, order, upper), ir.VectorType(INT32, count // 2))]


@primitive
def add_bytes(builder: Builder, x: Tile, y: Tile) -> Tile:
    return _per_register(
        builder, lambda *pair: builder.add(*(builder.bitcast(p, _BYTES) for p in pair)), x, y
    )


@primitive
def add_signed_picks(
    builder: Builder, sums: Tile, indices: Tile, signs: Tile, tables: Value, stride: Value
) -> Tile:
    """Each byte of `indices` picks one of a token's 16 unsigned bytes. Add them in pairs, times `signs`."""
    parts = list(zip(registers(builder, indices[0]), registers(builder, signs[0]), strict=True))

    def add_row(row: Value, address: Value) -> Value:
        table = _table_at(builder, address)
        terms = [_pair_products(builder, _picks(builder, table, index), sign) for index, sign in parts]
        return joined(builder, add_in_turn(builder, registers(builder, row), terms))

    return list(map(add_row, sums, places(builder, tables, stride, len(sums))))


@primitive
def cancel_bias(builder: Builder, signs: Tile) -> Tile:
    """Where sums of signed picks or entries start, given the sums of all the signs that they will get."""
    products = partial(_dot, builder, _WORDS(None)) if ISA.has_vbmi else partial(_pair_products, builder)
    return _per_register(builder, lambda part: builder.neg(products(_BYTES(TABLE_BIAS), part)), signs)


@primitive
def add_halves(builder: Builder, sums: Tile, x: Tile) -> Tile:
    """Add each 16 bits of one row."""
    terms = [builder.bitcast(part, _HALVES) for part in registers(builder, x[0])]
    return [joined(builder, add_in_turn(builder, registers(builder, sums[0]), terms))]


@primitive
def add_quarters(builder: Builder, sums: Tile, fourfold: Tile) -> Tile:
    """Add a quarter of each of `fourfold`'s sums, which are as `dot` or `dot_pairs` makes them."""
    kind = _HALVES if ISA.adds_in_pairs else _WORDS

    def emit(sums: Value, fourfold: Value) -> Value:
        return builder.add(
            builder.bitcast(sums, kind), builder.ashr(builder.bitcast(fourfold, kind), kind(2))
        )

    return _per_register(builder, emit, sums, fourfold)


@primitive
def dot_squares(builder: Builder, squares: Tile, first: Tile, second: Tile, values: Tile) -> Tile:
    """Two steps of `dot` at once, on Arm's i8mm. Each four lanes are a square: two tokens by two rows.

    So `squares` has a row for each two tokens, and `values` a row of two words for each token.
    """
    count = first[0].type.count
    codes = [shuffle(builder, first[0], [i // 2 + count * (i % 2) for i in range(2 * count)], second[0])]
    pairs = zip(values[::2], values[1::2], strict=True)
    tokens = [shuffle(builder, a, [i % 4 for i in range(2 * count)], b) for a, b in pairs]

    def emit(sums: Value, *operands: Value) -> Value:
        in_bytes = (builder.bitcast(operand, _BYTES) for operand in operands)
        return intrinsic(builder, "llvm.aarch64.neon.smmla.v4i32.v16i8", _WORDS, sums, *in_bytes)

    return _per_register(builder, emit, squares, tokens, codes)


@primitive
def part_squares(builder: Builder, squares: Tile) -> Tile:
    """From `dot_squares` to a row for each token."""
    lanes = range(squares[0].type.count // 2)
    orders = [[row // 2 * 4 + 2 * token + row % 2 for row in lanes] for token in range(2)]
    return [shuffle(builder, pair, order) for pair in squares for order in orders]


def looker(entries: Sequence[int]) -> Function:
    """`look_up(codes)` replaces each byte by the one of up to 16 `entries` that it numbers.

    With VBMI there may be 64, and then a byte's top two bits do not count.
    """
    padded = [*entries, *[0] * (16 - len(entries))]
    table, pick = _BYTES(padded * (_BYTES.count // len(padded))), _wide_picks if padded[16:] else _picks

    @primitive
    def look_up(builder: Builder, codes: Tile) -> Tile:
        def emit(part: Value) -> Value:
            if ISA.name != "portable":
                return pick(builder, table, part)
            indices, found = builder.bitcast(part, _BYTES), _BYTES(None)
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
            if ISA.is_x86:
                return _pair_products(builder, part, factors)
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
