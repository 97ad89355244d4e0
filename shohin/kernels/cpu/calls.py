"""A network's constants in memory, and the kernel calls that apply a linear layer."""

import ctypes
from collections.abc import Callable, Collection, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from shohin.kernels.backend import Progress
from shohin.kernels.cpu import abi
from shohin.kernels.cpu.abi import Address, Finish, Kernel, Rows
from shohin.kernels.cpu.isa import Isa
from shohin.kernels.cpu.memory import Arena, address_of
from shohin.kernels.cpu.tiling import Activations, Method, Tiling
from shohin.kernels.formats import FORMATS
from shohin.kernels.layers import Linear, Norm
from shohin.kernels.rotation import Rotation
from shohin.kernels.weights import Bytes, Floats, Weight

SPARE_ROWS, SPARE_COLUMNS = 8, 64  # the most by which a tile overhangs a tensor
_BATCH_BYTES = 192 << 10  # of activations, which stay in a core's L2 cache while strips stream past
_SMALLEST_BATCH, _LARGEST_BATCH = 16, 128
_MOST_READERS = 4  # each holds a piece of a matrix in memory


@dataclass(frozen=True, eq=False)
class Tensor:
    rows: Rows
    columns: int
    counter: Address  # where its number of rows stands

    def row(self, index: int) -> Floats:
        """A view of its memory."""
        floats = (ctypes.c_float * self.columns).from_address(self.rows.start + index * self.rows.stride)
        return np.frombuffer(memoryview(floats), np.float32)


class Matrix(NamedTuple):
    tiling: Tiling
    memory: Bytes  # empty until the weight is packed into it
    strips: Rows


class Call(NamedTuple):
    kernel: Kernel
    arguments: tuple[Any, ...]
    counter: Address
    items: int = 1
    batch: int = 1
    matrix: Matrix | None = None


class Parameters:
    """Gives each matrix and vector a place when it is first asked for. A missing vector is address 0."""

    def __init__(self, isa: Isa) -> None:
        self._isa, self._arena = isa, Arena(huge_pages=True)
        self._matrices: dict[Weight, Matrix] = {}
        self._vectors: dict[Hashable, Address] = {}
        self._merged: dict[Weight, Weight] = {}

    def merge_scales(self, weights: Iterable[Weight], threads: int, progress: Progress) -> None:
        """Q2_0 holds each scale of a ternary model twice. Comes before any matrix is given its place.

        Activations are rounded in blocks as wide as the weights'. A wider block would spread an outlier's
        error further, so this is only for rotated matrices, whose inputs have none.
        """

        def merge(weight: Weight) -> None:
            self._merged[weight] = weight.without_repeated_scales()

        wanted = [each for each in weights if each.rotation and each.layout == FORMATS["Q2_0"].layout]
        _read_each(dict.fromkeys(wanted), merge, threads, partial(progress, "Reading scales"))

    def matrix(self, weight: Weight) -> Matrix:
        if weight not in self._matrices:
            tiling = Tiling(self._merged.get(weight, weight).layout, self._isa)
            stride = tiling.strip_bytes(weight)
            memory = self._arena.take(tiling.strips(weight) * stride)
            self._matrices[weight] = Matrix(tiling, memory, Rows(address_of(memory), stride))
        return self._matrices[weight]

    def norm(self, norm: Norm | None) -> tuple[Address, float]:
        return (0, 0.0) if norm is None else (self.vector(norm, norm.gain), norm.epsilon)

    def signs(self, rotation: Rotation | None) -> Address:
        return 0 if rotation is None else self.vector(rotation, rotation.signs)

    def bias(self, layer: Linear, start: int, stop: int) -> Address:
        return 0 if layer.bias is None else self.vector((layer, start), layer.bias[start:stop])

    def pack(self, threads: int, progress: Progress) -> None:
        """Read the weights into their matrices."""

        def pack(weight: Weight) -> None:
            matrix = self._matrices[weight]
            matrix.tiling.pack(self._merged.get(weight, weight), matrix.memory)

        _read_each(self._matrices, pack, threads, partial(progress, "Loading weights"))

    def vector(self, key: Hashable, values: Floats) -> Address:
        if key not in self._vectors:
            self._vectors[key] = self._arena.keep(padded(values).tobytes())
        return self._vectors[key]


def _read_each(
    weights: Collection[Weight],
    read: Callable[[Weight], None],
    threads: int,
    show: Callable[[int, int], None],
) -> None:
    sizes = [weight.rows * weight.columns for weight in weights]
    with ThreadPoolExecutor(min(threads, _MOST_READERS)) as pool:
        for _, done in zip(pool.map(read, weights), accumulate(sizes), strict=True):
            show(done, sum(sizes))


def padded(vector: Floats) -> Floats:
    """A copy that tiles may overhang."""
    return np.concatenate([vector, np.zeros(SPARE_COLUMNS)], dtype=np.float32)


def linear_kernels(tiling: Tiling, rotation: Rotation | None) -> tuple[Kernel, Kernel]:
    """The kernel that prepares the input, and the one that multiplies."""
    preparing = tiling.activations, rotation.block if rotation else 0
    return Kernel("activations.make_prepare", preparing), Kernel("matmul.make_matmul", (tiling,))


def linear_calls(
    parameters: Parameters,
    x: Tensor,
    layer: Linear,
    y: Tensor,
    workspace: Callable[[int, int], Rows],
    *,
    adds: bool,
) -> list[Call]:
    """Write the layer's result to `y`, or add it. `workspace(number, stride)` holds a form of `x`."""
    calls, first_row = [], 0
    prepared: dict[tuple[Activations, Rotation | None], Rows] = {}
    if layer.norm is None and x.rows != y.rows:
        prepared[Activations(Method.FLOATS), None] = x.rows
    for weight in layer.weights:  # first, since `y` may be `x`
        tiling = parameters.matrix(weight).tiling
        if (form := (tiling.activations, weight.rotation)) not in prepared:
            prepared[form] = workspace(len(prepared), tiling.activations.row_bytes(x.columns))
            factors = *parameters.norm(layer.norm), parameters.signs(weight.rotation)
            preparing = abi.PrepareArguments(x.rows, x.columns, *factors, prepared[form])
            calls.append(Call(linear_kernels(tiling, weight.rotation)[0], preparing, x.counter))
    for index, weight in enumerate(layer.weights):
        matrix = parameters.matrix(weight)
        tiling, source = matrix.tiling, prepared[matrix.tiling.activations, weight.rotation]
        strips, batch = tiling.strips(weight), _batch(tiling, source.stride)
        bias = parameters.bias(layer, first_row, first_row + weight.rows)
        finish = (
            (Finish.SILU, Finish.MULTIPLY)[index] if layer.gated else Finish.ADD if adds else Finish.STORE
        )
        # A last strip's overhang adds zeros, or is overwritten by the next weight's results.
        target = Rows(y.rows.start + 4 * first_row, y.rows.stride)
        arguments = abi.MatmulArguments(
            matrix.strips, strips, x.columns, source, x.counter, batch, bias, finish, target
        )
        calls.append(Call(linear_kernels(tiling, None)[1], arguments, x.counter, strips, batch, matrix))
        first_row += 0 if layer.gated else weight.rows
    return calls


def _batch(tiling: Tiling, row_bytes: int) -> int:
    tallest = tiling.shape.heights[-1]
    return min(max(_BATCH_BYTES // row_bytes, _SMALLEST_BATCH), _LARGEST_BATCH) // tallest * tallest
