"""The eager operations in NumPy, with each matrix expanded to float32 when it is first used."""

from functools import cache

import numpy as np

from shohin.kernels.arrays import ArrayOps
from shohin.kernels.layers import Linear
from shohin.kernels.weights import Floats, Weight


class ReferenceOps(ArrayOps):
    def __init__(self) -> None:
        super().__init__(np)
        self.dense = cache(Weight.to_floats)

    def linear(self, x: Floats, layer: Linear, residual: Floats | None = None) -> Floats:
        x = self.normalise(x, layer.norm)
        parts = [x @ self.dense(weight).T for weight in layer.weights]
        y: Floats = self.silu(parts[0]) * parts[1] if layer.gated else np.hstack(parts)
        if layer.bias is not None:
            y = y + layer.bias
        return y if residual is None else y + residual

    def close(self) -> None:
        self.dense.cache_clear()
