"""A network on the device, and the lazy graph of one step through it."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from shohin.kernels.backend import Network, Progress
from shohin.kernels.batch import NO_TOKEN, Slot, Span, hidden_of
from shohin.kernels.layers import Attention, DeltaNet, Linear
from shohin.kernels.mlx.attention import SHORT_SPAN, AttentionKernel, attention_for
from shohin.kernels.mlx.device import MlxDevice, upload
from shohin.kernels.mlx.heads import Heads, LoadedRope
from shohin.kernels.mlx.linear import Linears, activation_type
from shohin.kernels.mlx.pool import KeysValues, Pool
from shohin.kernels.mlx.recurrence import Recurrence
from shohin.kernels.mlx.sampling import Sampling
from shohin.kernels.mlx.slots import Slots, State
from shohin.kernels.trace import TakeHidden, hidden_node, trace
from shohin.kernels.weights import Weight

_INFINITY_BITS = {mx.float16: 0x7C00, mx.bfloat16: 0x7F80, mx.float32: 0x7F800000}


class Computation(NamedTuple):
    """What a step gives, perhaps before it is computed."""

    order: list[int]  # of the spans in its rows
    slots: list[Slot | None]  # theirs, in that order
    layers: list[KeysValues]
    states: list[State]  # what it leaves in each slot
    last_qkv: mx.array  # the input of the last layer that stores anything
    hidden: mx.array
    logits: mx.array
    tokens: mx.array | None = None  # always in the vocabulary; without draws, the logits are never computed
    hidden_rows: Sequence[int] = ()  # in the order in which the spans were given

    @property
    def stored(self) -> tuple[object, ...]:
        """The arrays that later steps need."""
        return self.layers, self.states

    def drawn(self) -> list[int]:
        """Wait for the tokens. The host reads the logits where they lie, which costs the device nothing."""
        mx.eval(self.tokens, self.stored)
        if self.tokens is None:
            return []
        drawn: list[int] = np.where(
            _finite_rows(self.logits), np.array(self.tokens, np.int64), NO_TOKEN
        ).tolist()
        return drawn

    def ruined_tokens(self) -> int:
        """How many met a number that is not finite on their way to being stored."""
        return int(np.count_nonzero(~_finite_rows(self.last_qkv)))


def _finite_rows(x: mx.array) -> NDArray[np.bool_]:
    """As integers, the infinities and NaNs of each sign lie above all its numbers."""
    bits = np.frombuffer(cast(bytes, x), f"u{x.itemsize}").reshape(x.shape)
    infinity, sign = _INFINITY_BITS[x.dtype], 1 << 8 * x.itemsize - 1
    signed = bits.view(f"i{x.itemsize}")
    return np.asarray((signed.max(axis=1) < infinity) & (bits.max(axis=1) < sign | infinity))


class LoadedNetwork:
    def __init__(
        self,
        device: MlxDevice,
        network: Network,
        kv_bytes: int,
        progress: Progress,
        lender: "LoadedNetwork | None",
    ) -> None:
        self._device, self._nodes = device, trace(network)
        layers = [node.layer for node in self._nodes]
        weights = [weight for node in self._nodes for weight in node.weights]
        self.linears: Linears = Linears(
            device, activation_type(device, weights), lender.linears if lender else None
        )
        self.linears.load([layer for layer in layers if isinstance(layer, Linear)], progress)
        for table in (layer for layer in layers if isinstance(layer, Weight)):
            self.linears.load_table(table)
        self._heads = {
            each: Heads(device, each, self.linears) for each in layers if isinstance(each, Attention)
        }
        self._ropes = {rope: LoadedRope(rope) for rope in {layer.rope for layer in self._heads}}
        self._recurrences = {each: Recurrence(device, each) for each in layers if isinstance(each, DeltaNet)}
        self._sampling = Sampling(device, network.vocab_size)
        self._kv = network.kv_shape
        self.compute_in(self.linears.dtype)
        self.pool: Pool = (
            lender.pool if lender and lender.pool.shape == self._kv else Pool(device, self._kv, kv_bytes)
        )
        self.slots = Slots(self.pool, list(self._recurrences))

    def compute_in(self, dtype: mx.Dtype) -> None:
        """MLX converts the weights' scales to float32 as it meets them."""
        self.linears.dtype = dtype
        self.linears.probe_kernels()
        self._kernels = {
            heads: AttentionKernel.probed(self._device, self._kv, heads, dtype)
            for heads in {layer.heads for layer in self._heads}
        }

    def step(self, spans: Sequence[Span], running: Computation | None = None) -> Computation:
        """After a step that is still `running`, each span's one token is the one that it draws."""
        return self.with_tokens(self.forward(spans, running), spans)

    def forward(self, spans: Sequence[Span], running: Computation | None = None) -> Computation:
        order = sorted(range(len(spans)), key=lambda index: len(spans[index].tokens) > SHORT_SPAN)
        ordered = [spans[index] for index in order]
        ends = dict(zip(order, accumulate(len(span.tokens) for span in ordered), strict=True))
        drawn_rows: list[int] = []
        for index, span in enumerate(spans):
            drawn_rows += range(ends[index] - len(span.draws), ends[index])
        step = self._follow_trace(order, ordered, drawn_rows, running)
        if hidden_node(self._nodes).drawn:
            return step._replace(hidden_rows=range(len(drawn_rows)))
        rows = (range(ends[index] - len(span.tokens), ends[index]) for index, span in enumerate(spans))
        return step._replace(hidden_rows=list(chain.from_iterable(rows)))

    def with_tokens(self, step: Computation, spans: Sequence[Span]) -> Computation:
        positions: list[int] = []
        for span in spans:
            last = span.start + len(span.tokens)
            positions += range(last - len(span.draws) + 1, last + 1)
        draws = [draw for span in spans for draw in span.draws]
        return step._replace(tokens=self._sampling.choose(step.logits, draws, positions)) if draws else step

    def commit(self, step: Computation, spans: Sequence[Span]) -> None:
        """Until this, a step has changed nothing."""
        ordered = [spans[index] for index in step.order]
        self.pool.write(ordered, step.layers)
        self.slots.keep(ordered, step.states)

    def _follow_trace(
        self, order: list[int], spans: Sequence[Span], drawn_rows: list[int], running: Computation | None
    ) -> Computation:
        turns = {rope: loaded.at(spans) for rope, loaded in self._ropes.items()}
        attends = {
            heads: attention_for(
                kernel if self._device.custom_kernels else None, self.pool, spans, carries=running is not None
            )
            for heads, kernel in self._kernels.items()
        }
        old_states = running.states if running else self.slots.take(spans)
        states: list[State] = [{} for _ in old_states]
        buffers: dict[int, mx.array] = {}
        fresh: dict[int, KeysValues] = {}
        for node in self._nodes:
            layer = node.layer
            if isinstance(layer, TakeHidden):
                buffers[node.buffer] = upload(hidden_of(spans, node.width)).astype(self.linears.dtype)
                continue
            if node.source is None:
                assert isinstance(layer, Weight)
                buffers[node.buffer] = self._embed(layer, spans, running)
                continue
            x = buffers[node.source.buffer]
            if isinstance(layer, Linear):
                y = self.linears.apply(x, layer, buffers[node.buffer] if node.residual else None)
            elif isinstance(layer, Attention):
                last_qkv, index, heads = x, layer.layer, self._heads[layer]
                queries, fresh[index] = heads.split(x, turns[layer.rope])
                carried = running.layers[index] if running else None
                parts = [attend(index, queries, fresh[index], carried) for attend in attends[layer.heads]]
                y = heads.gate(x, mx.concatenate(parts))
            elif isinstance(layer, DeltaNet):
                last_qkv, index = x, layer.layer
                y, layer_states = self._recurrences[layer](x, spans, [old[index] for old in old_states])
                for state, layer_state in zip(states, layer_states, strict=True):
                    state[index] = layer_state
            else:
                y = _keep(x, drawn_rows)
            buffers[node.buffer] = y
        layers = [fresh[index] for index in sorted(fresh)]
        hidden = buffers[hidden_node(self._nodes).buffer]
        return Computation(order, [span.slot for span in spans], layers, states, last_qkv, hidden, y)

    def _embed(self, table: Weight, spans: Sequence[Span], running: Computation | None) -> mx.array:
        tokens = running.tokens if running else None
        if tokens is None:
            tokens = upload(np.concatenate([span.tokens for span in spans]).astype(np.uint32))
        x = self.linears.look_up(table, tokens)
        return _with_given_rows(x, spans) if any(span.inputs and span.inputs.rows for span in spans) else x


def _with_given_rows(x: mx.array, spans: Sequence[Span]) -> mx.array:
    rows, is_given, first = np.zeros(x.shape, np.float32), np.zeros((len(x), 1), bool), 0
    for span in spans:
        own = range(first, first + len(span.tokens))
        for index, row in span.inputs.rows.items() if span.inputs else ():
            rows[own[index]], is_given[own[index]] = row, True
        first = own.stop
    return mx.where(upload(is_given), upload(rows).astype(x.dtype), x)


def _keep(x: mx.array, drawn_rows: list[int]) -> mx.array:
    rows = drawn_rows or [0]  # an empty array would not pass through every operation
    return x if rows == list(range(len(x))) else x[mx.array(rows)]
