"""Copying the rows of the tokens that have a draw."""

from shohin.kernels.cpu.abi import Address, DrawPlan, GatherArguments
from shohin.kernels.cpu.native.language import Function
from shohin.kernels.cpu.native.memory import (
    F32,
    load,
    record,
    row_at,
    store,
)
from shohin.kernels.layers import COLUMN_MULTIPLE


def make_gather() -> Function:
    def gather(address: Address, item: int, thread: int) -> None:
        arguments = record(GatherArguments, address, 0)
        x, y = row_at(arguments.x, record(DrawPlan, arguments.draws, item).row), row_at(arguments.y, item)
        for offset in range(0, 4 * arguments.columns, 4 * COLUMN_MULTIPLE):
            store(F32, y + offset, load(F32, x + offset, COLUMN_MULTIPLE))

    return gather
