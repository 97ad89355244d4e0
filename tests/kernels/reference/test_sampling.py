from pathlib import Path

import numpy as np
import pytest

from shohin.kernels.batch import Adjustments, Draw, Sampler
from shohin.kernels.reference.sampling import _lowest_kept, gumbel_noise, sample

LOGITS = np.float32([1.0, -0.5, 0.3, 2.0, -1.5, 0.0, 1.4, -0.9])
DRAWS = 6000
CHI_SQUARE_LIMITS = {3: 16.27, 7: 24.32, 15: 37.70}  # by degrees of freedom, exceeded once in 1,000


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum()


def assert_distributed(outcomes, probabilities):
    counts, possible = np.bincount(outcomes, minlength=len(probabilities)), probabilities > 0
    expected = probabilities[possible] * len(outcomes)
    assert not counts[~possible].any()
    assert (np.square(counts[possible] - expected) / expected).sum() < CHI_SQUARE_LIMITS[possible.sum() - 1]


def test_filters_keep_what_transformers_keeps():
    with np.load(Path(__file__).parents[2] / "golden" / "sampler_filters.npz") as golden:
        rows, settings, masks = golden["logits"].astype(np.float64), golden["settings"], golden["kept"]
    for (temperature, top_k, top_p, min_p), expected in zip(settings, masks, strict=True):
        sampler = Sampler(temperature, int(top_k), top_p, min_p)
        scaled = (rows - rows.max(axis=1, keepdims=True)) / temperature
        kept = [row >= _lowest_kept(row, sampler) for row in scaled]
        np.testing.assert_array_equal(kept, expected, err_msg=repr(sampler))


def test_draws_over_seeds_follow_the_softmax():
    tokens = [sample(LOGITS, Draw(Sampler(0.8, seed=seed)), 5) for seed in range(DRAWS)]
    assert_distributed(tokens, softmax(LOGITS / 0.8))


def test_draws_over_positions_follow_the_softmax():
    tokens = [sample(LOGITS, Draw(Sampler(1.5, seed=-3)), position) for position in range(DRAWS)]
    assert_distributed(tokens, softmax(LOGITS / 1.5))


def test_filtered_draws_are_renormalised_and_neighbours_are_independent():
    tokens = np.array([sample(LOGITS, Draw(Sampler(1, top_k=4)), position) for position in range(DRAWS)])
    probabilities = softmax(np.where(LOGITS > 0, LOGITS, -np.inf))
    assert_distributed(tokens, probabilities)
    assert_distributed(tokens[::2] * 8 + tokens[1::2], np.outer(probabilities, probabilities).ravel())


def test_noise_is_gumbel_across_a_large_vocabulary():
    noise = gumbel_noise(Sampler(seed=1).noise_key(0), 150_000)
    assert_distributed((np.exp(-np.exp(-noise)) * 16).astype(int), np.full(16, 1 / 16))


@pytest.mark.parametrize("filters", [{"top_k": 1}, {"top_p": 0.1}, {"min_p": 1.0}])
def test_equal_logits_are_kept_together(filters):
    draw = Draw(Sampler(1, **filters))
    assert {sample(np.float32([1, 2, 0, 2]), draw, position) for position in range(40)} == {1, 3}


def test_greedy_takes_the_lowest_id_among_equals():
    assert sample(np.float32([1, 2, 0, 2]), Draw(Sampler()), 0) == 1


@pytest.mark.parametrize(
    ("logits", "divisor", "shift", "winner"),
    [([3, 2], 2, 0, 1), ([-2, -3], 2, 0, 1), ([3, 2], 2, 0.75, 0), ([1, 2], 1, 1.5, 0)],
)
def test_adjustments_divide_or_multiply_and_then_shift(logits, divisor, shift, winner):
    adjustments = Adjustments(np.int32([0]), np.float32([divisor]), np.float32([shift]))
    assert sample(np.float32(logits), Draw(Sampler(), adjustments), 0) == winner


def test_a_mask_applies_before_the_filters():
    draw = Draw(Sampler(50, top_k=2), mask=np.uint32([1 << 3 | 1 << 31, 1 << 1]))
    assert {sample(np.arange(40, dtype=np.float32), draw, position) for position in range(40)} == {31, 33}
