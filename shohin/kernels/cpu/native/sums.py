"""The innermost loops of a matmul: the integer sum of level * value over one group of columns."""

from shohin.kernels.cpu.abi import Address
from shohin.kernels.cpu.native.arithmetic import integer_zeros, lane_numbers, where
from shohin.kernels.cpu.native.blocks import trit_readers
from shohin.kernels.cpu.native.language import Function, Tile, inline
from shohin.kernels.cpu.native.memory import I32, load, load_rows
from shohin.kernels.cpu.native.products import add_entries, add_picks, join_picks
from shohin.kernels.cpu.native.steps import steps_of
from shohin.kernels.cpu.tiling import TABLE_BIAS, TRIT_WORDS, TRITS_IN_BYTE, Method, Tiling


def group_summer(tiling: Tiling, height: int) -> Function:
    """`sum_group(block, group, values, starts, stride)`, for `height` tokens that lie `stride` apart."""
    makers = {Method.TABLES: _by_tables, Method.NARROW_TABLES: _by_narrow_tables}
    return makers.get(tiling.method, _by_trits if tiling.base_3 else _by_steps)(tiling, height)


def _by_steps(tiling: Tiling, height: int) -> Function:
    lanes, spacing = tiling.shape.lanes, tiling.layout.step
    words = tiling.group // (4 * tiling.activations.fields)
    per_word, read_codes, add = steps_of(tiling)
    starts_early = spacing == 1  # beginning at the start value saves adding it

    @inline
    def sum_group(block: Address, group: int, values: Address, starts: Address, stride: int) -> Tile:
        sums = integer_zeros(height, lanes)
        if starts_early:
            sums += load_rows(I32, starts, stride, height, 1)
        for word in range(words):
            for step in range(per_word):
                four = load_rows(I32, values + 4 * (word * per_word + step), stride, height, 1)
                sums = add(sums, read_codes(block, group * words + word, step), four)
        return sums if starts_early else sums * spacing + load_rows(I32, starts, stride, height, 1)

    return sum_group


def _by_trits(tiling: Tiling, height: int) -> Function:
    """As `_by_steps`, but a word is read once, so that its steps can share their unpacking."""
    lanes, (read, unpack), add = tiling.shape.lanes, trit_readers(tiling), steps_of(tiling).add

    def word_adder(steps: int) -> Function:
        @inline
        def add_word(sums: Tile, block: Address, word: int, values: Address, stride: int) -> Tile:
            fractions = read(block, word)
            for step in range(steps):
                four = load_rows(I32, values + 4 * (word * TRITS_IN_BYTE + step), stride, height, 1)
                sums = add(sums, unpack(fractions, word, step), four)
            return sums

        return add_word

    add_word, add_tail = word_adder(TRITS_IN_BYTE), word_adder(2)

    @inline
    def sum_group(block: Address, group: int, values: Address, starts: Address, stride: int) -> Tile:
        sums = integer_zeros(height, lanes) + load_rows(I32, starts, stride, height, 1)
        for word in range(TRIT_WORDS):
            sums = add_word(sums, block, word, values, stride)
        return add_tail(sums, block, TRIT_WORDS, values, stride)

    return sum_group


def _by_tables(tiling: Tiling, height: int) -> Function:
    """256 products in two instructions, against four."""
    lanes, words, codes = tiling.shape.lanes, tiling.group // 32, tiling.place("low")

    @inline
    def sum_group(block: Address, group: int, tables: Address, starts: Address, stride: int) -> Tile:
        sums = integer_zeros(height, lanes)
        for word in range(words):
            bits = load(I32, block + codes + 4 * lanes * (group * words + word), lanes)
            for nibble in range(2):
                indices = bits >> 4 * nibble & 0x0F0F0F0F | 0x30201000  # each byte has its own 16 entries
                table = load_rows(I32, tables + 64 * (2 * word + nibble), stride, height, 16)
                sums = add_entries(sums, indices, table)
        return sums

    return sum_group


def _by_narrow_tables(tiling: Tiling, height: int) -> Function:
    """128 products in four instructions, against eight."""
    count, codes = tiling.group // 8, tiling.place("low")
    start = -2 * count * TABLE_BIAS  # cancels the tables' bias
    both_start, upper_start = (257 * start & 0xFFFF) * 0x10001, (start & 0xFFFF) * 0x10001

    @inline
    def sum_group(block: Address, group: int, tables: Address, starts: Address, stride: int) -> Tile:
        sums = where(lane_numbers(16) < 8, both_start, integer_zeros(height, 16) + upper_start)
        for pair in range(count // 2):
            for index in range(4):
                bits = load(I32, block + codes + 32 * (group * count + 2 * pair + index // 2), 8)
                table = load_rows(I32, tables + 16 * (4 * pair + index), stride, height, 4)
                sums = add_picks(sums, bits >> index % 2 * 4 & 0x0F0F0F0F, table)
        return join_picks(sums)

    return sum_group
