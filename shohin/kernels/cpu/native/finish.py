"""The end of every matmul: what becomes of a tile of results."""

from shohin.kernels.cpu.abi import Address, Finish
from shohin.kernels.cpu.native.arithmetic import silu
from shohin.kernels.cpu.native.language import Function, Tile, inline, not_unrolled
from shohin.kernels.cpu.native.memory import F32, load, load_rows, store, store_rows


def finisher(height: int, lanes: int) -> Function:
    @inline
    def finish(how: Finish, result: Tile, y: Address, stride: int) -> None:
        if how == Finish.ADD:
            result += load_rows(F32, y, stride, height, lanes)
        elif how == Finish.MULTIPLY:
            result *= load_rows(F32, y, stride, height, lanes)
        store_rows(F32, y, stride, result)
        if how == Finish.SILU:
            for row in range(not_unrolled(height)):
                store(F32, y + row * stride, silu(load(F32, y + row * stride, lanes)))

    return finish
