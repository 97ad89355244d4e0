"""The Walsh-Hadamard transform of rows in memory."""

from shohin.kernels.cpu.abi import Address, UnrotateArguments
from shohin.kernels.cpu.native.arithmetic import lane_numbers, swap_lanes, where
from shohin.kernels.cpu.native.language import Function, Tile, inline
from shohin.kernels.cpu.native.memory import F32, load, record, row_at, store
from shohin.kernels.layers import COLUMN_MULTIPLE

_LANES = COLUMN_MULTIPLE


def transformer(block: int) -> Function:
    """`transform(x, columns)` replaces each block of a row by its normalised transform."""
    scale = block**-0.5
    first, second, third, fourth, fifth = (_butterfly(1 << power, block) for power in range(5))

    @inline
    def transform(x: Address, columns: int) -> None:
        end = x + 4 * columns
        for place in range(x, end, 4 * _LANES):
            store(F32, place, fifth(fourth(third(second(first(load(F32, place, _LANES) * scale))))))
        apart = 4 * _LANES
        while apart < 4 * block:
            for pair in range(x, end, 2 * apart):
                for place in range(pair, pair + apart, 4 * _LANES):
                    low, high = load(F32, place, _LANES), load(F32, place + apart, _LANES)
                    store(F32, place, low + high)
                    store(F32, place + apart, low - high)
            apart *= 2

    return transform


def _butterfly(distance: int, block: int) -> Function:
    """One stage between the lanes of a tile."""

    @inline
    def stage(x: Tile) -> Tile:
        if distance >= block:
            return x
        return swap_lanes(x, distance) + where(lane_numbers(_LANES) & distance == 0, x, 0.0 - x)

    return stage


def make_unrotate(block: int) -> Function:
    """Turns a row of a rotated embedding table into the token's embedding. An item is one token."""
    transform = transformer(block)

    def unrotate(address: Address, item: int, thread: int) -> None:
        arguments = record(UnrotateArguments, address, 0)
        x = row_at(arguments.x, item)
        transform(x, arguments.columns)
        for offset in range(0, 4 * arguments.columns, 4 * _LANES):
            store(
                F32, x + offset, load(F32, x + offset, _LANES) * load(F32, arguments.signs + offset, _LANES)
            )

    return unrotate
