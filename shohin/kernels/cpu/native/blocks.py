"""Reading the blocks of a tiled matrix, a strip's rows at a time."""

from shohin.kernels.cpu.abi import Address
from shohin.kernels.cpu.native.arithmetic import fma, to_floats, zeros
from shohin.kernels.cpu.native.language import Function, Tile, inline
from shohin.kernels.cpu.native.memory import I8, I32, U16, load, prefetch, row_at
from shohin.kernels.cpu.native.products import byte_multiplier, join_upper_bytes, looker
from shohin.kernels.cpu.tiling import CACHE_LINE, TRIT_WORDS, Tiling
from shohin.kernels.weights import Coding

EACH_BYTE = 0x01010101


def block_finder(tiling: Tiling) -> Function:
    """`block_at(streams, number)`, where the blocks are numbered strip after strip."""
    block_bytes, last = tiling.record.itemsize, tiling.isa.streams - 1
    shift = last.bit_length()
    return inline(lambda streams, number: row_at(streams, number & last) + (number >> shift) * block_bytes)


def fetcher(tiling: Tiling, parts: int, turns: int = 1) -> Function:
    """`fetch(block, part, turn)` prefetches a share of a block's worth, further on in its stream.

    One stream comes a tenth faster from a loop before the products, and several from lines that are asked for
    between them. The loop of turns must be unrolled, or it would branch here.
    """
    distance, part_bytes = tiling.isa.prefetch_distance // tiling.isa.streams, tiling.record.itemsize // parts
    part_lines = -(-part_bytes // CACHE_LINE) if distance else 0
    lines, longer = divmod(part_lines, turns)

    @inline
    def at_once(block: Address, part: int, turn: int) -> None:
        if not turn:
            for line in range(part_lines):
                prefetch(block + distance + part * part_bytes + line * CACHE_LINE)

    @inline
    def by_turns(block: Address, part: int, turn: int) -> None:
        first = block + distance + part * part_bytes + (turn * lines + min(turn, longer)) * CACHE_LINE
        prefetch(first, lines)
        if turn < longer:
            prefetch(first + lines * CACHE_LINE)

    return at_once if tiling.isa.streams == 1 else by_turns


def factor_readers(tiling: Tiling, field: str) -> tuple[Function, Function]:
    """`of_block(block)` and `of_group(block, its factors, group)`, for "scales" or "offsets"."""
    layout, lanes = tiling.layout, tiling.shape.lanes
    kind, place, sub_place = layout.scale_type.value, tiling.place(field), tiling.place(f"sub_{field}")
    present, neutral = field in (tiling.record.names or ()), 1.0 if field == "scales" else 0.0
    has_groups = present and bool(layout.group)

    @inline
    def of_block(block: Address) -> Tile:
        return load(kind, block + place, lanes) if present else zeros(1, lanes) + neutral

    @inline
    def of_group(block: Address, factors: Tile, group: int) -> Tile:
        return (
            factors * to_floats(load(I8, block + sub_place + group * lanes, lanes)) if has_groups else factors
        )

    return of_block, of_group


def offset_reader(tiling: Tiling) -> Function:
    """`read(block, group)` gives what the sum of the group's values is multiplied by."""
    block_scales, group_scales = factor_readers(tiling, "scales")
    block_offsets, group_offsets = factor_readers(tiling, "offsets")
    centre = float(tiling.centre)

    @inline
    def read(block: Address, group: int) -> Tile:
        offsets = group_offsets(block, block_offsets(block), group)
        return fma(group_scales(block, block_scales(block), group), centre, offsets) if centre else offsets

    return read


def code_reader(tiling: Tiling) -> Function:
    """`read(block, word, field)` gives one step: four codes in each lane, unsigned."""
    if tiling.base_3:
        read, unpack = trit_readers(tiling)
        return inline(lambda block, word, field: unpack(read(block, word), word, field))
    layout, lanes = tiling.layout, tiling.shape.lanes
    width, high_width = layout.planes[0], layout.planes[-1]
    low, high = tiling.place("low"), tiling.place("high")
    mask, high_mask = (2**width - 1) * EACH_BYTE, (2**high_width - 1) * EACH_BYTE
    words_per_high = width // high_width

    @inline
    def read_low(block: Address, word: int, field: int) -> Tile:
        return load(I32, block + low + 4 * lanes * word, lanes) >> field * width & mask

    @inline
    def read_both(block: Address, word: int, field: int) -> Tile:
        shift = (word % words_per_high * (8 // width) + field) * high_width
        upper = load(I32, block + high + 4 * lanes * (word // words_per_high), lanes) >> shift & high_mask
        return read_low(block, word, field) | upper << width

    read_codes = read_both if len(layout.planes) > 1 else read_low
    if layout.coding is Coding.NONLINEAR:
        levels = looker([level + tiling.zero for level in layout.levels])
        return inline(lambda block, word, field: levels(read_codes(block, word, field)))
    return read_codes


def trit_readers(tiling: Tiling) -> tuple[Function, Function]:
    """`read(block, word)` gives a word, of which the tail is the last; `unpack(it, word, step)` a step.

    A byte is a fraction, so nine times it carries out two trits at once, and leaves the rest below them.
    Once loops are unrolled, the steps of a word share those products.
    """
    lanes, low, tail = tiling.shape.lanes, tiling.place("low"), tiling.place("tail")
    ninefold, upper_ninefold, threefold = byte_multiplier(0, 9), byte_multiplier(1, 9), byte_multiplier(0, 3)
    first_of, second_of = looker([pair // 3 for pair in range(9)]), looker([pair % 3 for pair in range(9)])
    if tiling.isa.name == "portable":  # it has no byte shuffle
        first_of = inline(lambda pairs: pairs * 11 >> 5 & 3 * EACH_BYTE)
        second_of = inline(lambda pairs: pairs - first_of(pairs) * 3)

    @inline
    def read(block: Address, word: int) -> Tile:
        if word < TRIT_WORDS:
            return load(I32, block + low + 4 * lanes * word, lanes)
        return load(U16, block + tail, lanes)

    @inline
    def unpack(fractions: Tile, word: int, step: int) -> Tile:
        even, odd = ninefold(fractions), upper_ninefold(fractions)
        pairs = join_upper_bytes(even, odd)
        even, odd = ninefold(even), ninefold(odd)
        if step == 4:
            return join_upper_bytes(threefold(even), threefold(odd))
        if word == TRIT_WORDS:  # two bytes of four trits fill a word with their pairs
            pairs |= join_upper_bytes(even, odd) << 16
        elif step >= 2:
            pairs = join_upper_bytes(even, odd)
        return second_of(pairs) if step & 1 else first_of(pairs)

    return read, unpack
