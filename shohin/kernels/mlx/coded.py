"""Weights that no affine pack can hold: FP8, codes with uneven levels, and groups of 16.

They keep their own planes and scales. Custom kernels read them, with stock operations to fall back on.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from shohin.errors import BackendError
from shohin.kernels.mlx.device import SIMD_LANES, Kernel, MlxDevice, unpack, upload
from shohin.kernels.mlx.matrices import load_parts, words_of
from shohin.kernels.weights import Blocks, Coding, Layout, Weight, dequantize, pack_codes

_PARTS = ("low", "high", "scales", "offsets", "sub_scales", "sub_offsets")
_PART_TYPES = (mx.uint32, mx.uint32, mx.float16, mx.float16, mx.int8, mx.int8)
_CODINGS = (Coding.INTEGER, Coding.NONLINEAR, Coding.E4M3, Coding.E5M2)  # as coded.metal numbers them
_RUN = 16  # weights that a thread reads at once
_SIMDS, _SIMD_ROWS, _TOKEN_TILE = 2, 4, 4
_FEW_TOKENS = 16  # beyond this it pays to expand the weights once, for MLX's own product
_SLAB_WEIGHTS = 1 << 24  # expanded at once
_SMALLEST_BUFFER = 8  # MLX passes a smaller array in an address space that the kernels do not take


class CodedMatrix:
    def __init__(self, weights: Sequence[Weight], device: MlxDevice) -> None:
        self._layout = layout = weights[0].layout
        if (layout.group or layout.block) % _RUN or layout.bits < 2:
            raise BackendError(f"the MLX back end has no kernel for weights in {layout}")
        self._device = device
        self._height, self._columns = sum(weight.rows for weight in weights), weights[0].columns
        arrays = load_parts(weights, lambda blocks: list(_named_parts(blocks).values()))
        self._parts = dict(zip(_named_parts(weights[0].read(0, 1)), arrays, strict=True))
        self._levels = _levels(layout)
        self._has_kernels = False

    def probe_kernels(self) -> None:
        """Use the custom kernels from now on, if they pass."""
        layout = self._layout
        scales = f"{layout.scale_type} scales for blocks of {layout.block} and groups of {layout.group}"
        name = f"kernel for {layout.bits}-bit {layout.coding} weights with {scales}"
        self._has_kernels = (
            self._device.custom_kernels
            and min(part.size for part in self._parts.values()) >= _SMALLEST_BUFFER
            and self._device.passes(f"{name}, {self._columns} wide,", self._compare, "stock operations")
        )

    def multiply(self, x: mx.array) -> mx.array:
        x, custom = x.astype(mx.float32), self._has_kernels and self._device.custom_kernels
        if custom and len(x) <= _FEW_TOKENS:
            return self._multiply_few(x)
        stride = max(1, _SLAB_WEIGHTS // self._columns)
        slabs = [slice(start, min(start + stride, self._height)) for start in range(0, self._height, stride)]
        return mx.concatenate([x @ (self._expand if custom else self.rows)(slab).T for slab in slabs], axis=1)

    def rows(self, indices: mx.array | slice) -> mx.array:
        layout, parts = self._layout, {name: part[indices] for name, part in self._parts.items()}
        codes = unpack(parts["low"], layout.planes[0])
        if "high" in parts:
            codes |= unpack(parts["high"], layout.planes[1]) << layout.planes[0]

        def factors(name: str) -> mx.array:
            per_block = parts[name].astype(mx.float32)[..., None, None]
            if not layout.group:
                return per_block
            return per_block * parts[f"sub_{name}"].reshape(*per_block.shape[:2], -1, 1)

        scales = factors("scales")
        weights = self._levels[codes].reshape(*scales.shape[:3], -1) * scales
        return (weights + factors("offsets") if layout.has_offsets else weights).flatten(1)

    def _multiply_few(self, x: mx.array) -> mx.array:
        tile, threads = 1 if len(x) == 1 else _TOKEN_TILE, _SIMDS * SIMD_LANES
        return self._multiply_kernel(
            inputs=[*self._inputs, x],
            template=[("TOKENS", tile)],
            grid=(threads * -(-self._height // (_SIMDS * _SIMD_ROWS)), -(-len(x) // tile), 1),
            threadgroup=(threads, 1, 1),
            output_shapes=[(len(x), self._height)],
            output_dtypes=[mx.float32],
        )[0]

    def _expand(self, rows: slice) -> mx.array:
        first, end = (row * self._columns // _RUN for row in (rows.start, rows.stop))
        threads = 8 * SIMD_LANES
        return self._expand_kernel(
            inputs=[*self._inputs, mx.array([first, end], mx.uint32)],
            grid=(threads * -(-(end - first) // threads), 1, 1),
            threadgroup=(threads, 1, 1),
            output_shapes=[(rows.stop - rows.start, self._columns)],
            output_dtypes=[mx.float32],
        )[0]

    def _compare(self) -> Iterator[tuple[mx.array, mx.array]]:
        last_rows = slice(max(0, self._height - 37), self._height)
        expected = self.rows(last_rows)
        yield self._expand(last_rows), expected
        for tokens in (1, _TOKEN_TILE + 1):
            x = upload(np.random.default_rng(0).standard_normal((tokens, self._columns), np.float32))
            yield self._multiply_few(x)[:, last_rows], x @ expected.T

    @cached_property
    def _inputs(self) -> list[mx.array]:
        """A part that the layout lacks is never read, but must be there for the source to compile."""
        named = zip(_PARTS, _PART_TYPES, strict=True)
        inputs = [self._parts.get(name, mx.zeros(_SMALLEST_BUFFER, dtype)) for name, dtype in named]
        mx.eval(inputs)
        return [*inputs, self._levels]

    @cached_property
    def _multiply_kernel(self) -> Kernel:
        return self._kernel("multiply", "x")

    @cached_property
    def _expand_kernel(self) -> Kernel:
        return self._kernel("expand", "bounds")

    def _kernel(self, name: str, last_input: str) -> Kernel:
        layout = self._layout
        constants = {
            "CODING": _CODINGS.index(layout.coding),
            "LOW_BITS": layout.planes[0],
            "HIGH_BITS": layout.bits - layout.planes[0],
            "CODE_STEP": layout.step,
            "CODE_ZERO": layout.zero,
            "BLOCK_RUNS": layout.block // _RUN,
            "GROUP_RUNS": (layout.group or layout.block) // _RUN,
            "HAS_GROUPS": layout.group > 0,
            "HAS_OFFSETS": layout.has_offsets,
            "SIMDS": _SIMDS,
            "SIMD_ROWS": _SIMD_ROWS,
        }
        return self._device.kernel(["coded", name], constants, [*_PARTS, "levels", last_input], ["out"])


def _named_parts(blocks: Blocks) -> dict[str, NDArray[Any]]:
    low, high = [*map(words_of, blocks.planes), None][:2]
    return {
        name: part for name, part in zip(_PARTS, (low, high, *blocks[1:]), strict=True) if part is not None
    }


def _levels(layout: Layout) -> mx.array:
    """The number that each code stands for."""
    return upload(
        dequantize(layout, Blocks(pack_codes(np.arange(256, dtype=np.uint8)[None], layout.planes)))[0]
    )
