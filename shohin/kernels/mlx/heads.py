"""What comes before and after attention itself: splitting heads, their norms, the rope and the gate."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from shohin.kernels.batch import Span
from shohin.kernels.layers import Attention, Norm, Rope
from shohin.kernels.mlx.device import MlxDevice, upload
from shohin.kernels.mlx.linear import Linears
from shohin.kernels.mlx.pool import KeysValues

Turn = Callable[[mx.array], mx.array]  # the rope, for heads of (token, head, 1, channel)


class LoadedRope:
    """It leaves out the rope's magnitude, which `Heads` folds into its gains."""

    def __init__(self, rope: Rope) -> None:
        self._rope = replace(rope, magnitude=1)
        with np.errstate(divide="ignore"):
            self._periods = upload((1 / rope.frequencies).astype(np.float32))  # MLX divides by them

    def at(self, spans: Sequence[Span]) -> Turn:
        """MLX's rope has one axis, which serves all but the tokens of a picture."""
        if any(span.inputs and np.ptp(span.inputs.rope_positions, axis=1).any() for span in spans):
            table = np.vstack([self._rope.table(_positions(span)) for span in spans])
            return partial(_turn_by, *mx.split(upload(table)[:, None, None], 2, axis=-1))
        offsets = upload(np.concatenate([_positions(span)[:, 0] for span in spans], dtype=np.int32))
        turned = 2 * self._periods.size
        return lambda heads: mx.fast.rope(  # to which each token is a sequence
            heads, turned, traditional=False, base=None, scale=1, offset=offsets, freqs=self._periods
        )


def _positions(span: Span) -> NDArray[np.int64]:
    if span.inputs:
        return span.inputs.rope_positions
    return np.arange(span.start, span.start + len(span.tokens))[:, None]


def _turn_by(cosines: mx.array, sines: mx.array, heads: mx.array) -> mx.array:
    first, second, rest = mx.split(heads, [sines.shape[-1], 2 * sines.shape[-1]], axis=-1)
    turned = [first * cosines - second * sines, second * cosines + first * sines, rest]
    return mx.concatenate(turned, axis=-1).astype(heads.dtype)


class Heads:
    """Those of one attention layer."""

    def __init__(self, device: MlxDevice, layer: Attention, linears: Linears) -> None:
        self._layer, rope = layer, layer.rope
        magnitudes = np.ones(layer.head_size, np.float32)
        magnitudes[: 2 * len(rope.frequencies)] = rope.magnitude
        self._magnitudes = None if rope.magnitude == 1 else linears.vector(magnitudes)
        norms = filter(None, (layer.query_norm, layer.key_norm))
        self._gains = {norm: linears.vector(norm.gain * magnitudes) for norm in norms}
        self._gate = device.fuse(_gate)

    def split(self, qkv: mx.array, turn: Turn) -> tuple[mx.array, KeysValues]:
        """The queries, as (token, head, 1, channel), and what the cache will hold."""
        layer = self._layer
        heads = qkv.reshape(len(qkv), -1, 1, layer.head_size)
        first_key = (1 + layer.gated) * layer.heads
        first_value = first_key + layer.kv_heads
        if self._gains or layer.gated:
            queries = turn(self._scale(heads[:, : first_key : 1 + layer.gated], layer.query_norm))
            keys = turn(self._scale(heads[:, first_key:first_value], layer.key_norm))
        else:
            queries, keys = mx.split(turn(self._scale(heads[:, :first_value], None)), [first_key], axis=1)
        sides = [side.squeeze(2).astype(mx.float16) for side in (keys, heads[:, first_value:])]
        if len(qkv) > 1:  # as views, they would keep every layer's whole product until the step ends
            sides = [mx.contiguous(side) for side in sides]
        return queries, KeysValues(*sides)

    def gate(self, qkv: mx.array, mixed: mx.array) -> mx.array:
        layer = self._layer
        if not layer.gated:
            return mixed
        gates = qkv.reshape(len(qkv), -1, layer.head_size)[:, 1 : 2 * layer.heads : 2]
        return self._gate(gates, mixed.reshape(gates.shape)).flatten(1)

    def _scale(self, heads: mx.array, norm: Norm | None) -> mx.array:
        if norm:
            return mx.fast.rms_norm(heads, self._gains[norm], norm.epsilon)
        return heads if self._magnitudes is None else heads * self._magnitudes


def _gate(gates: mx.array, mixed: mx.array) -> mx.array:
    return mx.sigmoid(gates) * mixed
