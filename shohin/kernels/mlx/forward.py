"""A network on the device, and the lazy graph of one step through it."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from shohin.kernels.backend import Network, Progress
from shohin.kernels.batch import Span
from shohin.kernels.layers import Attention, Linear, Norm
from shohin.kernels.mlx.attention import SHORT_SPAN, AttentionKernel, GatheredAttention, PagedAttention
from shohin.kernels.mlx.device import Device, upload
from shohin.kernels.mlx.linear import Linears, activation_type
from shohin.kernels.mlx.pool import KeysValues, Pool
from shohin.kernels.mlx.sampling import Sampling
from shohin.kernels.weights import Weight

Attend = Callable[[int, mx.array, KeysValues, KeysValues | None], mx.array]


class Step(NamedTuple):
    """What a step gives, perhaps before it is computed."""

    order: list[int]  # of the spans in its rows
    layers: list[KeysValues]
    logits: mx.array
    tokens: mx.array | None  # without draws, the logits are never computed

    def has_overflowed(self) -> bool:
        """Of a finished step in float16. The next norm spreads an infinity over its token's whole row."""
        latest = [layer.keys for layer in self.layers[-1:]] + ([] if self.tokens is None else [self.logits])
        return not all(np.isfinite(np.array(each, copy=False)[..., 0]).all() for each in latest)


class LoadedNetwork:
    def __init__(self, device: Device, network: Network, kv_bytes: int, progress: Progress) -> None:
        self._device, self._network = device, network
        network.forward(census := _Census())
        weights = census.tables + [weight for layer in census.linears for weight in layer.weights]
        self.linears = Linears(device, activation_type(device, weights))
        self.linears.load(census.linears, progress)
        for table in census.tables:
            self.linears.matrix(table)
        self.linears.probe_kernels()
        self.rotations = {layer: _Rotation(layer, self.linears) for layer in census.attentions}
        self._kernels = self._probed_kernels()
        self._sampling = Sampling(device, network.vocab_size)
        self.pool = Pool(device, network.kv_shape, kv_bytes)

    def step(self, spans: Sequence[Span], running: Step | None = None) -> Step:
        """After a step that is still `running`, each span's one token is the one that it draws."""
        order = sorted(range(len(spans)), key=lambda index: len(spans[index].tokens) > SHORT_SPAN)
        ordered = [spans[index] for index in order]
        ends = dict(zip(order, accumulate(len(span.tokens) for span in ordered), strict=True))
        drawn_rows: list[int] = []
        positions: list[int] = []
        for index, span in enumerate(spans):
            drawn_rows += range(ends[index] - len(span.draws), ends[index])
            last = span.start + len(span.tokens)
            positions += range(last - len(span.draws) + 1, last + 1)

        attends = {heads: self._attends(heads, ordered, running is not None) for heads in self._kernels}
        ops = _StepOps(self, ordered, drawn_rows, attends, running)
        logits = self._network.forward(ops)
        draws = [draw for span in spans for draw in span.draws]
        tokens = self._sampling.choose(logits, draws, positions) if draws else None
        return Step(order, [ops.fresh[layer] for layer in sorted(ops.fresh)], logits, tokens)

    def widen(self) -> None:
        """Compute in float32 from now on. MLX converts the weights' scales as it meets them."""
        self.linears.dtype = mx.float32
        self._kernels = self._probed_kernels()

    def _probed_kernels(self) -> dict[int, AttentionKernel | None]:
        return {
            heads: AttentionKernel.probed(self._device, self._network.kv_shape, heads, self.linears.dtype)
            for heads in {layer.heads for layer in self.rotations}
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


class _Census:
    """Lists a network's layers."""

    def __init__(self) -> None:
        self.tables: list[Weight] = []
        self.linears: list[Linear] = []
        self.attentions: list[Attention] = []

    def embed(self, table: Weight) -> None:
        self.tables.append(table)

    def linear(self, x: None, layer: Linear, residual: None = None) -> None:
        self.linears.append(layer)

    def attend(self, qkv: None, layer: Attention) -> None:
        self.attentions.append(layer)

    def keep_drawn(self, x: None) -> None:
        return x


class _Rotation:
    """Normalises and rotates a layer's queries and keys. The rope's magnitude is folded into the gains."""

    def __init__(self, layer: Attention, linears: Linears) -> None:
        self._layer, rope = layer, layer.rope
        with np.errstate(divide="ignore"):
            self._periods = upload((1 / rope.frequencies).astype(np.float32))  # MLX divides by them
        norms = filter(None, (layer.query_norm, layer.key_norm))
        self._gains = {norm: linears.vector(norm.gain * rope.magnitude) for norm in norms}

    def __call__(self, qkv: mx.array, positions: mx.array) -> Sequence[mx.array]:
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


class _StepOps:
    def __init__(
        self,
        loaded: LoadedNetwork,
        spans: Sequence[Span],
        drawn_rows: list[int],
        attends: dict[int, list[Attend]],
        running: Step | None,
    ) -> None:
        self._loaded, self._spans, self._drawn_rows = loaded, spans, drawn_rows
        self._attends, self._running = attends, running
        positions = [span.start + index for span in spans for index in range(len(span.tokens))]
        self._positions = mx.array(positions, mx.int32)
        self.fresh: dict[int, KeysValues] = {}
        self.linear = loaded.linears.apply

    def embed(self, table: Weight) -> mx.array:
        tokens = self._running.tokens if self._running else None
        if tokens is None:
            tokens = upload(np.concatenate([span.tokens for span in self._spans]).astype(np.uint32))
        linears = self._loaded.linears
        return linears.matrix(table).rows(tokens).astype(linears.dtype)

    def attend(self, qkv: mx.array, layer: Attention) -> mx.array:
        queries, *sides = self._loaded.rotations[layer](qkv, self._positions)
        sides = [side.squeeze(2).astype(mx.float16) for side in sides]
        if len(qkv) > 1:  # as views, they would keep every layer's whole product until the step ends
            sides = [mx.contiguous(side) for side in sides]
        fresh = self.fresh[layer.layer] = KeysValues(*sides)
        carried = self._running.layers[layer.layer] if self._running else None
        attends = self._attends[layer.heads]
        return mx.concatenate([attend(layer.layer, queries, fresh, carried) for attend in attends])

    def keep_drawn(self, x: mx.array) -> mx.array:
        rows = self._drawn_rows or [0]  # an empty array would not pass through every operation
        return x if rows == list(range(len(x))) else x[mx.array(rows)]
