"""The Hadamard rotation of a matrix's input, together with the norm before it.

It is computed in float32, since MLX's transform keeps its unscaled sums in the type of its input.
"""

from collections.abc import Iterator
from functools import cached_property, partial

import mlx.core as mx
import numpy as np

from shohin.kernels.layers import Norm
from shohin.kernels.mlx.device import SIMD_LANES, Kernel, MlxDevice, upload
from shohin.kernels.rotation import Rotation

_MOST_SIMDS = 8


class Rotator:
    """One custom kernel does what takes stock operations three or four."""

    def __init__(self, device: MlxDevice, rotation: Rotation, norm: Norm | None = None) -> None:
        self._device, self._block, self._norm = device, rotation.block, norm
        self._factors = upload(rotation.signs * norm.gain if norm else rotation.signs)
        self._epsilon = mx.array([norm.epsilon if norm else 0.0])
        self._simds = min(max(1, rotation.block // (4 * SIMD_LANES)), _MOST_SIMDS)
        self._has_kernel = False

    def probe_kernel(self, dtype: mx.Dtype) -> None:
        """Use the custom kernel from now on, if it passes."""
        work = "norm and rotation" if self._norm else "rotation"
        name = f"kernel for the {work} of {self._factors.size} columns by {self._block} in {dtype}"
        self._has_kernel = self._device.custom_kernels and self._device.passes(
            name, partial(self._compare, dtype), "stock operations"
        )

    def apply(self, x: mx.array) -> mx.array:
        return self._custom(x) if self._has_kernel and self._device.custom_kernels else self._stock(x)

    def undo(self, x: mx.array) -> mx.array:
        return self._transform(x.astype(mx.float32)) * self._factors

    def _stock(self, x: mx.array) -> mx.array:
        signed = mx.fast.rms_norm(x, self._factors, self._norm.epsilon) if self._norm else x * self._factors
        return self._transform(signed).astype(x.dtype)

    def _transform(self, x: mx.array) -> mx.array:
        return mx.hadamard_transform(x.reshape(-1, self._block)).reshape(x.shape)

    def _custom(self, x: mx.array) -> mx.array:
        threads = self._simds * SIMD_LANES
        return self._kernel(
            inputs=[x, self._factors, self._epsilon],
            template=[("T", x.dtype)],
            grid=(threads * (x.shape[1] // self._block), len(x), 1),
            threadgroup=(threads, 1, 1),
            output_shapes=[x.shape],
            output_dtypes=[x.dtype],
        )[0]

    def _compare(self, dtype: mx.Dtype) -> Iterator[tuple[mx.array, mx.array]]:
        rows = 3 * np.random.default_rng(0).standard_normal((3, self._factors.size), np.float32)
        x = upload(rows).astype(dtype)
        yield self._custom(x), self._stock(x)

    @cached_property
    def _kernel(self) -> Kernel:
        constants = {
            "COLUMNS": self._factors.size,
            "BLOCK": self._block,
            "HAS_NORM": self._norm is not None,
            "SIMDS": self._simds,
        }
        return self._device.kernel(["rotate"], constants, ["x", "factors", "epsilon"], ["out"])
