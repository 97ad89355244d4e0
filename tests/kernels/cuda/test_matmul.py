from contextlib import closing
from dataclasses import replace

import pytest

from shohin.errors import BackendError
from shohin.kernels.batch import NO_TOKEN, Draw, Sampler, Span
from shohin.kernels.formats import FORMATS
from shohin.kernels.layers import Linear
from shohin.kernels.weights import Coding, Layout
from tests.kernels.cuda.layouts import dense
from tests.support.networks import LIMITS, tiny_decoder

pytestmark = pytest.mark.cuda

GREEDY = Draw(Sampler())
F32 = FORMATS["F32"].layout


def one_layer(layout, **options):
    return tiny_decoder(layout, **{"layers": 1, "ffn": 256, "vocab_size": 45} | options)


def run_prompt(pair, count, draws):
    pair.run([Span(pair.tokens(count), 0, pair.pages(3), [GREEDY] * draws)])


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
