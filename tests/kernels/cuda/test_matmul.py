from contextlib import closing
from dataclasses import replace

import pytest

from shohin.errors import BackendError
from shohin.kernels.batch import NO_TOKEN, Draw, Sampler, Span
from shohin.kernels.cuda import tiling
from shohin.kernels.cuda.tiles import TileFormat
from shohin.kernels.formats import FORMATS
from shohin.kernels.layers import Linear
from shohin.kernels.weights import Coding, Layout
from tests.kernels.cuda.layouts import LAYOUTS, dense
from tests.support.networks import LIMITS, tiny_decoder

pytestmark = pytest.mark.cuda

GREEDY = Draw(Sampler())
F32 = FORMATS["F32"].layout


def one_layer(layout, **options):
    return tiny_decoder(layout, **{"layers": 1, "ffn": 256, "vocab_size": 45} | options)


def run_prompt(pair, count, draws):
    pair.run([Span(pair.tokens(count), 0, pair.pages(3), [GREEDY] * draws)])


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


def test_an_activation_beyond_half_precision_gives_no_token_and_not_a_wrong_one(backend):
    network = one_layer(F32)
    [block] = network.blocks
    gate_up = replace(block.gate_up, weights=tuple(scaled(each, 1e3) for each in block.gate_up.weights))
    with closing(
        backend.load(replace(network, blocks=(replace(block, gate_up=gate_up),)), LIMITS)
    ) as executor:
        assert executor.run([Span([1], 0, [0], [Draw(Sampler())])]) == [NO_TOKEN]


def test_weights_beyond_half_precision_are_refused(twins):
    network = one_layer(F32)
    with pytest.raises(BackendError, match="half precision"):
        twins(replace(network, embedding=scaled(network.embedding, 1e7)))


def test_a_layout_without_a_kernel_is_refused(twins):
    with pytest.raises(BackendError, match="no kernel"):
        twins(one_layer(Layout(Coding.INTEGER, 4, block=16)))
