"""Each back end's choices against the reference sampler's, on the very same logits."""

import itertools
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from shohin.kernels.batch import NO_TOKEN, Adjustments, Draw, Sampler, Span, mask_words
from shohin.kernels.reference.sampling import sample
from tests.support.conformance import GREEDY, only_on
from tests.support.networks import LIMITS

VOCAB_SIZE = 9001
FILTERS = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 1e-6},  # the least that a request can have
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
def sampling(backend, narrow):
    with closing(backend.load(narrow(layers=1, vocab_size=VOCAB_SIZE), LIMITS)) as executor:
        yield executor


def check(executor, draws):
    tokens = executor.run([Span(range(len(draws)), 0, [0], draws)])
    assert tokens == [sample(executor.logits(i), draw, i + 1) for i, draw in enumerate(draws)]
    return tokens


def mask_of(tokens):
    allowed = np.zeros(32 * mask_words(VOCAB_SIZE), bool)
    allowed[tokens] = allowed[VOCAB_SIZE:] = True  # bits past the vocabulary allow nothing
    return np.packbits(allowed, bitorder="little").view(np.uint32)


def adjustments_of(tokens, divisors, shifts):
    return Adjustments(
        np.array(tokens, np.int32), *(np.full(len(tokens), each, np.float32) for each in (divisors, shifts))
    )


def check_alone_and_after_masks_and_adjustments(sampling, filters):
    check(sampling, [Draw(Sampler(**filters, seed=seed)) for seed in range(8)])
    random = np.random.default_rng(0)

    def some(count):
        return random.choice(VOCAB_SIZE, count, replace=False)

    def adjustments(count):
        return adjustments_of(some(count), random.uniform(0.5, 2, count), random.normal(0, 2, count))

    masks = [None, some(1), some(5), some(4000), None, [VOCAB_SIZE - 1], some(300), None]
    counts = [None, None, 0, VOCAB_SIZE, 700, 3, None, 1]
    draws = [
        Draw(
            Sampler(**filters, seed=-seed),
            None if count is None else adjustments(count),
            None if mask is None else mask_of(mask),
        )
        for seed, (mask, count) in enumerate(zip(masks, counts, strict=True))
    ]
    check(sampling, draws)


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_filters(sampling, filters):
    check_alone_and_after_masks_and_adjustments(sampling, filters)


@only_on("cuda", "mlx", "metal")
def test_a_temperature_that_a_gpu_would_flush_to_zero(sampling):
    check_alone_and_after_masks_and_adjustments(sampling, {"temperature": 1e-40})


@only_on("cpu", "mlx")
def test_random_masks_and_adjustments(sampling):
    random, draws = np.random.default_rng(0), []
    for seed in range(200):
        allowed = np.flatnonzero(random.random(VOCAB_SIZE) < random.choice([0.0002, 0.5, 1]))
        tokens = random.choice(VOCAB_SIZE, random.integers(3000), replace=False)
        adjustments = adjustments_of(tokens, *random.uniform([[0.5], [-3]], [[2], [3]], (2, len(tokens))))
        sampler = Sampler(seed % 3 / 2, top_k=seed % 50, top_p=0.8, seed=seed)
        draws.append(Draw(sampler, adjustments, mask_of([*allowed, VOCAB_SIZE - 1])))
    for first in range(0, len(draws), 32):
        check(sampling, draws[first : first + 32])


def test_a_step_in_two_halves_takes_late_masks_and_equals_a_whole_one(sampling):
    def history(halved):
        """Steady decoding, so that a GPU is running ahead, with a step of each kind after it."""
        tokens, logits = [1], []
        for start in range(14):
            tokens += sampling.run([Span(tokens[-1:], start, [0], [GREEDY])])
        for start, count, draws in (14, 1, 1), (15, 5, 0), (20, 4, 3):
            early = [Draw(Sampler(1, seed=seed)) for seed in range(draws)]
            late = [Draw(each.sampler, mask=mask_of(range(70, 90))) for each in early]
            span = partial(Span, [tokens[-1]] * count, start, [0])
            if halved:
                sampling.compute([span(early)])
            tokens += (sampling.draw if halved else sampling.run)([span(late)])
            logits += [sampling.logits(draw).tolist() for draw in range(draws)]
        assert all(70 <= token < 90 for token in tokens[-4:])
        return tokens + sampling.run([Span([1], 24, [0], [GREEDY])]), logits

    assert history(halved=True) == history(halved=False)


def test_every_combination_of_filters_side_by_side(sampling):
    grid = itertools.product([0, 1e-4, 0.3, 1, 5], [0, 1, 7, 1000, 50_000], [1, 0.9, 0.2, 0], [0, 0.1, 1])
    draws = [Draw(Sampler(*settings, seed=-seed)) for seed, settings in enumerate(grid)]
    for first in range(10):
        check(sampling, draws[first::10])


def test_equal_logits_are_kept_together_and_greedy_takes_the_first(sampling):
    tied = [17, 18, 5000, 9000]
    level = adjustments_of(tied, 1, 2.0**30)  # so large a shift leaves nothing of the logits
    assert check(sampling, [Draw(Sampler(), level)]) == [17]
    for filters in {"top_k": 2}, {"top_p": 0.1}:
        draws = [Draw(Sampler(1, seed=seed, **filters), level) for seed in range(24)]
        assert set(check(sampling, draws)) == set(tied)


@pytest.mark.parametrize("shift", [np.nan, np.inf, -np.inf])
def test_scores_that_are_not_finite_still_give_a_token_of_the_vocabulary(backend, sampling, shift):
    ruin = adjustments_of(range(VOCAB_SIZE), 1, shift)
    tokens = sampling.run([Span([1, 2], 0, [0], [Draw(Sampler(), ruin), Draw(Sampler(1, 5, 0.5), ruin)])])
    assert [0 <= token < VOCAB_SIZE for token in tokens] == [True, True]
    if backend.name == "cpu":
        assert tokens == [0, 0]


@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
def test_one_logit_that_is_not_finite_gives_no_token(backend, narrow, number):
    network = narrow(layers=1, vocab_size=VOCAB_SIZE)
    for token in 0, VOCAB_SIZE - 1:
        bias = np.zeros(VOCAB_SIZE, np.float32)
        bias[token] = number
        with closing(
            backend.load(replace(network, head=replace(network.head, bias=bias)), LIMITS)
        ) as executor:
            draws = [GREEDY, Draw(Sampler(1, top_p=0.5), mask=mask_of([4000]))]
            assert executor.run([Span([1, 2], 0, [0], draws)]) == [NO_TOKEN] * 2
