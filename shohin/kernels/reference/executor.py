"""A forward pass in float32, with weights expanded and one span at a time."""

from collections.abc import Sequence

import numpy as np

from shohin import host
from shohin.kernels.backend import HostBackend, Network, Progress, no_progress
from shohin.kernels.batch import Limits, Span, check_batch, check_copies, check_moves, hidden_of
from shohin.kernels.kv import PAGE_TOKENS, pages_for
from shohin.kernels.layers import Attention, DeltaNet, Linear
from shohin.kernels.reference.delta import recur
from shohin.kernels.reference.eager import ReferenceOps
from shohin.kernels.reference.pool import Pool
from shohin.kernels.reference.sampling import sample
from shohin.kernels.trace import Node, TakeHidden, hidden_node, trace
from shohin.kernels.weights import Bytes, Floats, Weight


class ReferenceBackend(HostBackend):
    name = "reference"
    description = "NumPy, float32"

    def bandwidth(self) -> float:
        buffer = np.ones(host.BANDWIDTH_PROBE_BYTES // 8, np.uint64)
        return buffer.nbytes / host.fastest(buffer.max)

    def load(self, network: Network, limits: Limits, progress: Progress = no_progress) -> "ReferenceExecutor":
        return ReferenceExecutor(network, limits)

    def load_layers(self, layers: Sequence[Linear], progress: Progress = no_progress) -> ReferenceOps:
        return ReferenceOps()


class ReferenceExecutor:
    arithmetic = "reference"

    def __init__(self, network: Network, limits: Limits, lender: "ReferenceExecutor | None" = None) -> None:
        self.network = network
        self.limits = limits
        self.arrays: ReferenceOps = lender.arrays if lender else ReferenceOps()
        is_alike = lender and lender.network.kv_shape == network.kv_shape
        self.pool: Pool = lender.pool if lender and is_alike else Pool(network.kv_shape, limits.kv_bytes)
        self._nodes = trace(network)
        for weight in (weight for node in self._nodes for weight in node.weights):
            self.arrays.dense(weight)  # now, since its file may change
        self._hidden: tuple[Floats, ...] = ()  # of each span
        self._logits: list[Floats] = []  # of each draw

    def run(self, spans: Sequence[Span]) -> list[int]:
        self.compute(spans)
        return self.draw(spans)

    def compute(self, spans: Sequence[Span]) -> None:
        check_batch(spans, self.limits, self.network.kv_shape, self.network.vocab_size)
        self._hidden, logits = zip(*map(self._forward, spans), strict=True)
        self._logits = [row for rows in logits for row in rows]

    def draw(self, spans: Sequence[Span]) -> list[int]:
        draws = [
            (draw, position)
            for span in spans
            for position, draw in enumerate(span.draws, span.start + len(span.tokens) - len(span.draws) + 1)
        ]
        return [sample(logits, *draw) for logits, draw in zip(self._logits, draws, strict=True)]

    def logits(self, draw: int) -> Floats:
        return self._logits[draw]

    def hidden(self) -> Floats:
        return np.concatenate(self._hidden)

    def load_beside(
        self, network: Network, limits: Limits, progress: Progress = no_progress
    ) -> "ReferenceExecutor":
        return ReferenceExecutor(network, limits, self)

    def move_pages(self, moves: Sequence[tuple[int, int]]) -> None:
        check_moves(moves, self.limits, self.network.kv_shape)
        for source, destination in moves:
            self.pool.move(source, destination)

    def read_pages(self, pages: Sequence[int]) -> Bytes:
        check_copies(pages, self.limits, self.network.kv_shape)
        return np.stack([self.pool.bytes_of(page) for page in pages])

    def write_pages(self, pages: Sequence[int], data: Bytes) -> None:
        check_copies(pages, self.limits, self.network.kv_shape, data)
        for page, row in zip(pages, data, strict=True):
            self.pool.bytes_of(page)[:] = row

    def close(self) -> None:
        self.arrays = ReferenceOps()
        self.pool = Pool(self.network.kv_shape, 0)

    def _forward(self, span: Span) -> tuple[Floats, Floats]:
        buffers: dict[int, Floats] = {}
        for node in self._nodes:
            buffers[node.buffer] = self._compute(node, span, *(buffers[read.buffer] for read in node.inputs))
        return buffers[hidden_node(self._nodes).buffer], buffers[self._nodes[-1].buffer]

    def _compute(self, node: Node, span: Span, *inputs: Floats) -> Floats:
        match node.layer:
            case Weight():
                table, given = self.arrays.dense(node.layer), span.inputs.rows if span.inputs else {}
                return np.array([given.get(index, table[token]) for index, token in enumerate(span.tokens)])
            case TakeHidden():
                return hidden_of([span], node.width)
            case Linear():
                return self.arrays.linear(inputs[0], node.layer, inputs[-1] if node.residual else None)
            case Attention():
                return self._attend(span, inputs[0], node.layer)
            case DeltaNet():
                return recur(self.arrays, self.pool, span, inputs[0], node.layer)
            case None:
                return inputs[0][len(span.tokens) - len(span.draws) :]

    def _attend(self, span: Span, qkv: Floats, layer: Attention) -> Floats:
        end = span.start + len(qkv)
        positions = np.arange(span.start, end)
        heads = qkv.reshape(len(qkv), -1, layer.head_size)
        queries, keys, values = np.split(heads, [-2 * layer.kv_heads, -layer.kv_heads], axis=1)
        gates = self.arrays.sigmoid(queries[:, 1::2]) if layer.gated else 1
        table = layer.rope.table(span.inputs.rope_positions if span.inputs else positions)
        queries = self._turn(self.arrays.normalise(queries[:, :: 1 + layer.gated], layer.query_norm), table)
        keys = self._turn(self.arrays.normalise(keys, layer.key_norm), table)

        pool, pages = self.pool, span.pages[: pages_for(end)]
        for position, key, value in zip(positions.tolist(), keys, values, strict=True):
            pool.write(pages[position // PAGE_TOKENS], layer.layer, position % PAGE_TOKENS, key, value)
        cached = np.concatenate([pool.read(page, layer.layer) for page in pages], axis=2)[:, :, :end]
        keys, values = cached.repeat(layer.heads // layer.kv_heads, axis=1)

        scores = queries.swapaxes(0, 1) @ keys.swapaxes(1, 2) * np.float32(layer.head_size**-0.5)
        scores[:, np.arange(end) > positions[:, None]] = -np.inf
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed: Floats = (shares / shares.sum(axis=-1, keepdims=True) @ values).swapaxes(0, 1) * gates
        return mixed.reshape(len(qkv), -1)

    def _turn(self, heads: Floats, table: Floats) -> Floats:
        turned, rest = np.split(heads, [table.shape[1]], axis=-1)
        return np.concatenate([self.arrays.rotate_halves(turned, table), rest], axis=-1)
