"""On every back end, a number that is not finite gives no token and harms no other sequence."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from shohin.kernels.batch import NO_TOKEN, Draw, Sampler, Span
from shohin.kernels.weights import FLOAT_TYPES, Blocks
from tests.kernels.cuda.layouts import LAYOUTS
from tests.support.conformance import GREEDY, on_each_backend, one_layer
from tests.support.networks import LIMITS, tiny_decoder

BAD_ROW = 9
PLACES = {"q": ("qkv", 0), "k": ("qkv", 1), "v": ("qkv", 2), "output": ("output", 0)}
PLACES |= {"gate": ("gate_up", 0), "up": ("gate_up", 1), "down": ("down", 0)}


def spoilt(weight, number, row=BAD_ROW):
    """With `number` as one scale, or as one weight if there are none."""

    def read(start, stop):
        blocks = weight.read(start, stop)
        numbers = (
            blocks.planes[0].view(FLOAT_TYPES[weight.layout.coding])
            if blocks.scales is None
            else blocks.scales
        )
        numbers = numbers.copy()
        numbers[np.arange(start, stop) == row, -1] = number
        return Blocks((numbers.view(np.uint8),)) if blocks.scales is None else blocks._replace(scales=numbers)

    return replace(weight, read=read)


def with_spoilt_matrix(network, matrix, number):
    def spoil(layer, index):
        weights = (
            spoilt(each, number) if place == index else each for place, each in enumerate(layer.weights)
        )
        return replace(layer, weights=tuple(weights))

    if matrix == "embedding":
        return replace(network, embedding=spoilt(network.embedding, number))
    if matrix == "head":
        return replace(network, head=spoil(network.head, 0))
    (first, *others), (name, index) = network.blocks, PLACES[matrix]
    return replace(network, blocks=(replace(first, **{name: spoil(getattr(first, name), index)}), *others))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("matrix", ["embedding", *PLACES, "head"])
@on_each_backend("case", ["Q8_0 nan", "Q1_0 nan", "Q1_0 inf", "F32 inf", "BF16 -inf"], quick=["Q1_0 nan"])
def test_one_scale_that_is_not_finite_gives_no_token(backend, case, matrix):
    name, number = case.split()
    network = with_spoilt_matrix(one_layer(LAYOUTS[name], tied=False), matrix, float(number))
    elsewhere = np.array([1, 0], np.uint32)  # the logits count even where a mask rules them out
    draws = [GREEDY, Draw(Sampler(1, top_k=5, top_p=0.9)), Draw(Sampler(1), mask=elsewhere)]
    with closing(backend.load(network, LIMITS)) as executor:
        assert executor.run([Span([BAD_ROW], 0, [0], [GREEDY])]) == [NO_TOKEN]
        assert (
            executor.run([Span([1, BAD_ROW, *range(10, 45)], 0, [0, network.kv_shape.page_bytes], draws)])
            == [NO_TOKEN] * 3
        )


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_ruined_sequence_harms_no_other(backend):
    """Not in its step, nor in the step that a GPU has queued behind that, nor through its pages."""
    network = tiny_decoder(LAYOUTS["Q1_0"], ffn=256, vocab_size=301, tied=False)
    first, second = [0], [network.kv_shape.page_bytes]

    def decode(network):
        """Two go on with what they draw. One leaves after 12 steps, and its page is used again."""
        with closing(backend.load(network, LIMITS)) as executor:
            rows, logits = [[1, 2]], []
            for start in range(14):
                live = list(zip(rows[-1], (second, first), strict=False))[: 2 if start < 12 else 1]
                rows.append(
                    executor.run([Span([t], start, p, [Draw(Sampler(9, seed=p[0]))]) for t, p in live])
                )
                logits.append(executor.logits(0))
            executor.run([Span([1, 2, 1], 0, first, [GREEDY])])
            return rows, np.array([*logits, executor.logits(0)])

    sound, expected = decode(network)
    last = sound[11][1]
    assert sum(row.count(last) for row in sound) == 1
    ruined, logits = decode(replace(network, embedding=spoilt(network.embedding, np.nan, last)))
    sound[12][1] = NO_TOKEN
    assert ruined == sound
    assert np.array_equal(logits, expected)
