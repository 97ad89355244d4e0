"""Weights in the forms that MLX multiplies by itself: plain floats, and its affine packs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from shohin.kernels.mlx.device import upload
from shohin.kernels.weights import FLOAT_TYPES, Blocks, Bytes, Coding, Floats, Layout, Weight, unpack_codes

MLX_TYPES = {Coding.F16: mx.float16, Coding.BF16: mx.bfloat16, Coding.F32: mx.float32}
_AFFINE_BITS = (1, 2, 3, 4, 5, 6, 8)
_AFFINE_GROUPS = (128, 64, 32)


class Matrix(Protocol):
    def multiply(self, x: mx.array) -> mx.array:
        """x times the transpose. If the two differ in type, the result is float32."""

    def rows(self, indices: mx.array) -> mx.array: ...


def load_parts(
    weights: Iterable[Weight], split: Callable[[Blocks], Sequence[NDArray[Any]]]
) -> list[mx.array]:
    """Put `weights` one above another, as the arrays into which `split` turns their rows."""
    pieces = [split(blocks) for weight in weights for _, blocks in weight.pieces()]
    return [upload(np.concatenate(part)) for part in zip(*pieces, strict=True)]


def on_host(x: mx.array) -> NDArray[Any]:
    """A view of contiguous floats. It asks nothing of the device, which may be a step ahead."""
    coding = next(coding for coding, dtype in MLX_TYPES.items() if dtype == x.dtype)
    return np.frombuffer(cast(bytes, x), FLOAT_TYPES[coding]).reshape(x.shape)


def words_of(plane: Bytes) -> NDArray[np.uint32]:
    return np.ascontiguousarray(plane).view(np.uint32)


class DenseMatrix:
    def __init__(self, weights: Sequence[Weight]) -> None:
        dtype = FLOAT_TYPES[weights[0].layout.coding]
        [self._values] = load_parts(weights, lambda rows: [np.ascontiguousarray(rows.planes[0]).view(dtype)])

    def multiply(self, x: mx.array) -> mx.array:
        return x @ self._values.T

    def rows(self, indices: mx.array) -> mx.array:
        return self._values[indices]


@dataclass(frozen=True)
class Packing:
    """MLX's form, in which a weight is scale * code + bias."""

    bits: int
    group: int
    factor_type: Coding  # of scales and biases

    @classmethod
    def of(cls, layout: Layout) -> "Packing | None":
        """The packing that holds `layout` without loss, if there is one."""
        groups = [group for group in _AFFINE_GROUPS if (layout.group or layout.block) % group == 0]
        if layout.coding is not Coding.INTEGER or layout.bits not in _AFFINE_BITS or not groups:
            return None
        # Without groups, steps and zeros are powers of two. So only a product or a sum needs more digits.
        needs_digits = layout.group or (layout.has_offsets and layout.zero)
        return cls(layout.bits, groups[0], Coding.F32 if needs_digits else layout.scale_type)


class AffineMatrix:
    def __init__(self, weights: Sequence[Weight], packing: Packing) -> None:
        self._layout, self._packing = weights[0].layout, packing
        self._groups = weights[0].columns // packing.group
        self._parts = load_parts(weights, lambda blocks: [self._words(blocks), *self._factors(blocks)])

    def multiply(self, x: mx.array) -> mx.array:
        words, scales, biases = self._parts
        return mx.quantized_matmul(x, words, scales, biases, True, self._packing.group, self._packing.bits)

    def rows(self, indices: mx.array) -> mx.array:
        words, scales, biases = (part[indices] for part in self._parts)
        return mx.dequantize(words, scales, biases, self._packing.group, self._packing.bits)

    def _words(self, blocks: Blocks) -> NDArray[np.uint32]:
        """The codes as one stream of bits. `mx.quantize` would choose scales of its own, and lose zeros."""
        bits = self._packing.bits
        if self._layout.planes == (bits,):
            return words_of(blocks.planes[0])
        codes = unpack_codes(blocks.planes, self._layout.planes)
        eights = np.zeros_like(codes[:, ::8], np.uint64)
        for index in range(8):
            eights |= codes[:, index::8].astype(np.uint64) << np.uint64(index * bits)
        return words_of(eights[..., None].view(np.uint8)[..., :bits].reshape(len(codes), -1))

    def _factors(self, blocks: Blocks) -> Iterator[NDArray[Any]]:
        assert blocks.scales is not None
        scales = self._by_group(blocks.scales, blocks.sub_scales)
        biases = scales * -self._layout.zero
        if blocks.offsets is not None:
            biases += self._by_group(blocks.offsets, blocks.sub_offsets)
        for factors in (scales * self._layout.step, biases):
            yield factors.astype(FLOAT_TYPES[self._packing.factor_type])

    def _by_group(self, factors: NDArray[Any], sub_factors: NDArray[np.int8] | None) -> Floats:
        def spread(numbers: NDArray[Any]) -> Floats:
            return numbers.astype(np.float32).repeat(self._groups // numbers.shape[1], axis=1)

        return spread(factors) if sub_factors is None else spread(factors) * spread(sub_factors)
