"""The layers that an architecture is made of. They describe weights; a back end holds its own copies.

Kernels take raw addresses, so each layer checks its shapes here, once, for all back ends.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shohin.errors import ModelError
from shohin.kernels.kv import PENDING_TOKENS, SlotShape
from shohin.kernels.weights import Floats, Weight

COLUMN_MULTIPLE = 32
HEAD_SIZE_MULTIPLE = 16
MAX_HEAD_SIZE = 256
MAX_TAPS = 8
MAX_SHARING = 16  # value heads to a key head of a recurrent layer
L2_EPSILON = 1e-6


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
    The weights may differ in layout and in rotation.
    """

    weights: tuple[Weight, ...]
    norm: Norm | None = None
    bias: Floats | None = None
    gated: bool = False
    may_round: bool = False  # its floats to about half precision, where that is faster

    def __post_init__(self) -> None:
        columns = self.columns
        _require(all(w.columns == columns and w.rows > 0 for w in self.weights), "matrices differ in width")
        _require(
            columns > 0 and all(columns % max(COLUMN_MULTIPLE, w.layout.block) == 0 for w in self.weights),
            f"a matrix's width, {columns}, is not a multiple of {COLUMN_MULTIPLE} and of its block size",
        )
        _require(
            all(w.rotation is None or len(w.rotation.signs) == columns for w in self.weights),
            f"a rotation's signs do not fit a matrix of width {columns}",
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
    """Turns each pair (i, i + len(frequencies)) by position * frequencies[i] and scales it by `magnitude`.

    A head may be longer than these pairs, and the rest of it stays as it is.
    """

    frequencies: NDArray[np.float64]
    magnitude: float = 1.0

    def table(self, positions: NDArray[np.number]) -> Floats:
        """For each position, the cosines and then the sines. Of several axes, pair i has i % axes."""
        axes = positions.reshape(len(positions), -1)
        angles = axes[:, np.arange(len(self.frequencies)) % axes.shape[1]] * self.frequencies
        return np.asarray(np.hstack([np.cos(angles), np.sin(angles)]) * self.magnitude, np.float32)


@dataclass(frozen=True, eq=False)
class Attention:
    """Causal attention over rows of queries, keys and values, laid side by side in that order.

    Queries and keys are normalised per head if there are norms, then rotated. Keys and values are
    rounded to 16 bits and stored in the cache, and attention reads them from there.
    In a gated layer each query is followed by as many gates, whose sigmoids multiply that head's result.
    """

    layer: int  # its place in a KV page
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    gated: bool = False

    def __post_init__(self) -> None:
        size = self.head_size
        _require_head_size(size)
        _require(
            0 < self.kv_heads <= self.heads and self.heads % self.kv_heads == 0,
            f"{self.heads} heads cannot share {self.kv_heads} KV heads",
        )
        _require(0 < len(self.rope.frequencies) <= size // 2, "the rope frequencies do not fit the head size")
        for norm in (self.query_norm, self.key_norm):
            _require(norm is None or norm.gain.shape == (size,), "a query or key norm does not fit its head")

    @property
    def columns(self) -> int:
        return (1 + self.gated) * self.rows + 2 * self.kv_heads * self.head_size

    @property
    def rows(self) -> int:
        return self.heads * self.head_size


@dataclass(frozen=True, eq=False)
class DeltaNet:
    """The gated delta rule, over rows of queries, keys, values, gates, alphas and betas, in that order.

    Queries, keys and values pass through a causal convolution and SiLU, and then each query and key is
    scaled to length 1. Each value head has a matrix S, which a token updates and then reads:

        S *= exp(decay_rate * softplus(alpha + decay_bias))
        S += outer(key, sigmoid(beta) * (value - key @ S))
        result = norm(query @ S / sqrt(key_size)) * silu(gate)

    The convolution belongs to this layer so that one record of a token's inputs can replay both.
    """

    layer: int  # its place in a slot
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: Floats  # a row for each channel; the last tap meets the current token
    decay_rates: Floats
    decay_biases: Floats
    norm: Norm
    tiled: bool = False  # value head j has key head j % key_heads, not j // sharing

    def __post_init__(self) -> None:
        _require_head_size(self.key_size)
        _require_head_size(self.value_size)
        keys, values = self.key_heads, self.value_heads
        _require(
            0 < keys <= values <= MAX_SHARING * keys and values % keys == 0,
            f"{values} value heads cannot share {keys} key heads",
        )
        _require(
            self.taps.ndim == 2 and len(self.taps) == self.channels and 0 < self.taps.shape[1] <= MAX_TAPS,
            f"a convolution of {self.taps.shape} is not {self.channels} channels of up to {MAX_TAPS} taps",
        )
        _require(
            self.decay_rates.shape == self.decay_biases.shape == (values,),
            f"the decay rates or their biases do not fit {values} value heads",
        )
        _require(bool((self.decay_rates <= 0).all()), "a decay rate is positive, so the state would explode")
        _require(self.norm.gain.shape == (self.value_size,), "a recurrent layer's norm does not fit its head")

    @property
    def sharing(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.rows

    @property
    def columns(self) -> int:
        return self.channels + self.rows + 2 * self.value_heads

    @property
    def rows(self) -> int:
        return self.value_heads * self.value_size

    @property
    def value_heads_by_key(self) -> NDArray[np.int64]:
        """A row for each key head."""
        heads = np.arange(self.value_heads)
        return heads.reshape(-1, self.key_heads).T if self.tiled else heads.reshape(self.key_heads, -1)

    @property
    def record_size(self) -> int:
        """The floats, padded, that hold what one key head and its value heads need of a token's inputs."""
        size = 2 * self.key_size + self.sharing * (self.value_size + 2)
        return -(-size // HEAD_SIZE_MULTIPLE) * HEAD_SIZE_MULTIPLE

    def record_columns(self, key_head: int) -> NDArray[np.int64]:
        """The input columns in that record: the query, the key, the values, the alphas and the betas."""
        members, keys = self.value_heads_by_key[key_head], self.key_heads * self.key_size
        query, alphas = (
            key_head * self.key_size + np.arange(self.key_size),
            self.channels + self.rows + members,
        )
        values = 2 * keys + members[:, None] * self.value_size + np.arange(self.value_size)
        return np.concatenate([query, keys + query, values.ravel(), alphas, alphas + self.value_heads])

    def slot_shape(self, layers: int) -> SlotShape:
        """A piece for each key head: its matrices and the convolution's window, and the pending records."""
        matrices, window = self.sharing * self.key_size * self.value_size, self.taps.shape[1] - 1
        committed, pending = matrices + window * self.record_size, PENDING_TOKENS * self.record_size
        return SlotShape(layers * self.key_heads, 4 * committed, 4 * pending)


def _require_head_size(size: int) -> None:
    _require(
        0 < size <= MAX_HEAD_SIZE and size % HEAD_SIZE_MULTIPLE == 0,
        f"head size {size} is not a multiple of {HEAD_SIZE_MULTIPLE} up to {MAX_HEAD_SIZE}",
    )
