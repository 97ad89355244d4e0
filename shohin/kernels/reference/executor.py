"""A forward pass in float32, with weights expanded and one span at a time."""

from collections.abc import Sequence

import numpy as np

from shohin import host
from shohin.kernels.backend import Network, Progress, no_progress
from shohin.kernels.batch import Limits, Span, check_batch, check_moves
from shohin.kernels.kv import PAGE_TOKENS, pages_for
from shohin.kernels.layers import Attention, Linear
from shohin.kernels.reference.eager import ReferenceOps
from shohin.kernels.reference.pool import Pool
from shohin.kernels.reference.sampling import sample
from shohin.kernels.weights import Floats, Weight


class ReferenceBackend:
    name = "reference"
    description = "NumPy, float32"

    def free_memory(self) -> int:
        return host.free_memory()

    def bandwidth(self) -> float:
        buffer = np.ones(host.BANDWIDTH_PROBE_BYTES // 8, np.uint64)
        return buffer.nbytes / host.fastest(buffer.max)

    def load(self, network: Network, limits: Limits, progress: Progress = no_progress) -> "ReferenceExecutor":
        return ReferenceExecutor(network, limits)

    def load_layers(self, layers: Sequence[Linear], progress: Progress = no_progress) -> ReferenceOps:
        return ReferenceOps()


class ReferenceExecutor:
    def __init__(self, network: Network, limits: Limits) -> None:
        self.network = network
        self.limits = limits
        self.arrays = ReferenceOps()
        self.pool = Pool(network.kv_shape, limits.kv_bytes)
        self._logits: list[Floats] = []

    def run(self, spans: Sequence[Span]) -> list[int]:
        check_batch(spans, self.limits, self.network.kv_shape, self.network.vocab_size)
        tokens, self._logits = [], []
        for span in spans:
            logits = self.network.forward(_SpanOps(self, span))
            first = span.start + len(span.tokens) - len(span.draws) + 1
            tokens += [sample(logits[i], draw, first + i) for i, draw in enumerate(span.draws)]
            self._logits.extend(logits)
        return tokens

    def logits(self, draw: int) -> Floats:
        return self._logits[draw]

    def move_pages(self, moves: Sequence[tuple[int, int]]) -> None:
        check_moves(moves, self.limits, self.network.kv_shape)
        for source, destination in moves:
            self.pool.move(source, destination)

    def close(self) -> None:
        self.arrays.close()
        self.pool = Pool(self.network.kv_shape, 0)


class _SpanOps:
    def __init__(self, executor: ReferenceExecutor, span: Span) -> None:
        self._arrays = executor.arrays
        self._pool = executor.pool
        self._span = span

    def embed(self, table: Weight) -> Floats:
        return self._arrays.dense(table)[list(self._span.tokens)]

    def linear(self, x: Floats, layer: Linear, residual: Floats | None = None) -> Floats:
        return self._arrays.linear(x, layer, residual)

    def attend(self, qkv: Floats, layer: Attention) -> Floats:
        end = self._span.start + len(qkv)
        positions = np.arange(self._span.start, end)
        heads = qkv.reshape(len(qkv), -1, layer.head_size)
        queries, keys, values = np.split(heads, [layer.heads, layer.heads + layer.kv_heads], axis=1)
        table = layer.rope.table(positions)
        queries = self._arrays.rotate_halves(self._arrays.normalise(queries, layer.query_norm), table)
        keys = self._arrays.rotate_halves(self._arrays.normalise(keys, layer.key_norm), table)

        pool, pages = self._pool, self._span.pages[: pages_for(end)]
        for position, key, value in zip(positions.tolist(), keys, values, strict=True):
            pool.write(pages[position // PAGE_TOKENS], layer.layer, position % PAGE_TOKENS, key, value)
        cached = np.concatenate([pool.read(page, layer.layer) for page in pages], axis=2)[:, :, :end]
        keys, values = cached.repeat(layer.heads // layer.kv_heads, axis=1)

        scores = queries.swapaxes(0, 1) @ keys.swapaxes(1, 2) * np.float32(layer.head_size**-0.5)
        scores[:, np.arange(end) > positions[:, None]] = -np.inf
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed: Floats = shares / shares.sum(axis=-1, keepdims=True) @ values
        return mixed.swapaxes(0, 1).reshape(len(qkv), -1)

    def keep_drawn(self, x: Floats) -> Floats:
        return x[len(x) - len(self._span.draws) :]
