"""Each choice of products against the reference, and the order of sums, which no step may change."""

from contextlib import closing
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from shohin.kernels.batch import NO_TOKEN, Span
from shohin.kernels.cuda import CudaBackend, tiling
from shohin.kernels.cuda.arithmetic import Order, Products
from shohin.kernels.cuda.tiles import TileFormat, with_scales_merged
from shohin.kernels.layers import Linear, Norm
from shohin.kernels.reference import ReferenceBackend
from shohin.kernels.rotation import Rotation
from tests.kernels.cuda.emulator import Emulator
from tests.kernels.cuda.layouts import LAYOUTS
from tests.support.conformance import GREEDY, TOKENS, error, one_layer
from tests.support.networks import LIMITS, random_weight, tiny_decoder, tiny_hybrid

pytestmark = pytest.mark.cuda

BYTES = 0.04  # what rounding activations to 8 bits may cost, as on the CPU


def logits_alone(backend, network, tokens):
    with closing(backend.load(network, LIMITS)) as executor:
        executor.run([Span.alone(network.kv_shape, tokens, 0, [GREEDY] * len(tokens))])
        return np.array([executor.logits(row) for row in range(len(tokens))])


def off_by(backend, network, tokens):
    return error(logits_alone(backend, network, tokens), logits_alone(ReferenceBackend(), network, tokens))


def with_head(name):
    """Only its head and its embedding are in this layout, so that each layout costs few kernels."""
    network = tiny_decoder(LAYOUTS["Q1_0"], layers=1, ffn=256, vocab_size=45, heads=2, kv_heads=1)
    head = replace(network.head, weights=(random_weight(np.random.default_rng(1), LAYOUTS[name], 45, 256),))
    return replace(network, head=head)


@pytest.mark.parametrize(
    ("products", "name"),
    [
        (products, name)
        for products in (Products.INT8, Products.DP4A)
        for name, layout in LAYOUTS.items()
        if TileFormat.of(layout).products(products) is products or name in ("F16", "MLX8")
    ],
)
def test_bytes_in_every_layout(using, products, name):
    assert off_by(using(products), with_head(name), [3, 44, 9]) < BYTES


@pytest.mark.parametrize("products", ["int8", "dp4a"])
def test_bytes_in_a_rotated_hybrid(using, products):
    network = tiny_hybrid(LAYOUTS["PTQ1_0"], kinds="DA", block=128)
    assert off_by(using(products), network, TOKENS[:5]) < 2 * BYTES


@pytest.mark.parametrize("products", ["f16", "dp4a"])
def test_a_rotation_as_wide_as_bonsai_s_is_finished_by_the_last_of_many_blocks(using, products):
    network = one_layer(LAYOUTS["Q1_0"], hidden=128, ffn=2048, heads=2, kv_heads=1)
    [block], signs = network.blocks, np.random.default_rng(0).choice(np.float32([-1, 1]), 2048)
    down = Linear((replace(block.down.weights[0], rotation=Rotation(1024, signs)),))
    network = replace(network, blocks=(replace(block, down=down),))
    assert off_by(using(products), network, [1, 2, 3]) < (4e-3 if products == "f16" else BYTES)


def test_bytes_in_widths_that_do_not_fill_a_tile(using):
    network = one_layer(LAYOUTS["Q4_0"], hidden=96, ffn=160, heads=2, kv_heads=1)
    assert off_by(using("dp4a"), network, [1, 2, 3]) < BYTES


@pytest.mark.parametrize("number", [np.nan, np.inf])
def test_bytes_keep_a_number_that_is_not_finite(using, number):
    network = with_head("Q1_0")
    bias = np.zeros(256, np.float32)
    bias[77] = number
    block = replace(network.blocks[0], down=replace(network.blocks[0].down, bias=bias))
    with closing(using("dp4a").load(replace(network, blocks=(block,)), LIMITS)) as executor:
        assert executor.run([Span([1], 0, [0], [GREEDY])]) == [NO_TOKEN]


def test_ternary_weights_in_q2_0_reach_the_tensor_cores_as_bytes(using):
    network = with_head("Q2_0_G128")
    [weight] = network.head.weights

    def read(start, stop):
        blocks = weight.read(start, stop)
        return blocks._replace(scales=blocks.scales.repeat(2, axis=1))

    head = replace(network.head, weights=(replace(weight, layout=LAYOUTS["Q2_0"], read=read),))
    logits = [logits_alone(using("int8"), each, [1]) for each in (network, replace(network, head=head))]
    assert np.array_equal(*logits)
    [uneven] = with_head("Q2_0").head.weights
    assert with_scales_merged(uneven) is uneven


