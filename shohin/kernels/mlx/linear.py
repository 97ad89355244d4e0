"""Linear layers on the device, and the choice of a form for each matrix."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from shohin.kernels.backend import Progress
from shohin.kernels.layers import Linear
from shohin.kernels.mlx.coded import CodedMatrix
from shohin.kernels.mlx.device import MlxDevice, upload
from shohin.kernels.mlx.matrices import MLX_TYPES, AffineMatrix, DenseMatrix, Matrix, Packing
from shohin.kernels.mlx.rotation import Rotator
from shohin.kernels.rotation import Rotation
from shohin.kernels.weights import Blocks, Coding, Floats, Layout, Weight

_NEGLIGIBLE_SHARE = 0.01  # of a network's weights


def activation_type(device: MlxDevice, weights: Sequence[Weight]) -> Coding:
    """MLX multiplies in the type of a matrix's scales, and would convert them at every step to any other.

    So on Metal a network computes in its weights' type if they have but one, leaving aside a few plain floats
    such as a hybrid's decay projections. The CPU build is several times faster in float32.
    """
    plain = sum(weight.rows * weight.columns for weight in weights if not weight.layout.block)
    if plain < _NEGLIGIBLE_SHARE * sum(weight.rows * weight.columns for weight in weights):
        weights = [weight for weight in weights if weight.layout.block]
    types = {_own_type(weight.in_bit_planes().layout) for weight in weights}
    return types.pop() if device.is_metal and len(types) == 1 else Coding.F32


def _own_type(layout: Layout) -> Coding:
    if not layout.block:
        return layout.coding
    return packing.factor_type if (packing := Packing.of(layout)) else Coding.F32


def packing_for(device: MlxDevice, layout: Layout, activations: Coding) -> Packing | None:
    if not (packing := Packing.of(layout)):
        return None
    packing = replace(packing, factor_type=activations)
    if packing.bits == 1:  # MLX gained this width last of all
        name = f"1-bit {activations} product in groups of {packing.group}"
        if not device.passes(name, partial(_compare_one_bit, packing), "2 bits a weight"):
            return replace(packing, bits=2)
    return packing


def stacks_of(layer: Linear) -> list[tuple[Weight, ...]]:
    """Neighbours that share a layout and a rotation are stored as one matrix, and multiplied at once."""
    return [tuple(stack) for _, stack in groupby(layer.weights, lambda each: (each.layout, each.rotation))]


class _Layer(NamedTuple):
    stacks: list[tuple[Rotation | None, Matrix]]
    rotators: dict[Rotation | None, Rotator]
    gain: mx.array | None
    bias: mx.array | None


class Linears:
    """Some layers' weights, and embedding tables."""

    def __init__(self, device: MlxDevice, activations: Coding, lender: "Linears | None" = None) -> None:
        self.dtype = MLX_TYPES[activations]
        self._device, self._activations = device, activations
        self._matrices: dict[tuple[Weight, ...], Matrix] = dict(lender._matrices) if lender else {}
        self._layers: dict[Linear, _Layer] = {}
        self._table_rotators: dict[Weight, Rotator] = {}
        self._swiglu = device.fuse(_swiglu)

    def load(self, layers: Sequence[Linear], progress: Progress) -> None:
        for done, layer in enumerate(layers, 1):
            stacks = [(stack[0].rotation, self.matrix(*stack)) for stack in stacks_of(layer)]
            self._layers[layer] = _Layer(
                stacks,
                {each: Rotator(self._device, each, layer.norm) for each, _ in stacks if each},
                self.vector(layer.norm.gain) if layer.norm else None,
                None if layer.bias is None else self.vector(layer.bias),
            )
            progress("Loading weights", done, len(layers))

    def load_table(self, table: Weight) -> None:
        self.matrix(table)
        if table.rotation:
            self._table_rotators[table] = Rotator(self._device, table.rotation)

    def probe_kernels(self) -> None:
        for layer in self._layers.values():
            for rotator in layer.rotators.values():
                rotator.probe_kernel(self.dtype)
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

    def look_up(self, table: Weight, tokens: mx.array) -> mx.array:
        rows = self.matrix(table).rows(tokens)
        return (self._table_rotators[table].undo(rows) if table.rotation else rows).astype(self.dtype)

    def apply(self, x: mx.array, layer: Linear, residual: mx.array | None = None) -> mx.array:
        stacks, rotators, gain, bias = self._layers[layer]
        inputs = {rotation: rotator.apply(x) for rotation, rotator in rotators.items()}
        inputs[None] = mx.fast.rms_norm(x, gain, layer.norm.epsilon) if layer.norm else x  # lazy, if unused
        products = [matrix.multiply(inputs[rotation]).astype(x.dtype) for rotation, matrix in stacks]
        y = mx.concatenate(products, axis=1)
        if layer.gated:
            y = self._swiglu(*mx.split(y, 2, axis=1))
        if bias is not None:
            y = y + bias
        return y if residual is None else y + residual

    def clear(self) -> None:
        self._matrices.clear()
        self._layers.clear()
        self._table_rotators.clear()

    def _load_matrix(self, weights: Sequence[Weight]) -> Matrix:
        layout = weights[0].layout
        if not layout.block:
            return DenseMatrix(weights)
        packing = packing_for(self._device, layout, self._activations)
        return AffineMatrix(weights, packing) if packing else CodedMatrix(weights, self._device)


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
