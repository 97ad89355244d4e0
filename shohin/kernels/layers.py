"""The layers that an architecture is made of. They describe weights; a back end holds its own copies.

Kernels take raw addresses, so each layer checks its shapes here, once, for all back ends.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shohin.errors import ModelError
from shohin.kernels.weights import Floats, Weight

COLUMN_MULTIPLE = 32
HEAD_SIZE_MULTIPLE = 16
MAX_HEAD_SIZE = 256


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ModelError(message)


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS normalisation: x / sqrt(mean(x²) + epsilon) * gain."""

    gain: Floats
    epsilon: float


@dataclass(frozen=True, eq=False)
class Linear:
    """norm(x) times each of `weights`, with the results side by side, plus `bias`.

    A gated layer has two weights of one shape and no bias, and gives silu(first) * second.
    The weights may differ in layout.
    """

    weights: tuple[Weight, ...]
    norm: Norm | None = None
    bias: Floats | None = None
    gated: bool = False

    def __post_init__(self) -> None:
        columns = self.columns
        _require(all(w.columns == columns and w.rows > 0 for w in self.weights), "matrices differ in width")
        _require(
            columns > 0 and all(columns % max(COLUMN_MULTIPLE, w.layout.block) == 0 for w in self.weights),
            f"a matrix's width, {columns}, is not a multiple of {COLUMN_MULTIPLE} and of its block size",
        )
        _require(self.norm is None or self.norm.gain.shape == (columns,), "a norm does not fit its matrix")
        _require(self.bias is None or self.bias.shape == (self.rows,), "a bias does not fit its matrix")
        if self.gated:
            _require([w.rows for w in self.weights] == [self.rows] * 2, "gate and up differ in shape")
            _require(self.bias is None, "a gated layer cannot have a bias")

    @property
    def columns(self) -> int:
        return self.weights[0].columns

    @property
    def rows(self) -> int:
        return self.weights[0].rows if self.gated else sum(weight.rows for weight in self.weights)


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotates each pair (i, i + head size / 2) by position * frequencies[i] and scales it by `magnitude`."""

    frequencies: NDArray[np.float64]
    magnitude: float = 1.0

    def table(self, positions: NDArray[np.number]) -> Floats:
        """For each position, the cosines and then the sines."""
        angles = positions[:, None] * self.frequencies
        return np.asarray(np.hstack([np.cos(angles), np.sin(angles)]) * self.magnitude, np.float32)


@dataclass(frozen=True, eq=False)
class Attention:
    """Causal attention over rows of queries, keys and values, laid side by side in that order.

    Queries and keys are normalised per head if there are norms, then rotated. Keys and values are
    rounded to half precision and stored in the cache, and attention reads them from there.
    """

    layer: int  # its place in a KV page
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    query_norm: Norm | None = None
    key_norm: Norm | None = None

    def __post_init__(self) -> None:
        size = self.head_size
        _require(
            0 < size <= MAX_HEAD_SIZE and size % HEAD_SIZE_MULTIPLE == 0,
            f"head size {size} is not a multiple of {HEAD_SIZE_MULTIPLE} up to {MAX_HEAD_SIZE}",
        )
        _require(
            0 < self.kv_heads <= self.heads and self.heads % self.kv_heads == 0,
            f"{self.heads} heads cannot share {self.kv_heads} KV heads",
        )
        _require(self.rope.frequencies.shape == (size // 2,), "the rope frequencies do not fit the head size")
        for norm in (self.query_norm, self.key_norm):
            _require(norm is None or norm.gain.shape == (size,), "a query or key norm does not fit its head")

    @property
    def columns(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size
