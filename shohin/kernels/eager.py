"""Operations that run as they are called, for networks that keep no cache and whose row counts vary.

A tensor is a matrix of float32 on the device: a row for each token or pixel. Vectors come from the host.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from shohin.errors import ModelError
from shohin.kernels.layers import Linear, Norm
from shohin.kernels.weights import Floats

Tensor = TypeVar("Tensor")
Indices = NDArray[np.int32]


@dataclass(frozen=True)
class Heads:
    """How a row divides into queries, keys and values, laid side by side in that order."""

    count: int
    kv_count: int
    size: int

    def __post_init__(self) -> None:
        if self.size % 32:
            raise ModelError(f"head size {self.size} is not a multiple of 32")

    @property
    def columns(self) -> int:
        return (self.count + 2 * self.kv_count) * self.size


@dataclass(frozen=True, eq=False)
class GroupNorm:
    """Standardises each of `groups` runs of columns over all the rows, then applies `gain` and `bias`."""

    groups: int
    gain: Floats
    bias: Floats
    epsilon: float


class Gelu(Enum):
    """Either kind is x * sigmoid(x * p(x²)). A value lists the coefficients of p, the highest first.

    The exact kind's are a fit that is within 4e-6 of it everywhere, so that no back end needs an erf.
    """

    EXACT = (2.22526424e-6, -6.09344114e-5, -2.50952324e-4, 0.0729398614, 1.59565515)
    TANH = (0.0713548163, 1.59576912)


class EagerOps(Protocol[Tensor]):
    """Some layers' weights on a device. Use it from one thread, the one that loaded it.

    An argument that is "spent" may be overwritten, and must not be used again.
    """

    def upload(self, values: Floats) -> Tensor: ...

    def download(self, x: Tensor) -> Floats: ...

    def wait(self, x: Tensor) -> None:
        """Return once `x` is computed, which bounds the work that a device has queued."""

    def take(self, x: Tensor, rows: Indices) -> Tensor:
        """Row i of the result is the rows `rows[i]` of `x`, side by side. Row -1 is zeros."""

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """The rows of all the parts, in order."""

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        """Apply one of the loaded layers and add `residual`, which is spent."""

    def add_gated(self, x: Tensor, y: Tensor, gate: Floats) -> Tensor:
        """x + gate * y. `x` is spent."""

    def modulate(self, x: Tensor, gain: Floats, bias: Floats, epsilon: float) -> Tensor:
        """Standardise each row, then apply `gain` and `bias`."""

    def group_norm(self, x: Tensor, norm: GroupNorm, silu: bool) -> Tensor: ...

    def gelu(self, x: Tensor, kind: Gelu) -> Tensor:
        """`x` is spent."""

    def rotate(
        self, qkv: Tensor, heads: Heads, query_norm: Norm | None, key_norm: Norm | None, table: Tensor
    ) -> Tensor:
        """Normalise and rotate each query and key. `table` is as `Rope.table` makes it; `qkv` is spent."""

    def attend(
        self, qkv: Tensor, heads: Heads, visible: Indices | None = None, lengths: Indices | None = None
    ) -> Tensor:
        """Row i attends to the first `visible[i]` rows of its segment, or to all of them.

        The rows are one segment, or several of these `lengths`. No whole matrix of scores is held.
        """

    def close(self) -> None:
        """Release memory and threads."""
