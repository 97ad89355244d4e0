"""A network on the device, and the lazy graph of one step through it."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from shohin.kernels.backend import Network, Progress
from shohin.kernels.batch import NO_TOKEN, Span
from shohin.kernels.layers import Attention, Linear, Norm
from shohin.kernels.mlx.attention import SHORT_SPAN, AttentionKernel, GatheredAttention, PagedAttention
from shohin.kernels.mlx.device import MlxDevice, upload
from shohin.kernels.mlx.linear import Linears, activation_type
from shohin.kernels.mlx.pool import KeysValues, Pool
from shohin.kernels.mlx.sampling import Sampling
from shohin.kernels.trace import trace
from shohin.kernels.weights import Weight

Attend = Callable[[int, mx.array, KeysValues, KeysValues | None], mx.array]

_INFINITY_BITS = {mx.float16: 0x7C00, mx.bfloat16: 0x7F80, mx.float32: 0x7F800000}


class Computation(NamedTuple):
    """What a step gives, perhaps before it is computed."""

    order: list[int]  # of the spans in its rows
    layers: list[KeysValues]
    logits: mx.array
    tokens: mx.array | None  # always in the vocabulary; without draws, the logits are never computed

    def drawn(self) -> list[int]:
        """Wait for the tokens. The host reads the logits where they lie, which costs the device nothing."""
        mx.eval(self.tokens, self.layers)
        if self.tokens is None:
            return []
        drawn: list[int] = np.where(
            _finite_rows(self.logits), np.array(self.tokens, np.int64), NO_TOKEN
        ).tolist()
        return drawn

    def ruined_tokens(self) -> int:
        """How many met a number that is not finite before the last layer. A norm spreads it over the row."""
        return int(np.count_nonzero(~np.isfinite(np.array(self.layers[-1].keys, copy=False)[:, 0, 0])))


def _finite_rows(x: mx.array) -> NDArray[np.bool_]:
    """As integers, the infinities and NaNs of each sign lie above all its numbers."""
    bits = np.frombuffer(cast(bytes, x), f"u{x.itemsize}").reshape(x.shape)
    infinity, sign = _INFINITY_BITS[x.dtype], 1 << 8 * x.itemsize - 1
    signed = bits.view(f"i{x.itemsize}")
    return np.asarray((signed.max(axis=1) < infinity) & (bits.max(axis=1) < sign | infinity))


class LoadedNetwork:
    def __init__(self, device: MlxDevice, network: Network, kv_bytes: int, progress: Progress) -> None:
        self._device, self._nodes = device, trace(network)
        layers = [node.layer for node in self._nodes]
        tables = [layer for layer in layers if isinstance(layer, Weight)]
        linears = [layer for layer in layers if isinstance(layer, Linear)]
        weights = tables + [weight for layer in linears for weight in layer.weights]
        self.linears = Linears(device, activation_type(device, weights))
        self.linears.load(linears, progress)
        for table in tables:
            self.linears.matrix(table)
        self.linears.probe_kernels()
        self._rotors = {each: _Rotor(each, self.linears) for each in layers if isinstance(each, Attention)}
        self._kv = network.kv_shape
        self._kernels = self._probed_kernels()
        self._sampling = Sampling(device, network.vocab_size)
        self.pool = Pool(device, network.kv_shape, kv_bytes)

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
        logits, fresh = self._follow_trace(ordered, drawn_rows, running)
        return Computation(order, [fresh[layer] for layer in sorted(fresh)], logits, None)

    def with_tokens(self, step: Computation, spans: Sequence[Span]) -> Computation:
        positions: list[int] = []
        for span in spans:
            last = span.start + len(span.tokens)
            positions += range(last - len(span.draws) + 1, last + 1)
        draws = [draw for span in spans for draw in span.draws]
        return step._replace(tokens=self._sampling.choose(step.logits, draws, positions)) if draws else step

    def compute_in(self, dtype: mx.Dtype) -> None:
        """MLX converts the weights' scales to float32 as it meets them."""
        self.linears.dtype = dtype
        self._kernels = self._probed_kernels()

    def _follow_trace(
        self, spans: Sequence[Span], drawn_rows: list[int], running: Computation | None
    ) -> tuple[mx.array, dict[int, KeysValues]]:
        """The logits, and each layer's new keys and values."""
        positions = mx.array([span.start + i for span in spans for i in range(len(span.tokens))], mx.int32)
        attends = {heads: self._attends(heads, spans, running is not None) for heads in self._kernels}
        buffers: dict[int, mx.array] = {}
        fresh: dict[int, KeysValues] = {}
        for node in self._nodes:
            layer, source = node.layer, node.source
            if source is None:
                assert isinstance(layer, Weight)
                y = self._embed(layer, spans, running)
            elif isinstance(layer, Linear):
                residual = buffers[node.buffer] if node.residual else None
                y = self.linears.apply(buffers[source.buffer], layer, residual)
            elif isinstance(layer, Attention):
                index = layer.layer
                queries, fresh[index] = self._rotors[layer](buffers[source.buffer], positions)
                carried = running.layers[index] if running else None
                y = mx.concatenate(
                    [each(index, queries, fresh[index], carried) for each in attends[layer.heads]]
                )
            else:
                y = _keep(buffers[source.buffer], drawn_rows)
            buffers[node.buffer] = y
        return buffers[self._nodes[-1].buffer], fresh

    def _embed(self, table: Weight, spans: Sequence[Span], running: Computation | None) -> mx.array:
        tokens = running.tokens if running else None
        if tokens is None:
            tokens = upload(np.concatenate([span.tokens for span in spans]).astype(np.uint32))
        return self.linears.matrix(table).rows(tokens).astype(self.linears.dtype)

    def _probed_kernels(self) -> dict[int, AttentionKernel | None]:
        return {
            heads: AttentionKernel.probed(self._device, self._kv, heads, self.linears.dtype)
            for heads in {layer.heads for layer in self._rotors}
        }

    def _attends(self, heads: int, spans: Sequence[Span], carries: bool) -> list[Attend]:
        """Between them they cover the rows, in order. Short spans come first."""
        kernel = self._kernels[heads] if self._device.custom_kernels else None
        short = [span for span in spans if kernel and len(span.tokens) <= SHORT_SPAN]
        attends: list[Attend] = []
        if kernel and short:
            attends.append(PagedAttention(kernel, self.pool, short, carries=carries))
        row = sum(len(span.tokens) for span in short)
        for span in spans[len(short) :]:
            attends.append(GatheredAttention(self.pool, span, row, carries=carries))
            row += len(span.tokens)
        return attends


