from dataclasses import replace

import numpy as np
import pytest

from shohin.errors import BackendError
from shohin.kernels.batch import Draw, Sampler, Span
from shohin.kernels.cuda import tiling
from shohin.kernels.cuda.tiles import TileFormat
from shohin.kernels.formats import FORMATS
from shohin.kernels.layers import Linear
from shohin.kernels.weights import Coding, Layout
from tests.kernels.cuda.layouts import LAYOUTS, dense
from tests.support.networks import random_weight, tiny_decoder

pytestmark = pytest.mark.cuda

GREEDY = Draw(Sampler())
Q1_0, Q4_0, Q8_0, F32 = (FORMATS[name].layout for name in ("Q1_0", "Q4_0", "Q8_0", "F32"))


def one_layer(layout, **options):
    return tiny_decoder(layout, **{"layers": 1, "ffn": 256, "vocab_size": 45} | options)


def run_prompt(pair, count, draws):
    pair.run([Span(pair.tokens(count), 0, pair.pages(3), [GREEDY] * draws)])


def load(twins, layout, **options):
    pair = twins(one_layer(layout, **options))
    if layout.group and layout.has_offsets:  # a weight is then the difference of two rounded products
        pair.tolerance = 0.01
    return pair


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_matches_the_reference(twins, name):
    run_prompt(load(twins, LAYOUTS[name], biases=True), 5, 2)


@pytest.mark.parametrize("name", ["Q1_0", "Q2_0", "Q4_K", "F16"])
def test_any_number_of_streams(twins, name):
    pair = load(twins, LAYOUTS[name])
    for streams in 1, 7, 8, 9, 33:
        pair.run([Span(pair.tokens(1), 0, pair.pages(1), [GREEDY]) for _ in range(streams)])


def every_tiling(*names):
    for name in names:
        weights = TileFormat.of(LAYOUTS[name])
        for cut in dict.fromkeys(cut for power in range(3, 13) for cut in tiling.tilings(weights, 2**power)):
            yield pytest.param(LAYOUTS[name], cut, id=f"{name}-{'-'.join(map(str, cut))}")


@pytest.mark.parametrize(("layout", "cut"), list(every_tiling("Q1_0", "Q8_0")))
def test_every_tiling_whatever_the_size(twins, monkeypatch, layout, cut):
    """Small matrices would not get most tilings. The last product is wide enough to wrap every pipeline."""
    monkeypatch.setattr(tiling, "choose_tiling", lambda *_: cut)
    ffn = 128 * (cut.column_warps * cut.depth + 3)
    pair = twins(one_layer(layout, hidden=128, ffn=ffn, heads=2, kv_heads=1))
    tokens = 8 * cut.token_tiles + 3
    run_prompt(pair, tokens, tokens)


def test_widths_that_do_not_fill_a_tile(twins):
    run_prompt(twins(tiny_decoder(Q4_0, hidden=96, ffn=160, heads=3, kv_heads=1, head_size=32)), 7, 3)


def test_matrices_of_one_layer_may_differ_in_layout(twins):
    run_prompt(twins(tiny_decoder([Q1_0, Q4_0, Q8_0], tied=False, biases=True)), 6, 6)


def test_stacked_matrices_may_have_odd_rows(twins):
    network, random = one_layer(Q4_0), np.random.default_rng(1)

    def stacked(layer, *rows):
        return replace(layer, weights=tuple(random_weight(random, Q4_0, count, 256) for count in rows))

    block = replace(network.blocks[0], down=stacked(network.blocks[0].down, 16, 101, 139))
    run_prompt(twins(replace(network, blocks=(block,), head=stacked(network.head, 7, 38))), 3, 3)


def scaled(weight, factor):
    return dense(weight.to_floats() * factor)


@pytest.mark.parametrize("factor", [0.02, 1e5])
def test_the_residual_stream_may_be_tiny_or_beyond_half_precision(twins, factor):
    network = one_layer(F32)
    block = network.blocks[0]
    output, down = (Linear((scaled(layer.weights[0], factor),)) for layer in (block.output, block.down))
    embedding = scaled(network.embedding, min(factor, 1))
    run_prompt(
        twins(replace(network, embedding=embedding, blocks=(replace(block, output=output, down=down),))), 4, 4
    )


def test_weights_beyond_half_precision_are_refused(twins):
    network = one_layer(F32)
    with pytest.raises(BackendError, match="half precision"):
        twins(replace(network, embedding=scaled(network.embedding, 1e7)))


def test_a_layout_without_a_kernel_is_refused(twins):
    with pytest.raises(BackendError, match="no kernel"):
        twins(one_layer(Layout(Coding.INTEGER, 4, block=16)))
