"""A check of any back end against the reference, on a tiny network of random weights."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from shohin.errors import BackendError
from shohin.kernels.backend import Backend, Ops, Tensor
from shohin.kernels.batch import Draw, Limits, Sampler, Span
from shohin.kernels.formats import Format
from shohin.kernels.kv import KvShape
from shohin.kernels.layers import Attention, DeltaNet, Linear, Norm, Rope
from shohin.kernels.reference import ReferenceBackend
from shohin.kernels.rotation import Rotation
from shohin.kernels.weights import FLOAT_TYPES, Blocks, Floats, Weight, dequantize

# Rounding activations to 8 bits, as the CPU does, costs about 0.02. A wrong kernel costs about 1.
TOLERANCE = 0.05
QUICK_STEPS = (7, 1)  # a short prompt and one more token
FULL_STEPS = (70, 1, 9)

_WIDTH, _HEADS, _KV_HEADS, _HEAD_SIZE = 256, 4, 2, 64
_ROTATION_BLOCK, _TAPS = 64, 4


def probe(
    backend: Backend, form: Format, steps: Sequence[int] = FULL_STEPS, *, hybrid: bool = False
) -> float:
    """The greatest relative error of the logits, over steps of these many tokens.

    Raises BackendError if that is beyond TOLERANCE, or if the back end fails in any way.
    """
    network = _Network(form, hybrid)
    _, expected = _run(ReferenceBackend(), network, steps)
    try:
        tokens, logits = _run(backend, network, steps)
    except BackendError:
        raise
    except Exception as error:  # whatever a driver or a compiler raises is this check's result
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        raise BackendError(f"the {backend.name} back end failed on {form.name} weights ({reason})") from error
    worst = float(np.max(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)))
    if not worst <= TOLERANCE:
        raise BackendError(f"the {backend.name} back end is off by {worst:.2g} on {form.name} weights")
    if tokens != logits.argmax(axis=1).tolist():
        raise BackendError(f"the {backend.name} back end does not choose the token with the highest logit")
    return worst


def _run(backend: Backend, network: "_Network", steps: Sequence[int]) -> tuple[list[int], Floats]:
    context, kv = sum(steps), network.kv_shape
    limits = Limits(max(steps), 1, 1, context, kv.sequence_bytes(context))
    tokens, logits, start = [], [], 0
    with closing(backend.load(network, limits)) as executor:
        for count in steps:
            ids = [position * 37 % network.vocab_size for position in range(start, start + count)]
            tokens += executor.run([Span.alone(kv, ids, start, [Draw(Sampler())])])
            logits.append(executor.logits(0))
            start += count
    return tokens, np.array(logits)


class _Network:
    """One block. A hybrid is rotated, has a gate and a partial rope, and starts with a recurrent layer."""

    vocab_size = 77

    def __init__(self, form: Format, hybrid: bool) -> None:
        random = np.random.default_rng(0)
        signs = random.choice(np.array([-1, 1], np.float32), _WIDTH) if hybrid else None
        rotation = None if signs is None else Rotation(_ROTATION_BLOCK, signs)

        def weights(*rows: int) -> tuple[Weight, ...]:
            return tuple(replace(_random_weight(random, form, count), rotation=rotation) for count in rows)

        def floats(low: float, high: float, *shape: int) -> Floats:
            return random.uniform(low, high, shape).astype(np.float32)

        def norm(size: int) -> Norm:
            return Norm(floats(0.5, 1.5, size), 1e-6)

        rope = Rope(np.geomspace(1, 1e-4, _HEAD_SIZE // (8 if hybrid else 2)))
        self._attention = Attention(
            0, _HEADS, _KV_HEADS, _HEAD_SIZE, rope, norm(_HEAD_SIZE), norm(_HEAD_SIZE), gated=hybrid
        )
        self._qkv = Linear(weights(self._attention.columns), norm(_WIDTH))
        self._gate_up = Linear(weights(_WIDTH, _WIDTH), norm(_WIDTH), gated=True)
        self._output, self._down = Linear(weights(_WIDTH)), Linear(weights(_WIDTH))
        self._head = Linear(weights(self.vocab_size), norm(_WIDTH))
        self.kv_shape = KvShape(1, _KV_HEADS, _HEAD_SIZE)
        self._recurrent: list[tuple[Linear, DeltaNet, Linear]] = []
        if hybrid:
            taps = floats(-1, 1, (2 * _KV_HEADS + _HEADS) * _HEAD_SIZE, _TAPS)
            decay = floats(-0.1, 0, _HEADS), floats(-1, 1, _HEADS)
            delta = DeltaNet(0, _KV_HEADS, _HEADS, _HEAD_SIZE, _HEAD_SIZE, taps, *decay, norm(_HEAD_SIZE))
            self._recurrent.append(
                (Linear(weights(delta.columns), norm(_WIDTH)), delta, Linear(weights(_WIDTH)))
            )
            self.kv_shape = replace(self.kv_shape, slot=delta.slot_shape(1))

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        x = ops.embed(self._head.weights[0])
        for inputs, delta, output in self._recurrent:
            x = ops.linear(ops.recur(ops.linear(x, inputs), delta), output, x)
        x = ops.linear(ops.attend(ops.linear(x, self._qkv), self._attention), self._output, x)
        x = ops.linear(ops.linear(x, self._gate_up), self._down, x)
        return ops.linear(ops.keep_drawn(x), self._head)


def _random_weight(random: np.random.Generator, form: Format, rows: int) -> Weight:
    """A matrix that roughly keeps the size of its input."""
    if form.encoder is not None:
        data = form.encode(random.standard_normal((rows, _WIDTH), np.float32) / np.float32(_WIDTH**0.5))
        return form.weight(rows, _WIDTH, lambda start, stop: data[start:stop])

    # Any bytes make valid codes, but not valid scales. Mixed signs keep the rows from being all alike.
    data = random.integers(256, size=(rows, form.row_bytes(_WIDTH)), dtype=np.uint8)
    signs = random.choice([-1.0, 1.0], (rows, _WIDTH // form.block_size))
    layout = form.layout

    def read(start: int, stop: int, scale: float) -> Blocks:
        scales = (scale * signs[start:stop]).astype(FLOAT_TYPES[layout.scale_type])
        offsets = -(2 ** (layout.bits - 1)) * scales if layout.has_offsets else None
        return form.decode(data[start:stop])._replace(scales=scales, offsets=offsets)

    size = float(dequantize(layout, read(0, rows, 1)).std()) * _WIDTH**0.5
    return Weight(layout, rows, _WIDTH, partial(read, scale=1 / size))
