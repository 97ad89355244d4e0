"""The sampling kernel picks what the reference picks from the same logits."""

import itertools

import numpy as np
import pytest

from shohin.kernels.batch import Adjustments, Draw, Sampler, Span, mask_words
from shohin.kernels.cpu import CpuBackend
from shohin.kernels.reference.sampling import sample
from tests.support.networks import LIMITS, tiny_decoder

VOCAB_SIZE = 1001


@pytest.fixture(scope="module")
def executor():
    executor = CpuBackend(threads=2).load(tiny_decoder(vocab_size=VOCAB_SIZE, layers=1, tied=False), LIMITS)
    yield executor
    executor.close()


def assert_agreement(executor, draws):
    for first in range(0, len(draws), 32):
        part = draws[first : first + 32]
        picked = executor.run([Span(list(range(first, first + len(part))), 0, [0], part)])
        assert picked == [sample(executor.logits(index), draw, index + 1) for index, draw in enumerate(part)]


def test_every_combination_of_filters(executor):
    grid = itertools.product([0, 1e-4, 0.3, 1, 5], [0, 1, 7, 1000, 5000], [1, 0.9, 0.2, 0], [0, 0.1, 1])
    assert_agreement(executor, [Draw(Sampler(*settings, seed=-seed)) for seed, settings in enumerate(grid)])


def test_masks_and_adjustments(executor):
    rng, draws = np.random.default_rng(0), []
    for seed in range(200):
        allowed = rng.random(32 * mask_words(VOCAB_SIZE)) < rng.choice([0.002, 0.5, 1])
        allowed[VOCAB_SIZE - 1 :] = True  # bits past the vocabulary allow nothing
        tokens = rng.choice(VOCAB_SIZE, rng.integers(0, 300), replace=False).astype(np.int32)
        divisors, shifts = rng.uniform([[0.5], [-3]], [[2], [3]], (2, len(tokens))).astype(np.float32)
        sampler = Sampler(seed % 3 / 2, top_k=seed % 50, top_p=0.8, seed=seed)
        mask = np.packbits(allowed, bitorder="little").view(np.uint32)
        draws.append(Draw(sampler, Adjustments(tokens, divisors, shifts), mask))
    assert_agreement(executor, draws)


@pytest.mark.parametrize("shift", [np.nan, np.inf, -np.inf])
def test_scores_that_are_not_finite_still_give_a_token_of_the_vocabulary(executor, shift):
    ones = np.ones(VOCAB_SIZE, np.float32)
    ruin = Adjustments(np.arange(VOCAB_SIZE, dtype=np.int32), ones, ones * np.float32(shift))
    draws = [Draw(Sampler(), ruin), Draw(Sampler(1, 5, 0.5), ruin)]
    assert executor.run([Span([1, 2], 0, [0], draws)]) == [0, 0]
