"""The GPU's `EagerOps`: products on the matmul kernel, and everything else on the device's array module."""

from collections.abc import Sequence

import numpy as np

from shohin.errors import BackendError, ModelError
from shohin.kernels.arrays import Array, ArrayOps
from shohin.kernels.backend import Progress
from shohin.kernels.cuda import tiling
from shohin.kernels.cuda.arithmetic import Arithmetic, Products
from shohin.kernels.cuda.device import CudaDevice
from shohin.kernels.cuda.kernels import Launch, record, round_up
from shohin.kernels.cuda.parameters import Parameters, matrices
from shohin.kernels.cuda.tiles import TILE_COLUMNS
from shohin.kernels.layers import Linear
from shohin.kernels.weights import Floats

BAND_ROWS = 1 << 15  # to a launch, which keeps its grid and its 32-bit indices within their limits
_SMALLEST_PEAK = 1e-15  # keeps its inverse square finite
_SQUARE_PARTS = 4  # the fewest that the kernel reads
_USUAL_ROWS = 1, 512, 4096  # whose kernels are compiled ahead of their use


class CudaOps(ArrayOps):
    def __init__(
        self, device: CudaDevice, products: Products, layers: Sequence[Linear], progress: Progress
    ) -> None:
        arithmetic = Arithmetic(products if products is Products.WGMMA else Products.F16)  # never bytes
        self._queue = device.open_array_queue()
        super().__init__(self._queue.xp)
        self._matrices = {layer: matrices(layer) for layer in layers}
        wanted = [matrix for each in self._matrices.values() for matrix in each]
        try:
            self._parameters = Parameters(self._queue, device.multiprocessors, wanted, progress, arithmetic)
            kernels = {self._parameters.product(each, rows).kernel for each in wanted for rows in _USUAL_ROWS}
            device.compile({tiling.GATHER, *kernels}, progress)
        except BaseException:
            self._queue.close()
            raise

    def download(self, x: Array) -> Floats:
        return self._queue.to_host(x)

    def linear(self, x: Array, layer: Linear, residual: Array | None = None) -> Array:
        if layer not in self._matrices:
            raise BackendError("the layer was not loaded, or has been closed")
        if x.shape[1] != layer.columns:
            raise ModelError(f"a layer expects {layer.columns} columns and gets {x.shape[1]}")
        y = self.xp.empty((len(x), layer.rows), np.float32)
        for start in range(0, len(x), BAND_ROWS):
            band = slice(start, start + BAND_ROWS)
            self._multiply(self.normalise(x[band], layer.norm), layer, y[band])
        if residual is not None:
            y += residual
        return y

    def close(self) -> None:
        self._matrices = {}
        self._queue.close()

    def _multiply(self, x: Array, layer: Linear, y: Array) -> None:
        address, count = self._queue.address, self.xp.full(1, len(x), np.int32)
        operands, squares = self._operands(x, count)
        column = 0
        for matrix in self._matrices[layer]:
            launch = self._parameters.product(
                matrix,
                len(x),
                tokens=address(count),
                operands=address(operands),
                squares=address(squares),
                parts=_SQUARE_PARTS,
                inverse_width=1,
                gain_scale=1,
                bias=self._parameters.bias(layer),
                gates=address(y) if layer.gated and column else 0,
                first_column=0 if layer.gated else column,
                output=record("Output")(values=address(y), width=layer.rows),
            )
            self._queue.launch(launch)
            column += matrix.rows

    def _operands(self, x: Array, count: Array) -> tuple[Array, Array]:
        """Each row divided by its peak, so that it fits half precision however large or small it is.

        The kernel divides its results by the root of the second array, which thus restores the peaks.
        """
        xp, address, (rows, width) = self.xp, self._queue.address, x.shape
        padded = round_up(rows, tiling.MAX_BLOCK_TOKENS)
        peaks = xp.maximum(xp.abs(x).max(axis=1, keepdims=True), _SMALLEST_PEAK)
        squares = xp.zeros((padded, _SQUARE_PARTS), np.float32)
        squares[:rows, :1] = 1 / (peaks * peaks)
        values = xp.ascontiguousarray(x / peaks, np.float32)
        operands = xp.zeros((padded, round_up(width, TILE_COLUMNS)), np.float16)
        in_slabs = self._parameters.takes_slabs(rows, width)
        output = record("Output")(operands=address(operands), width=width, in_slabs=in_slabs)
        arguments = record("Gather")(count=address(count), values=address(values), output=output)
        self._queue.launch(Launch(tiling.GATHER, (rows, 1, 1), arguments))
        return operands, squares
