"""A network's weights and other constants on the device, each there once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shohin.kernels.backend import Progress
from shohin.kernels.cuda import tiling
from shohin.kernels.cuda.arithmetic import Arithmetic, Products
from shohin.kernels.cuda.device import Queue
from shohin.kernels.cuda.kernels import Launch, ceil_div, record
from shohin.kernels.cuda.tiles import TILE_COLUMNS, TILE_ROWS, TileFormat, interleave, tile
from shohin.kernels.cuda.tiling import PLAIN, Finishing
from shohin.kernels.layers import Linear, Norm, Rope
from shohin.kernels.rotation import Rotation
from shohin.kernels.trace import Node
from shohin.kernels.weights import Bytes, Coding, Floats, Weight

# Operands are not yet normalised, so with gains of at most 1/8 a residual stream can reach half a million
# before it leaves half precision.
_OPERAND_HEADROOM = 8


@dataclass(frozen=True)
class Matrix:
    """What one launch multiplies by: weights stacked in order, or else a gate and its partner row by row."""

    weights: tuple[Weight, ...]
    paired: bool = False

    @property
    def format(self) -> TileFormat:
        return TileFormat.of(self.weights[0].layout)

    @property
    def rows(self) -> int:
        return sum(weight.rows for weight in self.weights)

    @property
    def columns(self) -> int:
        return self.weights[0].columns

    @property
    def size(self) -> int:
        return self.format.matrix_bytes(self.rows, self.columns)

    def finishing(self, products: Products) -> Finishing:
        """Of the operands that it takes."""
        return Finishing(self.weights[0].rotation, self.format.products(products))

    def tiles(self) -> Iterator[Bytes]:
        if self.paired:
            gate, up = self.weights
            for (_, gates), (_, ups) in zip(gate.pieces(TILE_ROWS), up.pieces(TILE_ROWS), strict=True):
                yield tile(gate.layout, interleave(gates, ups), self.columns)
            return
        for weight in self.weights:
            yield from (tile(weight.layout, blocks, self.columns) for _, blocks in weight.pieces(TILE_ROWS))


def matrices(layer: Linear) -> list[Matrix]:
    """As few as the layouts and rotations of the layer's weights allow."""
    first, *others = layer.weights
    if layer.gated:
        alike = _are_alike(first, others[0])
        return [Matrix(layer.weights, paired=True)] if alike else [Matrix((each,)) for each in layer.weights]
    runs = [[first]]
    for weight in others:
        if _are_alike(weight, runs[-1][-1]) and runs[-1][-1].rows % TILE_ROWS == 0:
            runs[-1].append(weight)
        else:
            runs.append([weight])
    return [Matrix(tuple(run)) for run in runs]


def _are_alike(first: Weight, second: Weight) -> bool:
    return first.layout == second.layout and first.rotation is second.rotation


def all_matrices(nodes: Sequence[Node]) -> list[Matrix]:
    """Each matrix once; a tied embedding equals the head's."""
    tables = [Matrix((node.layer,)) for node in nodes if isinstance(node.layer, Weight)]
    products = [each for node in nodes if isinstance(node.layer, Linear) for each in matrices(node.layer)]
    return list(dict.fromkeys(tables + products))


class Parameters:
    """Gives device addresses. Vectors are uploaded when first asked for, and a missing one is address 0."""

    def __init__(
        self,
        queue: Queue,
        multiprocessors: int,
        wanted: Sequence[Matrix],
        progress: Progress,
        arithmetic: Arithmetic,
    ) -> None:
        self._queue, self._multiprocessors, self._arithmetic = queue, multiprocessors, arithmetic
        self.matrices: dict[Matrix, int] = {}
        self._addresses: dict[object, int] = {}
        self._gain_scales: dict[Norm, float] = {}
        total = sum(matrix.size for matrix in wanted)
        first = address = queue.allocate(total, zeroed=False)  # one for all, since the driver rounds each up
        for matrix in wanted:
            self.matrices[matrix] = address
            for tiles in matrix.tiles():
                queue.upload(address, tiles)
                address += tiles.nbytes
                progress("Loading weights", address - first, total)
            if (form := matrix.format).coding is Coding.TRITS:
                arguments = record("Recode")(weights=self.matrix(matrix))
                queue.launch(
                    Launch(tiling.recode_kernel(form), (matrix.size // form.tile_bytes, 1, 1), arguments)
                )

    def matrix(self, matrix: Matrix) -> int:
        return self.matrices[matrix]

    def product(
        self, matrix: Matrix, most_tokens: int, finishing: Finishing = PLAIN, **fields: object
    ) -> Launch:
        """A launch of matmul.cu. `finishing` is its output's, and `fields` are its other arguments."""
        arguments = record("Matmul")(
            weights=self.matrix(matrix),
            rows=matrix.rows,
            column_tiles=ceil_div(matrix.columns, TILE_COLUMNS),
            paired=matrix.paired,
            **fields,
        )
        form, products = matrix.format, matrix.format.products(self._arithmetic.products)
        if self.takes_slabs(most_tokens, matrix.columns):
            options = tiling.slab_tilings(form, self._arithmetic.order)
        else:
            options = tiling.tilings(form, products, self._arithmetic.order, most_tokens)
        cut = tiling.choose_tiling(options, matrix.rows, most_tokens, self._multiprocessors)
        return Launch(cut.kernel(form, products, finishing), cut.grid(matrix.rows, most_tokens), arguments)

    def takes_slabs(self, most_tokens: int, columns: int) -> bool:
        return tiling.takes_slabs(self._arithmetic.products, most_tokens, columns)

    def bias(self, layer: Linear) -> int:
        return 0 if layer.bias is None else self.floats(layer, layer.bias)

    def gain(self, norm: Norm | None) -> int:
        return 0 if norm is None else self.floats(norm, norm.gain)

    def factors(self, norm: Norm | None, rotation: Rotation | None) -> int:
        """The gain divided by `gain_scale`, times the signs divided by the root of their block."""
        if (key := (norm, rotation)) in self._addresses or key == (None, None):
            return self._addresses.get(key, 0)
        gain = norm.gain / self.gain_scale(norm) if norm else 1
        signs = rotation.signs / np.sqrt(rotation.block) if rotation else 1
        return self.floats(key, np.asarray(gain * signs))

    def gain_scale(self, norm: Norm) -> float:
        if norm not in self._gain_scales:
            self._gain_scales[norm] = _OPERAND_HEADROOM * float(np.abs(norm.gain).max()) or 1.0
        return self._gain_scales[norm]

    def turns(self, rope: Rope) -> int:
        """Frequencies in 2^-64 of a turn, whose products with positions are exact where float32's are not."""
        return self._vector(rope, (rope.frequencies / (2 * np.pi) % 1 * 2.0**64).astype(np.uint64))

    def floats(self, key: object, vector: Floats) -> int:
        return self._vector(key, np.ascontiguousarray(vector, np.float32))

    def _vector(self, key: object, vector: NDArray[Any]) -> int:
        if key not in self._addresses:
            self._addresses[key] = self._queue.allocate(vector.nbytes, zeroed=False)
            self._queue.upload(self._addresses[key], vector)
        return self._addresses[key]
