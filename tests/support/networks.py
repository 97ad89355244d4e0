"""Random weights and tiny decoders, built in memory, for testing back ends against each other."""

from dataclasses import replace
from functools import cache

import numpy as np

from shohin.kernels import trits
from shohin.kernels.batch import Limits
from shohin.kernels.formats import FORMATS
from shohin.kernels.layers import Attention, DeltaNet, Linear, Norm, Rope
from shohin.kernels.rotation import Rotation
from shohin.kernels.weights import FLOAT_TYPES, Blocks, Coding, Weight, dequantize, pack_codes
from shohin.models.decoder import Block, Decoder

LIMITS = Limits(tokens=96, spans=40, draws=96, context=700, kv_bytes=32 << 20)


def random_weight(rng, layout, rows, columns):
    """A matrix that uses every part of `layout`, scaled so that it keeps the size of its input."""
    if layout.coding in FLOAT_TYPES:
        values = rng.standard_normal((rows, columns)) / (1 if layout.block else columns**0.5)
        blocks = Blocks((values.astype(FLOAT_TYPES[layout.coding]).view(np.uint8),))
    elif layout.coding is Coding.TRITS:
        blocks = Blocks((trits.pack(rng.integers(0, 3, (rows, columns), np.uint8)),))
    else:
        blocks = Blocks(pack_codes(rng.integers(0, 2**layout.bits, (rows, columns), np.uint8), layout.planes))
    if layout.block:
        blocks = _with_scales(rng, layout, blocks, rows, columns)

    def read(start, stop):
        planes, *parts = blocks
        return Blocks(
            tuple(plane[start:stop] for plane in planes), *(p if p is None else p[start:stop] for p in parts)
        )

    return Weight(layout, rows, columns, read)


def ternary_weight(rng, name, rows, columns):
    """As Bonsai's are: with no code for +2 and, in Q2_0, with each scale twice."""
    layout = FORMATS[name].layout
    scaled = random_weight(rng, replace(layout, block=max(128, layout.block)), rows, columns)
    (codes,) = pack_codes(rng.integers(0, 3, (rows, columns), np.uint8), (2,))

    def read(start, stop):
        scales = scaled.read(start, stop).scales.repeat(scaled.layout.block // layout.block, axis=1)
        return Blocks((codes[start:stop],), scales)

    return Weight(layout, rows, columns, read)


def _with_scales(rng, layout, blocks, rows, columns):
    scales = rng.uniform(0.5, 1.5, (rows, columns // layout.block))
    scales *= rng.choice([-1, 1], scales.shape)
    offsets = -scales * rng.uniform(0.4, 0.6, scales.shape) * (2**layout.bits - 1)
    blocks = blocks._replace(scales=scales, offsets=offsets if layout.has_offsets else None)
    if layout.group:
        low = 8 if layout.has_offsets else -32
        sub_scales, sub_offsets = rng.integers(low, 32, (2, rows, columns // layout.group), np.int8)
        blocks = blocks._replace(
            sub_scales=sub_scales, sub_offsets=sub_offsets if layout.has_offsets else None
        )
    size = dequantize(layout, blocks).std() * columns**0.5
    dtype = FLOAT_TYPES[layout.scale_type]
    return blocks._replace(
        scales=(scales / size).astype(dtype),
        offsets=(offsets / size).astype(dtype) if layout.has_offsets else None,
    )


def tiny_decoder(
    layout=FORMATS["F32"].layout,
    *,
    seed=0,
    vocab_size=301,
    hidden=256,
    ffn=512,
    layers=2,
    heads=4,
    kv_heads=2,
    head_size=64,
    tied=True,
    biases=False,
    head_norms=False,
    make_weight=None,
):
    """`layout` may be a list, which the matrices then take in turn."""
    rng = np.random.default_rng(seed)
    layouts = list(layout) if isinstance(layout, list) else [layout]

    def weight(rows, columns):
        layouts.append(layouts.pop(0))
        return (make_weight or random_weight)(rng, layouts[-1], rows, columns)

    def norm(size):
        return Norm(rng.uniform(0.5, 1.5, size).astype(np.float32), 1e-6)

    def bias(size):
        return rng.normal(0, 0.3, size).astype(np.float32) if biases else None

    rope = Rope(1e4 ** -np.linspace(0, 1, head_size // 2, endpoint=False), 1.1)
    widths = [count * head_size for count in (heads, kv_heads, kv_heads)]
    blocks = tuple(
        Block(
            Linear(tuple(weight(rows, hidden) for rows in widths), norm(hidden), bias(sum(widths))),
            Attention(
                index, heads, kv_heads, head_size, rope, *(norm(head_size) for _ in range(2 * head_norms))
            ),
            Linear((weight(hidden, widths[0]),), bias=bias(hidden)),
            Linear((weight(ffn, hidden), weight(ffn, hidden)), norm(hidden), gated=True),
            Linear((weight(hidden, ffn),)),
        )
        for index in range(layers)
    )
    embedding = weight(vocab_size, hidden)
    return Decoder(
        embedding, blocks, Linear((embedding if tied else weight(vocab_size, hidden),), norm(hidden))
    )


def tiny_hybrid(
    layout=FORMATS["F32"].layout,
    *,
    seed=0,
    vocab_size=301,
    hidden=256,
    kinds="DDAD",
    head_size=64,
    state_size=32,
    key_heads=2,
    sharing=2,
    tiled=False,
    block=64,
):
    """A `D` in `kinds` is a DeltaNet layer, and an `A` gated attention. A `block` of 0 rotates nothing."""
    rng = np.random.default_rng(seed)
    value_heads, heads = key_heads * sharing, 4

    @cache
    def rotation(columns):
        return Rotation(block, rng.choice(np.float32([-1, 1]), columns)) if block else None

    def weight(rows, columns):
        return replace(random_weight(rng, layout, rows, columns), rotation=rotation(columns))

    def uniform(low, high, *shape):
        return rng.uniform(low, high, shape).astype(np.float32)

    def norm(size):
        return Norm(uniform(0.5, 1.5, size), 1e-6)

    def attention(index):
        rope = Rope(1e4 ** -np.linspace(0, 1, head_size // 8, endpoint=False))
        mixer = Attention(index, heads, 2, head_size, rope, norm(head_size), norm(head_size), gated=True)
        return mixer, (weight(mixer.columns, hidden),)

    def delta_net(index):
        taps = uniform(-0.7, 0.7, (2 * key_heads + value_heads) * state_size, 4)
        decay = -np.exp(uniform(-5, 0, value_heads)), uniform(-1, 1, value_heads)
        sizes = key_heads, value_heads, state_size, state_size
        mixer = DeltaNet(index, *sizes, taps, *decay, norm(state_size), tiled)
        unrotated = random_weight(rng, FORMATS["F32"].layout, 2 * value_heads, hidden)
        return mixer, (weight(mixer.channels + mixer.rows, hidden), unrotated)

    blocks = []
    for place, kind in enumerate(kinds):
        mixer, weights = {"A": attention, "D": delta_net}[kind](kinds[:place].count(kind))
        gate_up = Linear((weight(hidden, hidden), weight(hidden, hidden)), norm(hidden), gated=True)
        output, down = Linear((weight(hidden, mixer.rows),)), Linear((weight(hidden, hidden),))
        blocks.append(Block(Linear(weights, norm(hidden)), mixer, output, gate_up, down))
    embedding = weight(vocab_size, hidden)
    return Decoder(embedding, tuple(blocks), Linear((embedding,), norm(hidden)))
