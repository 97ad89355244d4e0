"""The gated delta rule as `DeltaNet` defines it, token by token, on a state that lies in the pool."""

import numpy as np

from shohin.kernels.batch import Span
from shohin.kernels.kv import PENDING_TOKENS
from shohin.kernels.layers import L2_EPSILON, DeltaNet
from shohin.kernels.reference.eager import ReferenceOps
from shohin.kernels.reference.pool import Pool
from shohin.kernels.weights import Floats


def recur(arrays: ReferenceOps, pool: Pool, span: Span, x: Floats, layer: DeltaNet) -> Floats:
    results = np.empty((len(x), layer.value_heads, layer.value_size), np.float32)
    for head, members in enumerate(layer.value_heads_by_key):
        results[:, members] = _recur_head(arrays, pool, span, x, layer, head)
    gates = x[:, layer.channels : layer.channels + layer.rows]
    gated: Floats = arrays.normalise(results, layer.norm).reshape(gates.shape) * arrays.silu(gates)
    return gated


def _recur_head(
    arrays: ReferenceOps, pool: Pool, span: Span, x: Floats, layer: DeltaNet, head: int
) -> Floats:
    """For each token of the span, what the value heads of one key head read from their matrices."""
    assert span.slot is not None
    committed, commits, members = span.slot.committed, span.slot.commits, layer.value_heads_by_key[head]
    columns, window_size = layer.record_columns(head), layer.taps.shape[1] - 1
    state, pending = pool.piece(span.slot, layer.layer * layer.key_heads + head)
    if not committed:
        state[:] = 0
    stored, window = np.split(state, [layer.sharing * layer.key_size * layer.value_size])
    window, pending = (part.reshape(-1, layer.record_size)[:, : len(columns)] for part in (window, pending))

    # The inputs from the start of the window to the end of the span.
    inputs = np.vstack([window, pending[np.arange(committed, span.start) % PENDING_TOKENS], x[:, columns]])
    window[:] = inputs[commits - committed :][:window_size]
    pending[np.arange(commits, span.start + len(x)) % PENDING_TOKENS] = inputs[
        window_size + commits - committed :
    ]

    channels = columns[: -2 * layer.sharing]
    matrices, results = stored.reshape(layer.sharing, layer.key_size, layer.value_size).copy(), []
    for row, position in enumerate(range(committed, span.start + len(x))):
        seen = inputs[row : row + window_size + 1]
        convolved = arrays.silu((seen[:, : len(channels)] * layer.taps[channels].T).sum(axis=0))
        query, key, values = np.split(convolved, [layer.key_size, 2 * layer.key_size])
        query, key = (each / np.sqrt(each @ each + L2_EPSILON) for each in (query, key))
        alphas, betas = seen[-1, len(channels) :].reshape(2, -1)
        decays = np.exp(layer.decay_rates[members] * np.logaddexp(0, alphas + layer.decay_biases[members]))
        matrices *= decays[:, None, None]
        deltas = arrays.sigmoid(betas)[:, None] * (values.reshape(layer.sharing, -1) - key @ matrices)
        matrices += key[:, None] * deltas[:, None]
        results.append(query @ matrices * layer.key_size**-0.5)
        if position + 1 == commits:
            stored[:] = matrices.ravel()
    return np.array(results[span.start - committed :])
