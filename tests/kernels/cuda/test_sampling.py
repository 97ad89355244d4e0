"""The device's choices against the reference sampler's, on the very same logits."""

from contextlib import closing

import numpy as np
import pytest

from shohin.kernels.batch import Adjustments, Draw, Sampler, Span, mask_words
from shohin.kernels.formats import FORMATS
from shohin.kernels.reference.sampling import sample
from tests.support.networks import LIMITS, tiny_decoder

pytestmark = pytest.mark.cuda

VOCAB_SIZE, DRAWS = 9001, 8
FILTERS = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 1e-40},
    {"temperature": 0.5, "top_k": 20, "top_p": 0.85},
    {"temperature": 5, "top_k": 1},
    {"temperature": 5, "top_k": 3},
    {"temperature": 2, "top_k": 1000},
    {"temperature": 2, "top_k": 10**12},
    {"temperature": 0.7, "top_p": 0.5},
    {"temperature": 1.5, "top_p": 0.01},
    {"temperature": 1.5, "top_p": 1e-9},
    {"temperature": 1, "min_p": 0.2},
    {"temperature": 1, "min_p": 1},
    {"temperature": 1.2, "top_k": 200, "top_p": 0.6, "min_p": 0.3},
]


@pytest.fixture(scope="module")
def check(backend):
    sizes = {"hidden": 64, "ffn": 32, "head_size": 32, "layers": 1, "vocab_size": VOCAB_SIZE}
    with closing(backend.load(tiny_decoder(FORMATS["Q8_0"].layout, **sizes), LIMITS)) as executor:

        def run(draws):
            tokens = executor.run([Span(range(len(draws)), 0, [0], draws)])
            assert tokens == [sample(executor.logits(i), draw, i + 1) for i, draw in enumerate(draws)]
            return tokens

        yield run


def mask_of(tokens):
    allowed = np.zeros(32 * mask_words(VOCAB_SIZE), bool)
    allowed[tokens] = True
    return np.packbits(allowed, bitorder="little").view(np.uint32)


def adjustments_of(tokens, divisors, shifts):
    return Adjustments(
        np.array(tokens, np.int32), *(np.full(len(tokens), each, np.float32) for each in (divisors, shifts))
    )


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_filters(check, filters):
    check([Draw(Sampler(**filters, seed=seed)) for seed in range(DRAWS)])


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_filters_after_masks_and_adjustments(check, filters):
    random = np.random.default_rng(0)

    def some(count):
        return random.choice(VOCAB_SIZE, count, replace=False)

    def adjustments(count):
        return adjustments_of(some(count), random.uniform(0.5, 2, count), random.normal(0, 2, count))

    masks = [None, some(1), some(5), some(4000), None, [VOCAB_SIZE - 1], some(300), None]
    counts = [None, None, 0, VOCAB_SIZE, 700, 3, None, 1]
    check(
        [
            Draw(
                Sampler(**filters, seed=-seed),
                None if count is None else adjustments(count),
                None if mask is None else mask_of(mask),
            )
            for seed, (mask, count) in enumerate(zip(masks, counts, strict=True))
        ]
    )


def test_equal_logits_are_kept_together_and_greedy_takes_the_first(check):
    tied = [17, 18, 5000, 9000]
    level = adjustments_of(tied, 1, 2.0**30)  # so large a shift leaves nothing of the logits
    assert check([Draw(Sampler(), level)]) == [17]
    for filters in {"top_k": 2}, {"top_p": 0.1}:
        assert set(check([Draw(Sampler(1, seed=seed, **filters), level) for seed in range(24)])) == set(tied)
