"""A file's tensors, handed out by name. Each must be there, with the shape that its place needs."""

from collections.abc import Mapping

import numpy as np

from shohin.errors import ModelError
from shohin.kernels.weights import Floats, Weight
from shohin.models.checkpoint import Tensor


class Inventory:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._unused = dict(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._unused

    def rows(self, name: str) -> int:
        return next(iter(self._find(name).shape), 1)

    def take(self, name: str, *shape: int) -> Weight:
        tensor = self._find(name)
        if tensor.shape != shape:
            raise ModelError(f"tensor {tensor.name!r} has shape {tensor.shape} where the model needs {shape}")
        return self._unused.pop(name).weight

    def vector(self, name: str, *shape: int) -> Floats:
        """A tensor that is small enough to keep as floats."""
        values = self.take(name, *shape).to_floats().reshape(shape)
        if not np.isfinite(values).all():
            raise ModelError(f"tensor {name!r} holds a value that is not finite")
        return values

    def refuse_leftovers(self, network: str) -> None:
        if self._unused:
            raise ModelError(f"tensor {next(iter(self._unused.values())).name!r} has no place in {network}")

    def _find(self, name: str) -> Tensor:
        if name not in self._unused:
            raise ModelError(f"tensor {name!r} is missing")
        return self._unused[name]
