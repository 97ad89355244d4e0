"""A recurrent layer in stock operations, in float32. It takes each span's state, and gives a new one."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from shohin.kernels.batch import Span
from shohin.kernels.layers import L2_EPSILON, DeltaNet
from shohin.kernels.mlx.device import MlxDevice, after, upload


class LayerState(NamedTuple):
    """One layer's part of a slot."""

    matrices: mx.array  # (1, value head, value channel, key channel), with the heads grouped by key head
    inputs: mx.array  # the layer's input rows for the convolution's window, and then for the pending tokens


class Recurrence:
    def __init__(self, device: MlxDevice, layer: DeltaNet) -> None:
        self._layer = layer
        self._taps = [upload(tap) for tap in layer.taps.T]
        self._decay = upload(layer.decay_rates), upload(layer.decay_biases)
        self._gain = upload(layer.norm.gain)
        # An RMS norm gives the length sqrt(size). A key needs 1, and a query 1 / sqrt(size).
        self._lengths = [upload(np.full(layer.key_size, layer.key_size**-p, np.float32)) for p in (1, 0.5)]
        self._convolve, self._decays = device.fuse(_convolve), device.fuse(_decays)
        self._gate = device.fuse(_gate)
        name = f"delta rule for {layer.value_heads} on {layer.key_heads} heads of {layer.value_size}"
        is_sound = device.passes(name, partial(_compare, layer), "a token at a time")
        self._update = _in_one_call if is_sound else _token_by_token

    def __call__(
        self, x: mx.array, spans: Sequence[Span], states: Sequence[LayerState]
    ) -> tuple[mx.array, list[LayerState]]:
        layer, window = self._layer, len(self._taps) - 1
        inputs = _behind_their_past(x, spans, states, window)
        operands = self._operands(inputs, window)
        results, new_states, first = [], [], 0
        for span, state in zip(spans, states, strict=True):
            assert span.slot is not None
            origin = first - span.slot.committed  # the row that position 0 would have
            start, commits = origin + span.start, origin + span.slot.commits
            end, matrices, parts = start + len(span.tokens), state.matrices, []
            if first < commits:
                part, matrices = self._update(*(each[:, first:commits] for each in operands), matrices)
                parts.append(part)
            if commits < end:
                parts.append(self._update(*(each[:, commits:end] for each in operands), matrices)[0])
            results.append(mx.concatenate(parts, axis=1)[0, start - first :])
            new_states.append(LayerState(matrices, mx.contiguous(inputs[commits : end + window])))
            first = end + window

        # MLX would copy those rows last of all, and keep every layer's input until then.
        heads = after([state.inputs for state in new_states], mx.concatenate(results))
        heads = mx.fast.rms_norm(heads, self._gain, layer.norm.epsilon)
        if layer.tiled:
            heads = mx.unflatten(heads, 1, (layer.key_heads, -1)).swapaxes(1, 2)
        gates = x[:, layer.channels : layer.channels + layer.rows]
        return self._gate(gates, heads.flatten(1)), new_states

    def _operands(self, inputs: mx.array, window: int) -> list[mx.array]:
        """Queries, keys, values, decays and betas, as (1, token, head, ...), from row `window` on.

        Those of rows whose window reaches into another span mean nothing, and are not read.
        """
        layer, count = self._layer, len(inputs) - window
        shifted = [inputs[tap : tap + count, : layer.channels] for tap in range(window + 1)]
        width = layer.key_heads * layer.key_size
        *sides, values = mx.split(self._convolve(shifted, self._taps), [width, 2 * width], axis=1)
        queries, keys = (
            mx.fast.rms_norm(side.reshape(1, count, -1, layer.key_size), length, L2_EPSILON / layer.key_size)
            for side, length in zip(sides, self._lengths, strict=True)
        )
        alphas, betas = mx.split(inputs[None, window:, -2 * layer.value_heads :], 2, axis=2)
        by_value_head = [
            values.reshape(1, count, -1, layer.value_size),
            self._decays(alphas, *self._decay),
            mx.sigmoid(betas.astype(mx.float32)),
        ]
        if layer.tiled:
            by_value_head = [
                mx.unflatten(each, 2, (-1, layer.key_heads)).swapaxes(2, 3).flatten(2, 3)
                for each in by_value_head
            ]
        return [queries, keys, *by_value_head]


def _behind_their_past(
    x: mx.array, spans: Sequence[Span], states: Sequence[LayerState], window: int
) -> mx.array:
    """Each span's rows, after its window and those of its pending tokens that were accepted."""
    parts, row = [], 0
    for span, state in zip(spans, states, strict=True):
        assert span.slot is not None
        past = state.inputs[: window + span.start - span.slot.committed]
        parts += [past.astype(x.dtype), x[row : row + len(span.tokens)]]
        row += len(span.tokens)
    return mx.concatenate(parts)


def _convolve(shifted: list[mx.array], taps: list[mx.array]) -> mx.array:
    first, *others = (rows * tap for rows, tap in zip(shifted, taps, strict=True))
    total = sum(others, first)
    return total * mx.sigmoid(total)


def _decays(alphas: mx.array, rates: mx.array, biases: mx.array) -> mx.array:
    return mx.exp(rates * mx.logaddexp(alphas + biases, 0))


def _gate(gates: mx.array, heads: mx.array) -> mx.array:
    return (heads * gates * mx.sigmoid(gates)).astype(gates.dtype)


def _in_one_call(*operands: mx.array) -> list[mx.array]:
    """The results and the new matrices. Metal has kernels for Bonsai's heads, and MLX spells out others."""
    queries, keys, values, decays, betas, matrices = operands
    return mx.fast.gated_delta_update(queries, keys, values, decays, betas, matrices)


def _token_by_token(*operands: mx.array) -> list[mx.array]:
    queries, keys, values, decays, betas, matrices = operands
    sharing, results = values.shape[2] // keys.shape[2], []
    queries, keys = (mx.repeat(each, sharing, axis=2)[..., None] for each in (queries, keys))
    for token in range(values.shape[1]):
        matrices = matrices * decays[:, token, :, None, None]
        deltas = betas[:, token, :, None, None] * (values[:, token, ..., None] - matrices @ keys[:, token])
        matrices = matrices + deltas * keys[:, token].swapaxes(2, 3)
        results.append((matrices @ queries[:, token]).squeeze(3))
    return [mx.stack(results, axis=1), matrices]


def _compare(layer: DeltaNet) -> Iterator[tuple[mx.array, mx.array]]:
    """Metal takes a few tokens one by one, and more of them in chunks."""
    random = np.random.default_rng(0)

    def numbers(size: float, *shape: int) -> mx.array:
        return upload(random.normal(0, size, (1, *shape)).astype(np.float32))

    for tokens in (2, 35):
        operands = (
            *(numbers(layer.key_size**-0.5, tokens, layer.key_heads, layer.key_size) for _ in range(2)),
            numbers(1, tokens, layer.value_heads, layer.value_size),
            *(mx.sigmoid(numbers(2, tokens, layer.value_heads)) for _ in range(2)),
            numbers(1, layer.value_heads, layer.value_size, layer.key_size),
        )
        pairs = zip(_in_one_call(*operands), _token_by_token(*operands), strict=True)
        yield from ((actual.flatten(-2), expected.flatten(-2)) for actual, expected in pairs)
