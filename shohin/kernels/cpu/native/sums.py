"""The innermost loops of a matmul: the integer sum of level * value over one group of columns."""

from shohin.kernels.cpu.abi import Address
from shohin.kernels.cpu.native.arithmetic import integer_zeros, side_by_side
from shohin.kernels.cpu.native.blocks import fetcher, trit_readers
from shohin.kernels.cpu.native.language import Function, Tile, inline
from shohin.kernels.cpu.native.memory import I32, load, load_rows
from shohin.kernels.cpu.native.products import (
    add_entries,
    add_picks,
    add_quarters,
    dot_squares,
    part_picks,
    part_squares,
)
from shohin.kernels.cpu.native.steps import steps_of
from shohin.kernels.cpu.tiling import TABLE_BIAS, TRIT_WORDS, TRITS_IN_BYTE, Method, Tiling


def group_summer(tiling: Tiling, height: int) -> Function:
    """`sum_group(block, ahead, group, values, starts, stride)`, for `height` tokens that lie `stride` apart.

    Meanwhile it prefetches from the block `ahead`.
    """
    if tiling.method is Method.TABLES:
        return _by_tables(tiling, height)
    if tiling.method is Method.NARROW_TABLES:
        return _by_narrow_tables(tiling, height)
    if tiling.base_3:
        return _by_trits(tiling, height)
    if "i8mm" in tiling.isa.features and height % 2 == 0:
        return _by_squares(tiling, height)
    has_spare_registers = 2 * height <= tiling.shape.heights[-1]
    return (_by_nibbles if tiling.ternary and has_spare_registers else _by_steps)(tiling, height)