class _Rotor:
    """Normalises and rotates a layer's queries and keys. The rope's magnitude is folded into the gains."""

    def __init__(self, layer: Attention, linears: Linears) -> None:
        self._layer, rope = layer, layer.rope
        with np.errstate(divide="ignore"):
            self._periods = upload((1 / rope.frequencies).astype(np.float32))  # MLX divides by them
        norms = filter(None, (layer.query_norm, layer.key_norm))
        self._gains = {norm: linears.vector(norm.gain * rope.magnitude) for norm in norms}

    def __call__(self, qkv: mx.array, positions: mx.array) -> tuple[mx.array, KeysValues]:
        queries, *sides = self._split(qkv, positions)
        sides = [side.squeeze(2).astype(mx.float16) for side in sides]
        if len(qkv) > 1:  # as views, they would keep every layer's whole product until the step ends
            sides = [mx.contiguous(side) for side in sides]
        return queries, KeysValues(*sides)

    def _split(self, qkv: mx.array, positions: mx.array) -> Sequence[mx.array]:
        """Queries, keys and values as (token, head, 1, channel): to MLX's rope each token is a sequence."""
        layer, rotated = self._layer, self._layer.heads + self._layer.kv_heads
        heads = qkv.reshape(len(qkv), -1, 1, layer.head_size)
        if not self._gains:
            both, values = mx.split(heads, [rotated], axis=1)
            return *mx.split(self._rotate(both, None, positions), [layer.heads], axis=1), values
        queries, keys, values = mx.split(heads, [layer.heads, rotated], axis=1)
        return (
            self._rotate(queries, layer.query_norm, positions),
            self._rotate(keys, layer.key_norm, positions),
            values,
        )

    def _rotate(self, x: mx.array, norm: Norm | None, positions: mx.array) -> mx.array:
        if norm:
            x = mx.fast.rms_norm(x, self._gains[norm], norm.epsilon)
        elif self._layer.rope.magnitude != 1:
            x = x * self._layer.rope.magnitude
        size = self._layer.head_size
        return mx.fast.rope(
            x, size, traditional=False, base=None, scale=1, offset=positions, freqs=self._periods
        )


def _keep(x: mx.array, drawn_rows: list[int]) -> mx.array:
    rows = drawn_rows or [0]  # an empty array would not pass through every operation
    return x if rows == list(range(len(x))) else x[mx.array(rows)]
