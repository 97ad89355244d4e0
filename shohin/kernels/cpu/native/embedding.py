"""Looking up the embedding of a token. An item is one token."""

from shohin.kernels.cpu.abi import Address, EmbedArguments, Token
from shohin.kernels.cpu.native.arithmetic import (
    lane,
    lane_numbers,
    permuter,
    to_floats,
)
from shohin.kernels.cpu.native.blocks import block_finder, code_reader, factor_readers
from shohin.kernels.cpu.native.language import Function, inline, not_unrolled
from shohin.kernels.cpu.native.memory import (
    F32,
    I8,
    load,
    record,
    row_at,
    store,
)
from shohin.kernels.cpu.tiling import Method, Tiling


def make_embed(tiling: Tiling) -> Function:
    """Reads the tiled table that a tied head multiplies by, so that it is held only once."""
    lanes, block_size, group_size, block_at = (
        tiling.shape.lanes,
        tiling.block,
        tiling.group,
        block_finder(tiling),
    )
    block_scales, group_scales = factor_readers(tiling, "scales")
    block_offsets, group_offsets = factor_readers(tiling, "offsets")
    makers = {Method.FLOATS: _float_levels, Method.NARROW_TABLES: _bit_levels}
    write_levels = makers.get(tiling.method, _integer_levels)(tiling)

    def embed(address: Address, item: int, thread: int) -> None:
        arguments = record(EmbedArguments, address, 0)
        token = record(Token, arguments.tokens, item).id
        row, blocks = token % lanes, arguments.columns // block_size
        for index in range(blocks):
            block = block_at(arguments.streams, token // lanes * blocks + index)
            y = row_at(arguments.y, item) + 4 * index * block_size
            write_levels(block, row, y)
            for group in range(block_size // group_size):
                scale = lane(group_scales(block, block_scales(block), group), row)
                offset = lane(group_offsets(block, block_offsets(block), group), row)
                store(F32, y, load(F32, y, group_size) * scale + offset)
                y += 4 * group_size

    return embed


def _float_levels(tiling: Tiling) -> Function:
    lanes, block_size, codes = tiling.shape.lanes, tiling.block, tiling.place("low")
    kind, size = tiling.layout.coding.value, tiling.layout.bits // 8

    @inline
    def write(block: Address, row: int, y: Address) -> None:
        for column in range(block_size):
            store(F32, y + 4 * column, load(kind, block + codes + (column * lanes + row) * size, 1))

    return write


def _bit_levels(tiling: Tiling) -> Function:
    lanes, count, codes = tiling.shape.lanes, tiling.block // 8, tiling.place("low")

    @inline
    def write(block: Address, row: int, y: Address) -> None:
        place = row % (lanes // 4) * 4 + row // (lanes // 4)
        for byte in range(count):
            bits = load(I8, block + codes + byte * lanes + place, 1) >> lane_numbers(8) & 1
            store(F32, y + 32 * byte, to_floats(bits * 2 - 1))

    return write


def _integer_levels(tiling: Tiling) -> Function:
    form, step, zero = tiling.activations, tiling.layout.step, tiling.zero
    fields, size, block_size, read_codes = form.fields, form.group, tiling.block, code_reader(tiling)
    in_column_order = permuter([form.columns.index(column) for column in range(size)])

    @inline
    def write(block: Address, row: int, y: Address) -> None:
        for index in range(not_unrolled(block_size) // 4):
            codes = (
                lane(read_codes(block, index // fields, index % fields), row) >> lane_numbers(4) * 8 & 0xFF
            )
            store(F32, y + 16 * index, to_floats(codes * step - zero))
        for group in range(y, y + 4 * block_size, 4 * size):
            store(F32, group, in_column_order(load(F32, group, size)))

    return write
