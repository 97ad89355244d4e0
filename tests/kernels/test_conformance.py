"""What every back end must compute, against the NumPy reference: each format and KV precision."""

import itertools
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from shohin.kernels.batch import Span
from shohin.kernels.kv import KvPrecision, page_reference
from shohin.kernels.layers import Linear, Rope
from tests.kernels.cuda.layouts import LAYOUTS, dense
from tests.support.conformance import GREEDY, on_each_backend, one_layer, only_on, tolerance
from tests.support.networks import LIMITS, random_weight, tiny_decoder
from tests.support.twins import Generation

F16, Q8, Q4 = KvPrecision
ROUNDED_CODES = 0.03  # a key that differs in its last bit may round to another code


def run_prompt(pair, count, draws):
    pair.run([Span(pair.tokens(count), 0, pair.pages(3), [GREEDY] * draws)])


# Weights


@on_each_backend("name", LAYOUTS, quick=("F32", "Q8_0", "Q1_0", "Q2_0", "Q6_K"))
def test_every_layout(load, name):
    pair = load(one_layer(LAYOUTS[name], biases=True))
    for count, draws in (1, 1), (5, 2), (17, 1):
        run_prompt(pair, count, draws)


@on_each_backend("name", ["Q1_0", "Q2_0", "Q4_K", "Q6_K", "F16"], quick=["Q1_0"])
def test_any_number_of_streams(load, name):
    pair = load(one_layer(LAYOUTS[name]))
    for streams in 1, 7, 8, 9, 33:
        pair.run([Span(pair.tokens(1), 0, pair.pages(1), [GREEDY]) for _ in range(streams)])


@on_each_backend("name", ["F32", "Q4_0", "F8_E4M3"], quick=["F32"])
def test_widths_that_do_not_fill_a_tile(load, name):
    sizes = {"hidden": 96, "ffn": 160, "heads": 3, "kv_heads": 1}
    run_prompt(load(one_layer(LAYOUTS[name], **sizes, tied=False)), 7, 3)
    run_prompt(load(tiny_decoder(LAYOUTS[name], **sizes, head_size=32)), 7, 3)


MIXTURES = ["F32+Q8_0+Q1_0+Q2_0+Q6_K", "Q1_0+Q4_0+Q8_0"]


@on_each_backend("names", MIXTURES, quick=MIXTURES[:1])
def test_matrices_of_one_layer_may_differ_in_layout(load, names):
    run_prompt(
        load(tiny_decoder([LAYOUTS[name] for name in names.split("+")], tied=False, biases=True)), 6, 6
    )


@only_on("cpu", "mlx")
def test_every_position_of_a_prompt_through_mixed_layouts(load):
    layouts = [LAYOUTS[name] for name in MIXTURES[0].split("+")]
    pair = load(tiny_decoder(layouts, biases=True))
    pair.run([Span(pair.tokens(40), 0, pair.pages(2), [GREEDY] * 40)])