def test_a_card_without_tensor_cores_attends_and_multiplies_floats_by_shuffles():
    assert off_by(CudaBackend(Emulator(capability=(6, 1))), with_head("F16"), [3, 44, 9]) < BYTES


@pytest.mark.parametrize(
    ("name", "products", "order"),
    [
        ("Q1_0", "f16", "fixed"),
        ("Q1_0", "wgmma", "fixed"),
        ("Q1_0", "int8", "fixed"),
        ("Q1_0", "dp4a", "fixed"),
        ("Q8_0", "f16", "fixed"),
        ("Q1_0", "f16", "free"),
    ],
)
def test_every_tiling_gives_the_same_bits(using, monkeypatch, name, products, order):
    """Small matrices would not get most tilings. The last product is wide enough to wrap every pipeline."""
    backend, form = using(products, order), TileFormat.of(LAYOUTS[name])
    network = one_layer(LAYOUTS[name], hidden=128, ffn=128 * 19, heads=2, kv_heads=1)
    network = replace(network, blocks=(replace(network.blocks[0], down=normed(network.blocks[0].down)),))
    tokens = [token % 45 for token in TOKENS[:67]]
    expected, first = logits_alone(ReferenceBackend(), network, tokens), None
    used, order = form.products(Products(products)), Order(order)
    cuts = [cut for count in (128, 16, 8) for cut in tiling.tilings(form, used, order, count)]
    if products == "wgmma":
        cuts = [cuts[0], *tiling.slab_tilings(form, order)]
    for cut in dict.fromkeys(each for each in cuts if order == "fixed" or each.chains < 8):
        monkeypatch.setattr(tiling, "choose_tiling", lambda *_, cut=cut: cut)
        monkeypatch.setattr(tiling, "takes_slabs", lambda *_, cut=cut: cut.in_slabs)
        count = 8 * cut.token_tiles + 3
        logits = logits_alone(backend, network, tokens[:count])
        first = logits if first is None else first
        assert error(logits, expected[:count]) < (4e-3 if used == "f16" else BYTES), cut
        assert order == "free" or np.array_equal(logits, first[:count]), cut


@pytest.mark.parametrize(
    "build",
    [
        lambda: tiny_hybrid(LAYOUTS["PTQ1_0"], kinds="DA", block=128),
        lambda: one_layer(LAYOUTS["Q4_0"], hidden=128, ffn=160, heads=2, kv_heads=1),
    ],
    ids=["rotated", "ragged"],
)
def test_hopper_s_instructions_change_no_bit(using, build):
    network, tokens = build(), [token % 45 for token in TOKENS[:67]]
    assert np.array_equal(*(logits_alone(using(each), network, tokens) for each in ("wgmma", "f16")))


def normed(layer):
    """So that many parts of squares are summed."""
    return replace(layer, norm=Norm(np.ones(layer.columns, np.float32), 1e-6))


def test_attention_gives_the_same_bits_in_a_prompt_in_a_draft_and_in_any_batch(backend, narrow):
    """Far enough into a context that segments have grown, with every page of it the same two."""
    network, length = narrow(heads=2, kv_heads=1, layers=1), 17_050
    tokens, size = [token % 45 for token in TOKENS], network.kv_shape.page_bytes
    limits = msgspec.structs.replace(LIMITS, context=length + 40)

    def logits(executor, start, first, count, neighbours):
        pages = [index % 2 * size for index in range(start // 32)] + [2 * size, 3 * size, 4 * size]
        others = [Span([1], 0, [(5 + index) * size]) for index in range(neighbours)]
        executor.run([Span(tokens[first : first + count], start + first, pages, [GREEDY] * count), *others])
        return np.array([executor.logits(row) for row in range(count)])

    with (
        closing(backend.load(network, limits)) as executor,
        closing(ReferenceBackend().load(network, limits)) as other,
    ):
        for each in executor, other:
            each.run([Span(tokens[:64], 0, [0, size]), Span(tokens[64:], 0, [2 * size])])
        for start in 64 + 20, 512 - 12, length // 32 * 32 + 20:
            prompt = logits(executor, start, 0, 36, 0)
            assert error(prompt, logits(other, start, 0, 36, 0)) < 4e-3
            for first, count, neighbours in (11, 1, 0), (12, 1, 9), (10, 4, 1):
                assert np.array_equal(
                    logits(executor, start, first, count, neighbours), prompt[first:][:count]
                )
