"""Layers of floats, multiplied as 16-bit integers, of which x86 does half as many again in the same time.

Each row of a matrix, and each of its input, is scaled to the length ROUNDED_LENGTH. No sum of their products
can then exceed the square of that, so a whole row adds up in 32 bits, exactly, with no blocks to rescale.
The rounding is about as fine as half precision's.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shohin.kernels.backend import Progress
from shohin.kernels.cpu import abi
from shohin.kernels.cpu.abi import Address, Finish, Kernel, Rows
from shohin.kernels.cpu.calls import Call, Tensor, padded
from shohin.kernels.cpu.isa import Isa
from shohin.kernels.cpu.memory import Arena, address_of
from shohin.kernels.cpu.tiling import row_stride
from shohin.kernels.layers import Linear
from shohin.kernels.weights import Floats, Weight

_BATCH_BYTES = 192 << 10  # of the input, which stays in a core's L2 cache while the strips stream past
_LARGEST_BATCH = 96


class _Matrix(NamedTuple):
    strips: Rows  # each is [pair of columns][row][2]
    strip_count: int
    scales: Address
    bias: Address


def is_rounded(layer: Linear, isa: Isa) -> bool:
    in_floats = all(weight.layout.bits >= 16 and not weight.rotation for weight in layer.weights)
    return layer.may_round and in_floats and "avx2" in isa.features


def rounded_kernels(isa: Isa) -> tuple[Kernel, Kernel]:
    return Kernel("rounded.make_round"), Kernel("rounded.make_multiply", _tile(isa))


def _tile(isa: Isa) -> tuple[int, int]:
    """Its lanes and its height. The sums take half of the registers, since products need some too."""
    return isa.tile.lanes, isa.tile.lanes // 4


class RoundedLayers:
    def __init__(self, layers: Sequence[Linear], isa: Isa, progress: Progress) -> None:
        self._lanes, self._height = _tile(isa)
        self._arena, self._kernels = Arena(huge_pages=True), rounded_kernels(isa)
        self._layers: dict[Linear, tuple[Address, list[_Matrix]]] = {}
        for done, layer in enumerate(layers, 1):
            stacks = [[weight] for weight in layer.weights] if layer.gated else [list(layer.weights)]
            gain = self._keep(layer.norm.gain) if layer.norm else 0
            self._layers[layer] = gain, [self._pack(weights, layer.bias) for weights in stacks]
            progress("Loading weights", done, len(layers))

    def __contains__(self, layer: Linear) -> bool:
        return layer in self._layers

    def calls(
        self, x: Tensor, layer: Linear, y: Tensor, workspace: Callable[[int, int], Rows], *, adds: bool
    ) -> Iterator[Call]:
        """As `linear_calls`."""
        (gain, matrices), (rounding, multiplying) = self._layers[layer], self._kernels
        rounded = workspace(0, row_stride(2 * x.columns + 4))  # the values, and then their scale
        epsilon = layer.norm.epsilon if layer.norm else 0.0
        arguments = abi.RoundArguments(x.counter, x.rows, x.columns, gain, epsilon, rounded)
        yield Call(rounding, arguments, x.counter, batch=abi.BAND_ROWS)
        batch = max(min(_BATCH_BYTES // rounded.stride, _LARGEST_BATCH) // self._height, 4) * self._height
        finishes = [Finish.SILU, Finish.MULTIPLY] if layer.gated else [Finish.ADD if adds else Finish.STORE]
        for matrix, finish in zip(matrices, finishes, strict=True):
            product = abi.RoundedProductArguments(
                *matrix, x.columns, rounded, x.counter, batch, finish, y.rows
            )
            yield Call(multiplying, product, x.counter, matrix.strip_count, batch)

    def clear(self) -> None:
        self._arena, self._layers = Arena(huge_pages=True), {}

    def _pack(self, weights: Sequence[Weight], bias: Floats | None) -> _Matrix:
        lanes, rows = self._lanes, np.vstack([weight.to_floats() for weight in weights])
        rows = np.pad(rows, ((0, -len(rows) % lanes), (0, 0)))
        scales = np.maximum(np.linalg.norm(rows, axis=1), abi.SHORTEST_LENGTH) / np.float32(
            abi.ROUNDED_LENGTH
        )
        with np.errstate(invalid="ignore"):  # a weight that is not finite spoils its row's scale too
            codes = np.rint(rows / scales[:, None]).astype(np.int16)
        count, memory = len(rows) // lanes, self._arena.take(codes.nbytes)
        memory.view(np.int32).reshape(count, -1, lanes)[:] = (
            codes.view(np.int32).reshape(count, lanes, -1).swapaxes(1, 2)
        )
        strips = Rows(address_of(memory), codes.nbytes // count)
        return _Matrix(
            strips, count, self._keep(scales), self._keep(np.zeros_like(scales) if bias is None else bias)
        )

    def _keep(self, values: Floats) -> Address:
        return self._arena.keep(padded(values).tobytes())
