"""Reading the blocks of a tiled matrix, a strip's rows at a time."""

from shohin.kernels.cpu.abi import Address
from shohin.kernels.cpu.native.arithmetic import fma, to_floats, zeros
from shohin.kernels.cpu.native.language import Function, Tile, inline
from shohin.kernels.cpu.native.memory import I8, I32, U16, load
from shohin.kernels.cpu.native.products import leading_trits, nonlinear_levels, triple
from shohin.kernels.cpu.tiling import TRIT_WORDS, TRITS_IN_BYTE, Tiling
from shohin.kernels.weights import Coding

EACH_BYTE = 0x01010101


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
        return _trit_reader(tiling)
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

    if layout.coding is Coding.NONLINEAR:
        return inline(lambda block, word, field: nonlinear_levels(read_low(block, word, field)))
    return read_both if len(layout.planes) > 1 else read_low


def _trit_reader(tiling: Tiling) -> Function:
    """Its steps are numbered as if a word had four. Once loops are unrolled, they share their triplings."""
    lanes, low, tail = tiling.shape.lanes, tiling.place("low"), tiling.place("tail")

    @inline
    def read(block: Address, word: int, field: int) -> Tile:
        index, digit = divmod(4 * word + field, TRITS_IN_BYTE)
        if index < TRIT_WORDS:
            fractions = load(I32, block + low + 4 * lanes * index, lanes)
        else:  # two bytes of four digits, beside their own triples, make a word of two steps
            fractions, digit = load(U16, block + tail, lanes), 2 * digit
            fractions |= triple(fractions) << 16
        fractions ^= 0x80 * EACH_BYTE
        for done in range(TRITS_IN_BYTE - 1):
            if done < digit:
                fractions = triple(fractions)
        return leading_trits(fractions, triple(fractions))

    return read