def _fetcher(tiling: Tiling, turns: int) -> Function:
    return fetcher(tiling, tiling.block // tiling.group, turns)


def _by_steps(tiling: Tiling, height: int) -> Function:
    lanes, spacing = tiling.shape.lanes, tiling.layout.step
    words = tiling.group // (4 * tiling.activations.fields)
    (per_word, read_codes, add), fetch = steps_of(tiling), _fetcher(tiling, words)
    starts_early = spacing == 1  # beginning at the start value saves adding it

    @inline
    def sum_group(
        block: Address, ahead: Address, group: int, values: Address, starts: Address, stride: int
    ) -> Tile:
        sums = integer_zeros(height, lanes)
        if starts_early:
            sums += load_rows(I32, starts, stride, height, 1)
        for word in range(words):
            fetch(ahead, group, word)
            for step in range(per_word):
                four = values + 4 * (word * per_word + step)
                sums = add(sums, read_codes(block, group * words + word, step), four, stride)
        return sums if starts_early else sums * spacing + load_rows(I32, starts, stride, height, 1)

    return sum_group


def _by_nibbles(tiling: Tiling, height: int) -> Function:
    """As `_by_steps`, with a third of the shifts: a nibble's upper code stays four times too large."""
    lanes, words, codes = tiling.shape.lanes, tiling.group // 16, tiling.place("low")
    add, fetch = steps_of(tiling).add, _fetcher(tiling, words)

    @inline
    def sum_group(
        block: Address, ahead: Address, group: int, values: Address, starts: Address, stride: int
    ) -> Tile:
        fourfold = integer_zeros(height, lanes)
        sums = fourfold + load_rows(I32, starts, stride, height, 1)
        for word in range(words):
            fetch(ahead, group, word)
            bits = load(I32, block + codes + 4 * lanes * (group * words + word), lanes)
            for nibble in range(2):
                eight = values + 16 * word + 8 * nibble
                sums = add(sums, bits >> 4 * nibble & 0x03030303, eight, stride)
                fourfold = add(fourfold, bits >> 4 * nibble & 0x0C0C0C0C, eight + 4, stride)
        return add_quarters(sums, fourfold)

    return sum_group


def _by_squares(tiling: Tiling, height: int) -> Function:
    """32 products in one instruction, against 16."""
    lanes, spacing, (per_word, read_codes, _) = tiling.shape.lanes, tiling.layout.step, steps_of(tiling)
    run = min(tiling.group // 4, 8)  # steps whose loop is unrolled
    runs, token_pairs, square_lanes = tiling.group // (4 * run), height // 2, 2 * lanes
    fetch = _fetcher(tiling, runs)

    @inline
    def sum_group(
        block: Address, ahead: Address, group: int, values: Address, starts: Address, stride: int
    ) -> Tile:
        squares = integer_zeros(token_pairs, square_lanes)
        for index in range(runs):
            fetch(ahead, group, index)
            word = (group * runs + index) * run // per_word
            for step in range(0, run, 2):
                first = read_codes(block, word + step // per_word, step % per_word)
                second = read_codes(block, word + (step + 1) // per_word, (step + 1) % per_word)
                eight = load_rows(I32, values + 4 * (index * run + step), stride, height, 2)
                squares = dot_squares(squares, first, second, eight)
        return part_squares(squares) * spacing + load_rows(I32, starts, stride, height, 1)

    return sum_group


def _by_trits(tiling: Tiling, height: int) -> Function:
    """As `_by_steps`, but a word is read once, so that its steps can share their unpacking."""
    lanes, (read, unpack), add = tiling.shape.lanes, trit_readers(tiling), steps_of(tiling).add

    def word_adder(steps: int) -> Function:
        @inline
        def add_word(sums: Tile, block: Address, word: int, values: Address, stride: int) -> Tile:
            fractions = read(block, word)
            for step in range(steps):
                four = values + 4 * (word * TRITS_IN_BYTE + step)
                sums = add(sums, unpack(fractions, word, step), four, stride)
            return sums

        return add_word

    add_word, add_tail = word_adder(TRITS_IN_BYTE), word_adder(2)
    fetch = _fetcher(tiling, TRIT_WORDS)

    @inline
    def sum_group(
        block: Address, ahead: Address, group: int, values: Address, starts: Address, stride: int
    ) -> Tile:
        sums = integer_zeros(height, lanes) + load_rows(I32, starts, stride, height, 1)
        for word in range(TRIT_WORDS):
            fetch(ahead, group, word)
            sums = add_word(sums, block, word, values, stride)
        return add_tail(sums, block, TRIT_WORDS, values, stride)

    return sum_group


def _by_tables(tiling: Tiling, height: int) -> Function:
    """256 products in two instructions, against four."""
    lanes, words, codes = tiling.shape.lanes, tiling.group // 32, tiling.place("low")
    fetch = _fetcher(tiling, words)

    @inline
    def sum_group(
        block: Address, ahead: Address, group: int, tables: Address, starts: Address, stride: int
    ) -> Tile:
        sums = integer_zeros(height, lanes)
        for word in range(words):
            fetch(ahead, group, word)
            bits = load(I32, block + codes + 4 * lanes * (group * words + word), lanes)
            for nibble in range(2):
                indices = bits >> 4 * nibble & 0x0F0F0F0F | 0x30201000  # each byte has its own 16 entries
                table = load_rows(I32, tables + 64 * (2 * word + nibble), stride, height, 16)
                sums = add_entries(sums, indices, table)
        return sums

    return sum_group


def _by_narrow_tables(tiling: Tiling, height: int) -> Function:
    """On AVX2, 128 products in four instructions, against eight."""
    lanes, count, codes = tiling.shape.lanes, tiling.group // 8, tiling.place("low")
    words, start = lanes // 4, -2 * count * TABLE_BIAS  # cancels the tables' bias
    both_start, upper_start = (257 * start & 0xFFFF) * 0x10001, (start & 0xFFFF) * 0x10001
    fetch = _fetcher(tiling, count // 2)

    @inline
    def sum_group(
        block: Address, ahead: Address, group: int, tables: Address, starts: Address, stride: int
    ) -> Tile:
        sums = side_by_side(
            integer_zeros(height, words) + both_start, integer_zeros(height, words) + upper_start
        )
        for pair in range(0, count, 2):
            fetch(ahead, group, pair // 2)
            for index in range(2):
                bits = load(I32, block + codes + lanes * (group * count + pair + index), words)
                sums = add_picks(sums, bits, tables + 32 * (pair + index), stride)
        return part_picks(sums)

    return sum_group
