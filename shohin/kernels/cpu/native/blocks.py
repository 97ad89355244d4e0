"""Reading the blocks of a tiled matrix, a strip's rows at a time."""

from shohin.kernels.cpu.abi import Address
from shohin.kernels.cpu.native.arithmetic import fma, to_floats, zeros
from shohin.kernels.cpu.native.language import Function, Tile, inline
from shohin.kernels.cpu.native.memory import I8, I32, load
from shohin.kernels.cpu.native.products import nonlinear_levels
from shohin.kernels.cpu.tiling import Tiling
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
