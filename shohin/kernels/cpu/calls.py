"""A network's constants in memory, and the kernel calls that apply a linear layer."""

import ctypes
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from shohin.kernels.backend import Progress
from shohin.kernels.cpu import abi
from shohin.kernels.cpu.abi import Address, Finish, Kernel, Rows
from shohin.kernels.cpu.isa import Isa
from shohin.kernels.cpu.memory import Arena
from shohin.kernels.cpu.tiling import Activations, Method, Tiling, tilings_of
from shohin.kernels.layers import Linear, Norm
from shohin.kernels.rotation import Rotation
from shohin.kernels.weights import Floats, Weight

SPARE_ROWS, SPARE_COLUMNS = 8, 64  # the most by which a tile overhangs a tensor
_BATCH_BYTES = 192 << 10  # of activations, which stay in a core's L2 cache while strips stream past
_SMALLEST_BATCH = 16
_TRIPLES_BATCH = 32  # the sums of more tokens would leave the L1 cache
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
    streams: Rows


class Call(NamedTuple):
    kernel: Kernel
    arguments: tuple[Any, ...]
    counter: Address
    items: int = 1
    batch: int = 1
    matrix: Matrix | None = None


class Parameters:
    """Holds the matrices, and gives each vector a place when it is first asked for. A missing one is at 0."""

    def __init__(
        self,
        isa: Isa,
        threads: int,
        weights: Iterable[Weight],
        progress: Progress,
        arena: Arena | None = None,
    ) -> None:
        self._isa, self.threads = isa, threads
        self._arena, self._taking = arena or Arena(huge_pages=True), threading.Lock()
        self._vectors: dict[Hashable, Address] = {}
        self.matrices: dict[Weight, Matrix] = {}
        sizes = {weight: weight.rows * weight.columns for weight in weights}
        with ThreadPoolExecutor(min(threads, _MOST_READERS)) as pool:
            loading = zip(sizes, pool.map(self._load, sizes), accumulate(sizes.values()), strict=True)
            for weight, matrix, done in loading:
                self.matrices[weight] = matrix
                progress("Loading weights", done, sum(sizes.values()))

    @cached_property
    def scratch(self) -> Rows:
        """For each thread, the memory in which it looks sums up."""
        return self._arena.rows(self.threads, abi.LOOKUP_BYTES * self._isa.lookup_tokens)

    def norm(self, norm: Norm | None) -> tuple[Address, float]:
        return (0, 0.0) if norm is None else (self.vector(norm, norm.gain), norm.epsilon)

    def signs(self, rotation: Rotation | None) -> Address:
        return 0 if rotation is None else self.vector(rotation, rotation.signs)

    def bias(self, layer: Linear, start: int, stop: int) -> Address:
        return 0 if layer.bias is None else self.vector((layer, start), layer.bias[start:stop])

    def vector(self, key: Hashable, values: Floats) -> Address:
        if key not in self._vectors:
            self._vectors[key] = self._arena.keep(padded(values).tobytes())
        return self._vectors[key]

    def _load(self, weight: Weight) -> Matrix:
        attempts = (self._pack(weight, tiling) for tiling in tilings_of(weight, self._isa))
        return next(filter(None, attempts))

    def _pack(self, weight: Weight, tiling: Tiling) -> Matrix | None:
        """A tiling that does not suit the matrix nearly always fails at once, before it takes memory."""
        stride, streams = tiling.stream_bytes(weight), None
        for start, stored in weight.pieces(tiling.shape.lanes):
            if (blocks := tiling.adopt(stored, weight.layout)) is None:
                return None
            if streams is None:
                with self._taking:
                    streams = self._arena.take(self._isa.streams * stride).reshape(-1, stride)
            tiling.pack(blocks, start, weight.columns, streams)
        assert streams is not None
        return Matrix(tiling, Rows(self._arena.address(streams), stride))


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
        tiling = parameters.matrices[weight].tiling
        if (form := (tiling.activations, weight.rotation)) not in prepared:
            prepared[form] = workspace(len(prepared), tiling.activations.row_bytes(x.columns))
            factors = *parameters.norm(layer.norm), parameters.signs(weight.rotation)
            preparing = abi.PrepareArguments(x.rows, x.counter, x.columns, *factors, prepared[form])
            pieces = -(
                -x.columns // max(abi.PREPARED_COLUMNS, weight.rotation.block if weight.rotation else 0)
            )
            calls.append(Call(linear_kernels(tiling, weight.rotation)[0], preparing, x.counter, pieces))
    for index, weight in enumerate(layer.weights):
        matrix = parameters.matrices[weight]
        tiling, source = matrix.tiling, prepared[matrix.tiling.activations, weight.rotation]
        strips, batch = tiling.strips(weight), _batch(tiling, source.stride)
        bias = parameters.bias(layer, first_row, first_row + weight.rows)
        finish = (
            (Finish.SILU, Finish.MULTIPLY)[index] if layer.gated else Finish.ADD if adds else Finish.STORE
        )
        # A last strip's overhang adds zeros, or is overwritten by the next weight's results.
        target = Rows(y.rows.start + 4 * first_row, y.rows.stride)
        team = parameters.threads, parameters.scratch if tiling.lookup_tokens else Rows(0, 0)
        arguments = abi.MatmulArguments(
            matrix.streams, strips, x.columns, source, x.counter, batch, *team, bias, finish, target
        )
        calls.append(Call(linear_kernels(tiling, None)[1], arguments, x.counter, strips, batch, matrix))
        first_row += 0 if layer.gated else weight.rows
    return calls


def _batch(tiling: Tiling, row_bytes: int) -> int:
    if tiling.lookup_tokens:
        return tiling.lookup_tokens
    if tiling.method is Method.TRIPLES:
        return _TRIPLES_BATCH
    tallest, row_bytes = tiling.shape.heights[-1], row_bytes // (2 if tiling.activations.halved_from else 1)
    return min(max(_BATCH_BYTES // row_bytes, _SMALLEST_BATCH), abi.LARGEST_BATCH) // tallest * tallest
