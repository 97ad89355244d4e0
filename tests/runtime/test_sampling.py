import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shohin.kernels.reference.sampling import sample
from shohin.runtime.logprobs import score
from shohin.runtime.options import GenerationOptions
from shohin.runtime.sampling import Draws, make_sampler
from shohin.sampling import Profiles, Sampling

VOCAB = 200
TOKENS = st.integers(0, VOCAB - 1)
TOKEN_BYTES = [bytes([token]) for token in range(VOCAB)]
LOGITS = np.random.default_rng(0).normal(0, 10, VOCAB).astype(np.float32)


def draws_for(prompt=(), **values):
    options = GenerationOptions.parse(values)
    sampling = Profiles().settle(options, is_thinking=False)
    return Draws(sampling, options.logit_bias or {}, prompt).fork(make_sampler(sampling, 1, 0, VOCAB))


def adjusted(draw):
    logits = LOGITS.copy()
    if adjustments := draw.adjustments:
        assert len(set(adjustments.tokens)) == len(adjustments.tokens)
        listed, divisors = logits[adjustments.tokens], adjustments.divisors
        logits[adjustments.tokens] = (
            np.where(listed > 0, listed / divisors, listed * divisors) + adjustments.shifts
        )
    return logits


@given(
    prompt=st.lists(TOKENS),
    answer=st.lists(TOKENS) | st.just([*range(VOCAB), 3, 3]),
    bias=st.dictionaries(TOKENS, st.floats(-100, 100)),
    repetition=st.sampled_from([1, 0.5, 1.3]),
    presence=st.sampled_from([0, -1, 0.7]),
    frequency=st.sampled_from([0, -0.2, 2]),
    window=st.sampled_from([None, None, -1, 0, 1, 3, 64]),
    drafted=st.integers(0, 5),
)
def test_penalties_follow_their_definitions(
    prompt, answer, bias, repetition, presence, frequency, window, drafted
):
    draws = draws_for(
        prompt,
        logit_bias=bias,
        repetition_penalty=repetition,
        presence_penalty=presence,
        frequency_penalty=frequency,
        repeat_last_n=window,
    )
    recorded = max(len(answer) - drafted, 0)
    for token in answer[:recorded]:
        draws.record(token)
    foreseen = adjusted(draws.after(answer[recorded:]))
    for token in answer[recorded:]:
        draws.record(token)
    repeated, counted = prompt + answer, answer
    if window is not None:  # llama.cpp's rule
        repeated = counted = repeated if window < 0 else repeated[::-1][:window]
    expected = LOGITS.tolist()
    for token, logit in enumerate(expected):
        if token in repeated:
            logit = logit / repetition if logit > 0 else logit * repetition
        expected[token] = (
            logit + bias.get(token, 0) - presence * (token in counted) - frequency * counted.count(token)
        )
    np.testing.assert_allclose(adjusted(draws.next), expected, atol=1e-4)
    np.testing.assert_array_equal(foreseen, adjusted(draws.next))


def test_one_choice_does_not_change_the_penalties_of_another():
    shared = Draws(Sampling(presence_penalty=1), {5: 2.0}, ())
    first, second = (shared.fork(make_sampler(Sampling(), 1, choice, VOCAB)) for choice in range(2))
    first.record(5)
    assert [(adjusted(each.next) - LOGITS)[5] for each in (first, second)] == pytest.approx([1, 2])


@pytest.mark.parametrize("temperature", [5e-324, 1e-40, 1e-6, 100])
@pytest.mark.parametrize("repetition_penalty", [5e-324, 1e-40, 100])
def test_extreme_values_stay_finite_in_float32(temperature, repetition_penalty):
    draw = draws_for(range(VOCAB), temperature=temperature, repetition_penalty=repetition_penalty).next
    with warnings.catch_warnings(action="error"):
        assert np.isfinite(adjusted(draw) / np.float32(draw.sampler.temperature or 1)).all()


@pytest.mark.parametrize("values", [{"temperature": 1e-300}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}])
def test_the_narrowest_filters_take_the_likeliest_token(values):
    draw = draws_for(**{"temperature": 50} | values).next
    assert {sample(LOGITS, draw, position) for position in range(20)} == {LOGITS.argmax()}


@pytest.mark.parametrize("top_k", [-1, 0, VOCAB, 10**30])
def test_a_top_k_that_filters_nothing_is_zero(top_k):
    assert draws_for(top_k=top_k).next.sampler.top_k == 0


def test_every_seed_and_choice_has_its_own_stream():
    seeds = {
        make_sampler(Sampling(), seed, choice, VOCAB).seed for seed in range(-9, 9) for choice in range(9)
    }
    assert len(seeds) == 18 * 9
    assert all(0 <= seed < 2**64 for seed in seeds)


def test_logprobs_are_the_log_softmax():
    expected = LOGITS - np.logaddexp.reduce(LOGITS.astype(np.float64))
    entry = score(LOGITS, 7, 5, TOKEN_BYTES)
    assert (entry.token, entry.bytes, entry.logprob) == (7, b"\x07", pytest.approx(expected[7], abs=1e-5))
    assert [top.token for top in entry.top] == np.argsort(-expected)[:5].tolist()
    assert [top.logprob for top in entry.top] == pytest.approx(np.sort(expected)[::-1][:5], abs=1e-5)


def test_an_impossible_token_has_a_finite_logprob_and_ties_go_to_the_lowest_id():
    entry = score(np.array([-np.inf, 1, 1], np.float32), 0, 20, TOKEN_BYTES)
    assert entry.logprob == -9999.0
    assert [top.token for top in entry.top] == [1, 2, 0]
