"""The eager operations over an array module, using only what NumPy, CuPy and MLX have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from shohin.kernels.eager import Gelu, GroupNorm, Heads, Indices
from shohin.kernels.layers import Linear, Norm
from shohin.kernels.weights import Floats

Array = Any  # of float32, from whichever module

QUERY_TILE = 256
KEY_TILE = 512
_ROWS_PER_SUM = 1024
_LARGEST_SQUARE = 1e3  # GELU is straight long before it, and its powers cannot overflow


class ArrayOps(ABC):
    """A back end adds `linear` and `close`, and replaces whatever it can do faster."""

    def __init__(self, xp: Any) -> None:
        self.xp = xp

    @abstractmethod
    def linear(self, x: Array, layer: Linear, residual: Array | None = None) -> Array: ...

    @abstractmethod
    def close(self) -> None: ...

    def upload(self, values: Floats) -> Array:
        return self.xp.array(np.ascontiguousarray(values))

    def download(self, x: Array) -> Floats:
        """CuPy refuses an implicit copy to the host, so its back end replaces this."""
        return np.array(x)

    def wait(self, x: Array) -> None:
        self.download(x[:1, :1])

    def take(self, x: Array, rows: Indices) -> Array:
        taken = self.xp.take(x, self.xp.array(np.maximum(rows, 0).ravel()), axis=0)
        if (rows < 0).any():
            taken = self.xp.where(self.xp.array(rows.reshape(-1, 1) < 0), 0.0, taken)
        return taken.reshape(len(rows), -1)

    def join(self, parts: Sequence[Array]) -> Array:
        return self.xp.concatenate(list(parts), axis=0)

    def add_gated(self, x: Array, y: Array, gate: Floats) -> Array:
        return x + y * self.upload(gate)

    def modulate(self, x: Array, gain: Floats, bias: Floats, epsilon: float) -> Array:
        return self.normalise(x - x.mean(axis=-1, keepdims=True), Norm(gain, epsilon)) + self.upload(bias)

    def group_norm(self, x: Array, norm: GroupNorm, silu: bool) -> Array:
        grouped = x.reshape(x.shape[0], norm.groups, -1)
        centred = grouped - _group_means(grouped)
        scales = self.upload(norm.gain).reshape(norm.groups, -1)
        scales = scales / self.xp.sqrt(_group_means(centred * centred) + norm.epsilon)
        y = (centred * scales).reshape(x.shape) + self.upload(norm.bias)
        return self.silu(y) if silu else y

    def gelu(self, x: Array, kind: Gelu) -> Array:
        squares = self.xp.minimum(x * x, _LARGEST_SQUARE)
        factor: Array = kind.value[0]
        for coefficient in kind.value[1:]:
            factor = factor * squares + coefficient
        return x * self.sigmoid(x * factor)

    def rotate(
        self, qkv: Array, heads: Heads, query_norm: Norm | None, key_norm: Norm | None, table: Array
    ) -> Array:
        queries, keys, values = _split_heads(qkv, heads)
        queries = self.rotate_halves(self.normalise(queries, query_norm), table)
        keys = self.rotate_halves(self.normalise(keys, key_norm), table)
        return self.xp.concatenate([queries, keys, values], axis=1).reshape(qkv.shape)

    def attend(
        self, qkv: Array, heads: Heads, visible: Indices | None = None, lengths: Indices | None = None
    ) -> Array:
        if lengths is None:
            return self.attend_segment(qkv, heads, visible)
        return self.join(
            [
                self.attend_segment(qkv[start:stop], heads, None if visible is None else visible[start:stop])
                for start, stop in pairwise([0, *lengths.cumsum().tolist()])
            ]
        )

    def attend_segment(self, qkv: Array, heads: Heads, visible: Indices | None) -> Array:
        rows = qkv.shape[0]
        visible = np.full(rows, rows, np.int32) if visible is None else visible
        # Each becomes (KV head, query head among those that share it, row, size).
        queries, keys, values = (
            part.reshape(rows, heads.kv_count, -1, heads.size).transpose(1, 2, 0, 3)
            for part in _split_heads(qkv, heads)
        )
        tiles = [
            self._attend_tile(queries[:, :, tile] * heads.size**-0.5, keys, values, visible[tile])
            for tile in (slice(start, start + QUERY_TILE) for start in range(0, rows, QUERY_TILE))
        ]
        return self.join([tile.transpose(2, 0, 1, 3) for tile in tiles]).reshape(rows, -1)

    def _attend_tile(self, queries: Array, keys: Array, values: Array, visible: Indices) -> Array:
        """An online softmax: the sums so far are rescaled whenever a tile of keys raises the peak score."""
        xp, end = self.xp, int(visible.max())
        peak: Array = -np.inf
        total: Array = 0.0
        mixed: Array = 0.0
        for start in range(0, end, KEY_TILE):
            stop = min(start + KEY_TILE, end)
            scores = queries @ keys[:, :, start:stop].swapaxes(2, 3)
            if visible.min() < stop:
                scores = xp.where(xp.array(np.arange(start, stop) < visible[:, None]), scores, -np.inf)
            raised = xp.maximum(scores.max(axis=-1, keepdims=True), peak)
            shares, decay, peak = xp.exp(scores - raised), xp.exp(peak - raised), raised
            total = total * decay + shares.sum(axis=-1, keepdims=True)
            mixed = mixed * decay + shares @ values[:, :, start:stop]
        return mixed / total

    def normalise(self, x: Array, norm: Norm | None) -> Array:
        if norm is None:
            return x
        return x / self.xp.sqrt((x * x).mean(axis=-1, keepdims=True) + norm.epsilon) * self.upload(norm.gain)

    def rotate_halves(self, x: Array, table: Array) -> Array:
        """`x` is (rows, heads, size)."""
        cos, sin = self.xp.split(table[:, None], 2, axis=-1)
        low, high = self.xp.split(x, 2, axis=-1)
        return self.xp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)

    def sigmoid(self, x: Array) -> Array:
        return 0.5 + 0.5 * self.xp.tanh(x * 0.5)

    def silu(self, x: Array) -> Array:
        half = x * 0.5
        return half + half * self.xp.tanh(half)  # unlike exp, tanh cannot overflow


def _split_heads(qkv: Array, heads: Heads) -> tuple[Array, Array, Array]:
    split, first_value = qkv.reshape(qkv.shape[0], -1, heads.size), heads.count + heads.kv_count
    return split[:, : heads.count], split[:, heads.count : first_value], split[:, first_value:]


def _group_means(grouped: Array) -> Array:
    """From (rows, groups, columns) to (groups, 1). Summed in stages, since one long float32 sum drifts."""
    rows, groups, _ = grouped.shape
    means = grouped.mean(axis=2)
    runs, rest = divmod(rows, _ROWS_PER_SUM)
    total: Array = means[:rest].sum(axis=0) if rest else 0.0
    if runs:
        total = total + means[rest:].reshape(runs, _ROWS_PER_SUM, groups).sum(axis=1).sum(axis=0)
    return (total / rows)[:, None]
