"""The tables of lookups.py: building their entries, finding the ones that rows pick, and adding those.

A table serves one byte of a word's four steps. An entry's number has two trits in each nibble, and the
gaps that this leaves take no cache.
"""

from itertools import accumulate
from typing import NamedTuple

from llvmlite import ir

from shohin.kernels.cpu.abi import LOOKUP_ROWS, Address
from shohin.kernels.cpu.native.arithmetic import permuter
from shohin.kernels.cpu.native.blocks import code_reader
from shohin.kernels.cpu.native.language import (
    INT16,
    INT32,
    Builder,
    Function,
    Tile,
    inline,
    not_unrolled,
    opaque,
    primitive,
    shuffle,
)
from shohin.kernels.cpu.native.memory import I16, I32, I64, load, load_apart, peek, store
from shohin.kernels.cpu.native.products import add_halves, byte_multiplier
from shohin.kernels.cpu.tiling import Tiling

_TABLES, _ENTRIES = 8, 138
PART_COLUMNS = 4 * _TABLES
UPPER = 1 << 16
_BOTH_HALVES = UPPER + 1
_BIAS = 512  # keeps both halves of a lane positive, so that 32-bit arithmetic can build an entry


class Places(NamedTuple):
    """In a thread's scratch memory. The rows' results come first, in floats."""

    sums: int
    tables: int
    values: int  # of a block's columns, in the order of the steps
    offsets: int  # of the entries that a strip picks; the next strip's are made meanwhile
    scales: int  # of that strip

    @classmethod
    def of(cls, tiling: Tiling) -> "Places":
        entry, offset_bytes = 2 * tiling.lookup_tokens, 2 * _TABLES * tiling.shape.lanes
        entries = 2 * LOOKUP_ROWS, 2 * LOOKUP_ROWS, _TABLES * _ENTRIES, tiling.block
        return cls(*accumulate([*(count * entry for count in entries), 2 * offset_bytes]))


def sums_start(columns: int) -> int:
    """It cancels the bias of the entries for so many columns."""
    return -_BIAS * columns // 4 % UPPER * _BOTH_HALVES


