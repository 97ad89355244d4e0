"""The ternary matmul with VBMI: 512 products in six instructions, of which only three multiply.

A group is two words of a row. In each byte, the lower three trits pick one of the sums of their columns, and
the top trits of both words make a pair that does the same. Flipping three trits negates their sum, so 13
entries and a sign are enough, and one shuffle serves the tables of a lane's four bytes. Parting a group into
indices and signs costs more than a token, so those stay in registers while the tokens sweep past.
"""

from typing import NamedTuple

from shohin.kernels.cpu.abi import Address
from shohin.kernels.cpu.native.arithmetic import (
    fma,
    integer_zeros,
    lane_numbers,
    largest,
    magnitude,
    nearest,
    permuter,
    to_floats,
    where,
    zeros,
)
from shohin.kernels.cpu.native.blocks import EACH_BYTE, block_finder, factor_readers, fetcher
from shohin.kernels.cpu.native.language import Function, Tile, inline, not_unrolled
from shohin.kernels.cpu.native.memory import F32, I32, load, poke, prefetch, store
from shohin.kernels.cpu.native.products import add_bytes, add_signed_entries, cancel_bias, looker
from shohin.kernels.cpu.native.sweep import Sweep
from shohin.kernels.cpu.tiling import FACTOR_BYTES, SMALLEST_PEAK, TABLE_BIAS, TRIPLES_GROUP, Tiling

# What a pick is multiplied by. Sums of two are smaller than sums of three, so they can have finer steps.
_TRIPLE_UNITS, _PAIR_UNITS = 16, 12
_TABLE_BYTES, _TABLES = 64, 3  # a table has 16 entries for each byte of a lane
_GROUP_BYTES, _LANES = _TABLES * _TABLE_BYTES, _TABLES * _TABLE_BYTES // 4

# An entry's number is four times the place here of its second and third levels, and its first code.
# A code of 3 stands for the first column alone.
_LATER_LEVELS = (-1, 1), (0, 1), (1, 1), (1, 0)


def _sign_and_entry(codes: int) -> int:
    """Of three codes, in a byte's upper and lower halves."""
    first, second, third = ((codes >> shift & 3) % 3 - 1 for shift in (0, 2, 4))
    sign = third or second or first
    later = sign * second, sign * third
    return sign * _TRIPLE_UNITS + (4 * _LATER_LEVELS.index(later) + sign * first + 1 if any(later) else 3)


# A pair is a triple whose third column counts for nothing.
_COLUMNS = [
    *(range(first, first + 3) for first in range(0, 32, 4)),
    *((top, top + 16, top) for top in range(3, 16, 4)),
]
_firsts, _seconds, _thirds = (
    permuter([each[place] for each in _COLUMNS for _ in range(4)]) for place in range(3)
)
_one_of_each = permuter([lane // 4 * 4 + lane % 4 % _TABLES * 16 for lane in range(16)])


@inline
def write_tables(values: Tile, y: Address, factors: Address) -> None:
    """A lane is a word of four entries, which share their second and third levels."""
    of_triples, word = lane_numbers(_LANES) < 32, lane_numbers(_LANES) & 3
    fineness = where(of_triples, 1.0, zeros(1, _LANES) + _TRIPLE_UNITS / _PAIR_UNITS)
    first, second, third = _firsts(values), _seconds(values), where(of_triples, _thirds(values), 0.0)
    sizes = (magnitude(first) + magnitude(second) + magnitude(third)) * fineness
    peak = largest(_one_of_each(sizes), SMALLEST_PEAK)
    poke(F32, factors, peak * (1 / (127 * _TRIPLE_UNITS)))
    inverse = fineness * (127 / peak)
    later = where(word < 3, fma(to_floats(word - 1), second, third), second) * inverse
    first *= inverse
    words = nearest(later - first) + (nearest(later) << 8) + TABLE_BIAS * EACH_BYTE
    store(I32, y, words + (nearest(later + first) << 16) + (nearest(first) << 24))


class Group(NamedTuple):
    words: Address
    scales: Address  # its block's
    tables: Address
    factors: Address


def make_triple_sweep(tiling: Tiling) -> Function:
    """The results are followed by as many sums of the current block."""
    lanes, block_size, codes = tiling.shape.lanes, tiling.block, tiling.place("low")
    row_bytes, groups, block_at = 4 * lanes, block_size // TRIPLES_GROUP, block_finder(tiling)
    begin, go_on, close = _sweeper(tiling, begins=True), _sweeper(tiling), _sweeper(tiling, closes=True)
    fetch = fetcher(tiling, groups)

    @inline
    def sweep(job: Sweep) -> None:
        for y in range(job.results, job.end, row_bytes):
            store(F32, y, zeros(1, lanes))
        blocks, tables = job.columns // block_size, job.x.start
        factors = tables + blocks * groups * _GROUP_BYTES
        for index in range(blocks):
            block = block_at(job.streams, job.strip * blocks + index)
            for number in range(not_unrolled(groups)):
                fetch(block, number, 0)
                group = Group(block + codes + 2 * number * row_bytes, block, tables, factors)
                if number == 0:
                    begin(job, group)
                elif number < groups - 1:
                    go_on(job, group)
                else:
                    close(job, group)
                tables += _GROUP_BYTES
                factors += FACTOR_BYTES

    return sweep


def _sweeper(tiling: Tiling, *, begins: bool = False, closes: bool = False) -> Function:
    lanes, (block_scales, _) = tiling.shape.lanes, factor_readers(tiling, "scales")
    row_bytes, signs_and_entries = 4 * lanes, looker([_sign_and_entry(codes) for codes in range(64)])

    @inline
    def sweep_group(job: Sweep, group: Group) -> None:
        lower, upper = load(I32, group.words, lanes), load(I32, group.words + row_bytes, lanes)
        first, second = signs_and_entries(lower), signs_and_entries(upper)
        first_signs, second_signs = first & 0xF0 * EACH_BYTE, second & 0xF0 * EACH_BYTE
        first, second = _indices(first), _indices(second)
        pairs = _indices(lower >> 6 & 3 * EACH_BYTE | upper >> 4 & 0xFC * EACH_BYTE)
        pair_signs = integer_zeros(1, 1) + _PAIR_UNITS * EACH_BYTE
        start = cancel_bias(add_bytes(first_signs, second_signs)) - 4 * _PAIR_UNITS * TABLE_BIAS
        y, kept, x = job.results, job.end, 0
        while y < job.end:
            prefetch(group.tables + x + _GROUP_BYTES, _TABLES)
            sums = add_signed_entries(start, first, first_signs, group.tables + x)
            sums = add_signed_entries(sums, second, second_signs, group.tables + x + _TABLE_BYTES)
            sums = add_signed_entries(sums, pairs, pair_signs, group.tables + x + 2 * _TABLE_BYTES)
            scale = load(F32, group.factors + x, 1)
            total = to_floats(sums) * scale if begins else fma(to_floats(sums), scale, load(F32, kept, lanes))
            if closes:
                store(F32, y, fma(total, block_scales(group.scales), load(F32, y, lanes)))
            else:
                store(F32, kept, total)
            y, kept, x = y + row_bytes, kept + row_bytes, x + job.x.stride

    return sweep_group


@inline
def _indices(entries: Tile) -> Tile:
    return entries & 0x0F * EACH_BYTE | 0x30201000