@only_on("cpu", "mlx")
@pytest.mark.parametrize(
    "shape",
    [
        {"biases": True, "head_norms": True},
        {"heads": 9, "kv_heads": 3, "hidden": 96, "ffn": 160, "tied": False},
        {"heads": 34, "kv_heads": 1, "layers": 1},
        pytest.param({"heads": 2, "kv_heads": 1, "head_size": 80, "biases": True}, marks=pytest.mark.slow),
        pytest.param({"heads": 2, "kv_heads": 2, "head_size": 128}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_every_position_of_a_long_prompt(load, shape):
    pair = load(tiny_decoder(**shape))
    pages, tokens = pair.pages(5), pair.tokens(150)
    for start in 0, LIMITS.tokens:
        part = tokens[start : start + LIMITS.tokens]
        pair.run([Span(part, start, pages, [GREEDY] * len(part))])


@on_each_backend("name", ["Q8_0", "Q4_0"], quick=["Q8_0"])
def test_stacked_matrices_may_have_odd_rows(load, name):
    network, random = one_layer(LAYOUTS[name]), np.random.default_rng(1)

    def stacked(layer, *rows):
        weights = (random_weight(random, LAYOUTS[name], count, 256) for count in rows)
        return replace(layer, weights=tuple(weights))

    block = replace(network.blocks[0], down=stacked(network.blocks[0].down, 16, 101, 139))
    run_prompt(load(replace(network, blocks=(block,), head=stacked(network.head, 7, 38))), 3, 3)


# Attention and pages


HEAD_SHAPES = {
    "9 on 3 of 64": {"heads": 9, "kv_heads": 3, "head_size": 64, "biases": True, "head_norms": True},
    "34 on 1 of 64": {"heads": 34, "kv_heads": 1, "head_size": 64, "layers": 1},
    "4 on 2 of 128": {"head_size": 128, "head_norms": True},
    "2 on 2 of 16": {"heads": 2, "head_size": 16},
    "6 on 2 of 80": {"heads": 6, "head_size": 80, "head_norms": True},
    "12 on 1 of 32": {"heads": 12, "kv_heads": 1, "head_size": 32},
    "2 on 1 of 256": {"heads": 2, "kv_heads": 1, "head_size": 256, "head_norms": True},
}


@on_each_backend("shape", HEAD_SHAPES, quick=list(HEAD_SHAPES)[:2])
def test_head_shapes_through_prefill_drafts_and_compressed_pages(load, narrow, shape):
    pair = load(narrow(**HEAD_SHAPES[shape]))
    pages, start = pair.pages(4), 0
    for count, draws in (37, 1), (1, 1), (21, 0), (7, 7):
        pair.run([Span(pair.tokens(count), start, pages, [GREEDY] * draws)])
        start += count

    smaller = [page_reference(*each) for each in zip(pair.pages(2), (Q8, Q4), strict=True)]
    pair.move_pages(list(zip(pages, smaller, strict=False)))
    pages[:2] = smaller
    pair.tolerance = ROUNDED_CODES
    for count in 1, 33:
        pair.run([Span(pair.tokens(count), start, pages, [GREEDY])])
        start += count


def test_long_contexts(load, narrow):
    pair = load(narrow(heads=2, kv_heads=1), msgspec.structs.replace(LIMITS, context=2000))
    pages = pair.pages(60)
    for start in range(0, 1248, 96):
        pair.run([Span(pair.tokens(96), start, pages)])
    for start, count in (1248, 29), (1277, 6), (1283, 1), (766, 4):  # a GPU splits these among its blocks
        spans = [Span(pair.tokens(count), start, pages, [GREEDY] * min(count, 4))]
        pair.run(spans)
        pair.run([*spans, Span(pair.tokens(1), 0, pair.pages(1), [GREEDY])])


def test_a_step_may_mix_prefill_and_decoding(load, narrow):
    pair = load(narrow())
    tables = [pair.pages(4) for _ in range(4)]
    pair.run([Span(pair.tokens(count), 0, pages) for count, pages in zip((31, 32, 33), tables, strict=False)])
    spans = [(1, 31, 1), (40, 32, 2), (3, 33, 3), (45, 0, 0)]
    pair.run(
        [
            Span(pair.tokens(n), start, pages, [GREEDY] * draws)
            for (n, start, draws), pages in zip(spans, tables, strict=True)
        ]
    )
    pair.run(
        [Span([1], start + n, pages, [GREEDY]) for (n, start, _), pages in zip(spans, tables, strict=True)]
    )


def with_exact_keys_and_values(narrow):
    """One layer whose keys and values are copies of half-precision numbers, the same on any back end."""
    network, random = narrow(layers=1), np.random.default_rng(2)
    block = network.blocks[0]
    copies = np.eye(64, dtype=np.float32)[random.integers(64, size=block.mixer.columns)]
    still = Rope(np.zeros(block.mixer.head_size // 2))
    block = replace(block, qkv=Linear((dense(copies),)), mixer=replace(block.mixer, rope=still))
    embedding = random.standard_normal((network.vocab_size, 64)).astype(np.float16) / 2
    embedding[:, 5] = embedding[7] = 0  # a channel and a token whose scales are zero
    return replace(network, embedding=dense(embedding), blocks=(block,))


@pytest.mark.parametrize(
    "route", [(Q8,), (Q4,), (Q8, Q4), (Q8, Q8), (Q4, Q4), (F16,)], ids=lambda r: "-".join(p.name for p in r)
)
def test_moved_pages_get_the_codes_that_the_reference_gives_them(load, narrow, route):
    pair = load(with_exact_keys_and_values(narrow))
    pair.tolerance = min(pair.tolerance, 1.5e-3)
    pages = pair.pages(2)
    pair.run([Span(range(32), 0, pages)])
    stops = [pages[0], *(page_reference(*each) for each in zip(pair.pages(len(route)), route, strict=True))]
    pair.move_pages(list(itertools.pairwise(stops)))
    pair.run([Span(pair.tokens(32), 0, pages)])  # the source is free to be written over
    pair.run([Span(pair.tokens(4), 32, [stops[-1], pages[1]], [GREEDY] * 4)])


def test_a_page_that_held_codes_can_be_partly_written(load, narrow):
    pair = load(narrow(layers=1))
    first, second = pair.pages(2)
    pair.run([Span(pair.tokens(32), 0, [first])])
    pair.move_pages([(first, page_reference(second, Q8))])
    for start in 0, 3:
        pair.run([Span(pair.tokens(3), start, [second], [GREEDY])])


# Networks other than a stack of blocks


class Branching:
    """One tensor feeds layers with other norms, a norm follows attention, and a layer adds to its input."""

    def __init__(self, decoder):
        self.decoder, self.vocab_size, self.kv_shape = decoder, decoder.vocab_size, decoder.kv_shape
        [self.block] = decoder.blocks
        self.output = replace(self.block.output, norm=self.block.gate_up.norm)

    def forward(self, ops):
        block, x = self.block, ops.embed(self.decoder.embedding)
        mixed, gated = block.mix(ops, x), ops.linear(x, block.gate_up)
        x = ops.linear(gated, block.down, residual=ops.linear(mixed, self.output, residual=x))
        x = ops.keep_drawn(ops.linear(gated, block.output, residual=x))
        return ops.linear(ops.linear(x, block.down, residual=x), self.decoder.head)


@only_on("cuda", "mlx")
def test_one_tensor_may_feed_several_layers(backend, twins):
    pair = twins(Branching(one_layer(LAYOUTS["Q8_0"])))
    pair.tolerance = tolerance(backend, LAYOUTS["Q8_0"])
    for count, draws in (1, 1), (20, 3), (5, 5):
        run_prompt(pair, count, draws)


# Limits


def test_decoding_reaches_the_end_of_the_context(load, narrow):
    Generation(load(narrow(), msgspec.structs.replace(LIMITS, context=32)), 16).step(17)


def test_a_step_may_fill_every_limit(load, narrow):
    pair = load(narrow(), msgspec.structs.replace(LIMITS, tokens=77, spans=11, draws=77, context=7))
    pair.run([Span(pair.tokens(7), 0, pair.pages(1), [GREEDY] * 7) for _ in range(11)])


def test_a_bad_step_is_refused_before_it_reaches_a_kernel(load, narrow):
    pair = load(narrow())
    for *bad, reason in (
        ([45], 0, [0], "outside the vocabulary"),
        ([-1], 0, [0], "outside the vocabulary"),
        ([1], 32, [0], "page is missing"),
        ([1], 0, [LIMITS.kv_bytes], "outside the pool"),
        ([1], 0, [1 << 40], "outside the pool"),
        ([1], 700, [0] * 30, "out of range"),
    ):
        with pytest.raises(ValueError, match=reason):
            pair.tested.run([Span(*bad)])
    Generation(pair, 3).step()


def test_bandwidth_is_measured(backend, monkeypatch):
    monkeypatch.setattr("shohin.host.BANDWIDTH_PROBE_BYTES", 1 << 20)
    assert backend.bandwidth() > 0