def _token_order(tokens: int) -> list[int]:
    """The token in each 16 bits of an entry, such that `pair_up` moves none out of its 128 bits."""
    return [place % 8 // 4 * (tokens // 2) + place // 8 * 4 + place % 4 for place in range(tokens)]


@primitive
def pair_up(builder: Builder, lower: Tile, upper: Tile) -> Tile:
    """A lane for each token, in order, with its 16 bits of each of two sums."""
    tokens = 2 * lower[0].type.count
    first, second = (builder.bitcast(each[0], ir.VectorType(INT16, tokens)) for each in (lower, upper))
    order = [_token_order(tokens).index(token) + side for token in range(tokens) for side in (0, tokens)]
    return [builder.bitcast(shuffle(builder, first, order, second), ir.VectorType(INT32, tokens))]


def table_builders(tiling: Tiling) -> tuple[Function, Function]:
    """`transpose(x, stride, scratch)` takes in a block's values, and `build(part, scratch)` makes tables."""
    tokens, steps, places = tiling.lookup_tokens, tiling.block // 4, Places.of(tiling)
    half, entry, in_shares = tokens // 2, 2 * tokens, tiling.activations.in_shares
    in_entry_order = permuter(_token_order(tokens))

    @inline
    def transpose(x: Address, stride: int, scratch: Address) -> None:
        for step in range(not_unrolled(steps)):
            words = in_entry_order(load_apart(I32, x + 4 * step, stride, tokens)) ^ 0x80808080
            for byte in range(4):
                store(I16, scratch + places.values + (4 * step + byte) * entry, words >> 8 * byte & 0xFF)

    @inline
    def read_value(first: Address, step: int) -> Tile:
        return load(I32, first + 4 * step * entry, half) - 0x80 * _BOTH_HALVES

    @inline
    def build(part: int, scratch: Address) -> None:
        for table in range(not_unrolled(_TABLES)):
            word, byte = 2 * part + table // 4, table % 4
            if in_shares:
                word, byte = part % 2 * 4 + table // 2, part // 2 * 2 + table % 2
            x, y = scratch + places.values + (16 * word + byte) * entry, scratch + places.tables
            a, b, c, d = read_value(x, 0), read_value(x, 1), read_value(x, 2), read_value(x, 3)
            for fourth in range(3):
                for third in range(3):
                    for second in range(3):
                        middle = _BIAS * _BOTH_HALVES + d * (fourth - 1) + c * (third - 1) + b * (second - 1)
                        for first in range(3):
                            number = (3 * fourth + third) << 4 | 3 * second + first
                            store(I32, y + (table * _ENTRIES + number) * entry, middle + a * (first - 1))

    return transpose, build


def offset_writer(tiling: Tiling) -> Function:
    """`write(block, part, y)` gives each row four words, each with the 16-bit offsets of two entries."""
    lanes, codes, parts = tiling.shape.lanes, tiling.place("low"), tiling.block // PART_COLUMNS
    fields, read_codes, in_shares = (
        tiling.activations.fields,
        code_reader(tiling),
        tiling.activations.in_shares,
    )
    even, odd = (byte_multiplier(byte, 2 * tiling.lookup_tokens) for byte in range(2))

    @inline
    def write_four(numbers: Tile, y: Address) -> None:
        store(I32, y, even(numbers))
        store(I32, y + 4 * lanes, odd(numbers))

    @inline
    def from_bits(block: Address, part: int, y: Address) -> None:
        for quad in range(2):
            if in_shares:  # the same half of two words, which loads at odd places bring together
                first = block + codes + 4 * lanes * (part % 2 * 4 + 2 * quad) + part // 2 * 2
                bits = load(I32, first, lanes) & 0xFFFF | load(I32, first + 4 * lanes - 2, lanes) & -UPPER
            else:
                bits = load(I32, block + codes + 4 * lanes * (2 * part + quad), lanes)
            write_four(bits - (bits >> 2 & 0x33333333), y + 8 * lanes * quad)

    @inline
    def read_two(block: Address, step: int) -> Tile:
        second = read_codes(block, (step + 1) // fields, (step + 1) % fields)
        return read_codes(block, step // fields, step % fields) + second * 3

    @inline
    def from_base_3(block: Address, part: int, y: Address) -> None:
        for known in range(parts):  # steps share their unpacking only where LLVM knows which they are
            if opaque(part) == known:
                for quad in range(2):
                    step = 8 * known + 4 * quad
                    write_four(read_two(block, step) | read_two(block, step + 2) << 4, y + 8 * lanes * quad)

    return from_base_3 if tiling.base_3 else from_bits


def entry_adder(tiling: Tiling) -> Function:
    """`add(one, other, tables, offsets)` adds to the sums of two rows, whose offsets are read together."""
    lanes, half = tiling.shape.lanes, tiling.lookup_tokens // 2
    table_bytes = _ENTRIES * 2 * tiling.lookup_tokens

    @inline
    def add(one: Tile, other: Tile, tables: Address, offsets: Address) -> tuple[Tile, Tile]:
        for word in range(4):
            first = tables + (word // 2 * 4 + word % 2) * table_bytes
            second, four = first + 2 * table_bytes, peek(I64, offsets + 4 * lanes * word)
            one = add_halves(one, load(I32, first + (four & 0xFFFF), half))
            four = opaque(four >> 16)  # or LLVM would copy it for each shift
            one = add_halves(one, load(I32, second + (four & 0xFFFF), half))
            four = opaque(four >> 16)
            other = add_halves(other, load(I32, first + (four & 0xFFFF), half))
            other = add_halves(other, load(I32, second + (four >> 16), half))
        return one, other

    return add
