"""A check of any back end against the reference, on a one-layer network of random weights."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial

import numpy as np

from shohin.errors import BackendError
from shohin.kernels.backend import Backend, Ops, Tensor
from shohin.kernels.batch import Draw, Limits, Sampler, Span
from shohin.kernels.formats import Format
from shohin.kernels.kv import KvShape, pages_for
from shohin.kernels.layers import Attention, Linear, Norm, Rope
from shohin.kernels.reference import ReferenceBackend
from shohin.kernels.weights import FLOAT_TYPES, Blocks, Floats, Weight, dequantize

# Rounding activations to 8 bits, as the CPU does, costs about 0.02. A wrong kernel costs about 1.
TOLERANCE = 0.05
QUICK_STEPS = (7, 1)  # a short prompt and one more token
FULL_STEPS = (70, 1, 9)

_WIDTH, _HEADS, _KV_HEADS, _HEAD_SIZE = 256, 4, 2, 64


def probe(backend: Backend, form: Format, steps: Sequence[int] = FULL_STEPS) -> float:
    """The greatest relative error of the logits, over steps of these many tokens.

    Raises BackendError if that is beyond TOLERANCE, or if the back end fails in any way.
    """
    network = _Network(form)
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
    context, page_bytes = sum(steps), network.kv_shape.page_bytes
    limits = Limits(max(steps), 1, 1, context, pages_for(context) * page_bytes)
    tokens, logits, start = [], [], 0
    with closing(backend.load(network, limits)) as executor:
        for count in steps:
            ids = [position * 37 % network.vocab_size for position in range(start, start + count)]
            tokens += executor.run(
                [Span(ids, start, range(0, limits.kv_bytes, page_bytes), [Draw(Sampler())])]
            )
            logits.append(executor.logits(0))
            start += count
    return tokens, np.array(logits)


class _Network:
    vocab_size = 77
    kv_shape = KvShape(1, _KV_HEADS, _HEAD_SIZE)

    def __init__(self, form: Format) -> None:
        random = np.random.default_rng(0)

        def weights(*rows: int) -> tuple[Weight, ...]:
            return tuple(_random_weight(random, form, count) for count in rows)

        def norm(size: int) -> Norm:
            return Norm(random.uniform(0.5, 1.5, size).astype(np.float32), 1e-6)

        rope = Rope(np.geomspace(1, 1e-4, _HEAD_SIZE // 2))
        self._attention = Attention(
            0, _HEADS, _KV_HEADS, _HEAD_SIZE, rope, norm(_HEAD_SIZE), norm(_HEAD_SIZE)
        )
        self._qkv = Linear(weights(self._attention.columns), norm(_WIDTH))
        self._gate_up = Linear(weights(_WIDTH, _WIDTH), norm(_WIDTH), gated=True)
        self._output, self._down = Linear(weights(_WIDTH)), Linear(weights(_WIDTH))
        self._head = Linear(weights(self.vocab_size), norm(_WIDTH))

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        x = ops.embed(self._head.weights[0])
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
