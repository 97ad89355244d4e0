"""Linear layers on the device, and the choice of a form for each matrix."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import mlx.core as mx
import numpy as np

from shohin.kernels.backend import Progress
from shohin.kernels.layers import Linear
from shohin.kernels.mlx.coded import CodedMatrix
from shohin.kernels.mlx.device import MlxDevice, upload
from shohin.kernels.mlx.matrices import MLX_TYPES, AffineMatrix, DenseMatrix, Matrix, Packing
from shohin.kernels.weights import Blocks, Coding, Floats, Layout, Weight


def activation_type(device: MlxDevice, weights: Sequence[Weight]) -> Coding:
    """MLX multiplies in the type of a matrix's scales, and would convert them at every step to any other.

    So on Metal a network computes in its weights' type if they have but one. The CPU build is several times
    faster in float32.
    """
    types = {_own_type(weight.in_bit_planes().layout) for weight in weights}
    return types.pop() if device.is_metal and len(types) == 1 else Coding.F32


def _own_type(layout: Layout) -> Coding:
    if not layout.block:
        return layout.coding
    return packing.factor_type if (packing := Packing.of(layout)) else Coding.F32


class Linears:
    """Some layers' weights. Those of a layer that share a layout are stacked, and multiplied at once."""

    def __init__(self, device: MlxDevice, activations: Coding) -> None:
        self.dtype = MLX_TYPES[activations]
        self._device, self._activations = device, activations
        self._matrices: dict[tuple[Weight, ...], Matrix] = {}
        self._layers: dict[Linear, tuple[list[Matrix], mx.array | None, mx.array | None]] = {}
        self._swiglu = device.fuse(_swiglu)

    def load(self, layers: Sequence[Linear], progress: Progress) -> None:
        for done, layer in enumerate(layers, 1):
            stacks = groupby(layer.weights, lambda weight: weight.layout)
            matrices = [self.matrix(*stack) for _, stack in stacks]
            gain = self.vector(layer.norm.gain) if layer.norm else None
            self._layers[layer] = matrices, gain, None if layer.bias is None else self.vector(layer.bias)
            progress("Loading weights", done, len(layers))

    def probe_kernels(self) -> None:
        for matrix in self._matrices.values():
            if isinstance(matrix, CodedMatrix):
                matrix.probe_kernels()

    def vector(self, values: Floats) -> mx.array:
        vector = upload(values).astype(self.dtype)
        mx.eval(vector)
        return vector

    def matrix(self, *weights: Weight) -> Matrix:
        """It is loaded once, so an embedding table that is also the head is stored once."""
        if weights not in self._matrices:
            self._matrices[weights] = self._load_matrix([weight.in_bit_planes() for weight in weights])
        return self._matrices[weights]

    def apply(self, x: mx.array, layer: Linear, residual: mx.array | None = None) -> mx.array:
        matrices, gain, bias = self._layers[layer]
        if layer.norm:
            x = mx.fast.rms_norm(x, gain, layer.norm.epsilon)
        y = mx.concatenate([matrix.multiply(x) for matrix in matrices], axis=1)
        if layer.gated:
            y = self._swiglu(*mx.split(y, 2, axis=1))
        if bias is not None:
            y = y + bias
        return y if residual is None else y + residual

    def clear(self) -> None:
        self._matrices.clear()
        self._layers.clear()

    def _load_matrix(self, weights: Sequence[Weight]) -> Matrix:
        layout = weights[0].layout
        if not layout.block:
            return DenseMatrix(weights)
        if not (packing := Packing.of(layout)):
            return CodedMatrix(weights, self._device)
        packing = replace(packing, factor_type=self._activations)
        if packing.bits == 1:  # MLX gained this width last of all
            name = f"1-bit {self._activations} product in groups of {packing.group}"
            if not self._device.passes(name, partial(_compare_one_bit, packing), "2 bits a weight"):
                packing = replace(packing, bits=2)
        return AffineMatrix(weights, packing)


def _swiglu(gate: mx.array, up: mx.array) -> mx.array:
    return gate * mx.sigmoid(gate) * up


def _compare_one_bit(packing: Packing) -> Iterator[tuple[mx.array, mx.array]]:
    """MLX has different kernels for looking rows up, for one token, for a few and for many."""
    random, rows, columns = np.random.default_rng(0), 64, 2048  # as wide as its fast kernels need
    blocks = Blocks(
        (random.integers(256, size=(rows, columns // 8), dtype=np.uint8),),
        random.integers(1, 8, (rows, columns // packing.group)).astype(np.float16),
    )
    weight = Weight(
        Layout(Coding.INTEGER, 1, packing.group, zero=1, step=2), rows, columns, lambda *_: blocks
    )
    matrix, expected = AffineMatrix([weight], packing), upload(weight.to_floats())
    yield matrix.rows(mx.arange(rows)), expected
    for tokens in (1, 5, 40):
        x = upload(random.standard_normal((tokens, columns), np.float32))
        yield matrix.multiply(x.astype(MLX_TYPES[packing.factor_type])), x @ expected.T
