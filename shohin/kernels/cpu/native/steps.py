"""A matmul's smallest unit. A step multiplies a word of codes in each lane by a word of a token's values."""

from typing import NamedTuple

from shohin.kernels.cpu.abi import Address
from shohin.kernels.cpu.native.arithmetic import integer_zeros, to_floats, zeros
from shohin.kernels.cpu.native.blocks import EACH_BYTE, code_reader
from shohin.kernels.cpu.native.language import Function, Tile, inline
from shohin.kernels.cpu.native.memory import I8, load
from shohin.kernels.cpu.native.products import dot, dot_pairs, dot_shorts, join_pairs, upper_bytes
from shohin.kernels.cpu.tiling import Method, Tiling


class Steps(NamedTuple):
    per_word: int  # of the matrix
    read: Function  # (block, word, step of that word) gives the codes
    add: Function  # (sums, codes, the values' address, their stride) gives the new sums


def steps_of(tiling: Tiling) -> Steps:
    fields, read_codes = tiling.activations.fields, code_reader(tiling)
    flip = 0x80 * EACH_BYTE * tiling.signed

    @inline
    def read_bytes(block: Address, word: int, step: int) -> Tile:
        return read_codes(block, word, step) ^ flip

    @inline
    def read_shorts(block: Address, word: int, step: int) -> Tile:
        codes = read_codes(block, word, step >> 1)
        return upper_bytes(codes) if step & 1 else codes & 0x00FF00FF

    if tiling.method is Method.SHORTS:
        return Steps(2 * fields, read_shorts, dot_shorts)
    return Steps(fields, read_bytes, dot_pairs if tiling.method is Method.BYTE_PAIRS else dot)


def weigher(tiling: Tiling) -> tuple[Function, Function]:
    """`read(block, group)` gives the sub-scales; `weigh(sums, them)` turns a group's sums into floats."""
    lanes, place, present = tiling.shape.lanes, tiling.place("sub_scales"), bool(tiling.layout.group)

    @inline
    def read_pairs(block: Address, group: int) -> Tile:
        if not present:
            return integer_zeros(1, lanes) + 0x10001
        scales = load(I8, block + place + group * lanes, lanes)
        return scales & 0xFFFF | scales << 16

    @inline
    def weigh_pairs(sums: Tile, scales: Tile) -> Tile:
        return to_floats(join_pairs(sums, scales))

    @inline
    def read_floats(block: Address, group: int) -> Tile:
        return to_floats(load(I8, block + place + group * lanes, lanes)) if present else zeros(1, lanes) + 1.0

    @inline
    def weigh_floats(sums: Tile, scales: Tile) -> Tile:
        return to_floats(sums) * scales if present else to_floats(sums)

    return (read_pairs, weigh_pairs) if tiling.method is Method.BYTE_PAIRS else (read_floats, weigh_floats)
