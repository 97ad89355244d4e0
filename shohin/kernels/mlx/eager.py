"""The eager operations, in float32: image networks' activations can pass half precision's range."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from shohin.kernels.arrays import QUERY_TILE, ArrayOps
from shohin.kernels.backend import Progress
from shohin.kernels.eager import Heads, Indices
from shohin.kernels.layers import Linear, Norm
from shohin.kernels.mlx.device import MlxDevice, queue, upload
from shohin.kernels.mlx.linear import Linears
from shohin.kernels.weights import Coding, Floats


class MlxOps(ArrayOps):
    def __init__(self, device: MlxDevice, layers: Sequence[Linear], progress: Progress) -> None:
        super().__init__(mx)
        self._device = device
        self._linears = Linears(device, Coding.F32)
        self._linears.load(layers, progress)

    def wait(self, x: mx.array) -> None:
        mx.eval(x)
        self._device.trim_cache()

    def linear(self, x: mx.array, layer: Linear, residual: mx.array | None = None) -> mx.array:
        return self._linears.apply(x, layer, residual)

    def normalise(self, x: mx.array, norm: Norm | None) -> mx.array:
        return x if norm is None else mx.fast.rms_norm(x, self.upload(norm.gain), norm.epsilon)

    def modulate(self, x: mx.array, gain: Floats, bias: Floats, epsilon: float) -> mx.array:
        return mx.fast.layer_norm(x, self.upload(gain), self.upload(bias), epsilon)

    def attend_segment(self, qkv: mx.array, heads: Heads, visible: Indices | None) -> mx.array:
        """A tile of queries at a time, since for some head sizes MLX holds all of a call's scores."""
        rows, first_value = len(qkv), heads.count + heads.kv_count
        split = qkv.reshape(1, rows, -1, heads.size).swapaxes(1, 2)
        queries, keys, values = mx.split(split, [heads.count, first_value], axis=1)
        tiles: list[mx.array] = []
        for start in range(0, rows, QUERY_TILE):
            tile = slice(start, start + QUERY_TILE)
            mask = None if visible is None else upload(np.arange(rows) < visible[tile, None])
            mixed = mx.fast.scaled_dot_product_attention(
                queries[:, :, tile], keys, values, scale=heads.size**-0.5, mask=mask
            )
            queue(mixed)  # or MLX would be free to compute every tile's scores first
            tiles.append(mixed[0].swapaxes(0, 1))
        return mx.concatenate(tiles).reshape(rows, -1)

    def close(self) -> None:
        mx.synchronize()
        self._linears.clear()
        self._device.release(self)
