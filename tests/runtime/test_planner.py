"""Scheduling, with no event loop and no weights."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shohin import KvCacheLevel
from tests.support.rig import Rig, alone, prompt
from tests.support.toy_model import HYBRID_SHAPE, KV_SHAPE, babble


def test_greedy_decoding_follows_the_model():
    tokens = list(prompt(300))
    for _ in range(40):
        tokens.append(int(babble(tokens).argmax()))
    assert [delta.tokens[0] for delta in alone(prompt(300), 40, temperature=0)[0]] == tokens[300:]


@pytest.mark.parametrize("options", [{}, {"regex": "[a-z]+"}, {"echo": True, "logprobs": True}], ids=str)
@pytest.mark.parametrize("damage", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_end_their_request_alone(options, damage):
    def logits(context):
        return np.where(
            (np.arange(258) == 5) & (context[0] == 1) & (len(context) > 41), damage, babble(context)
        )

    rig = Rig(logits=logits)
    damaged, sound = rig.add(prompt(40, 1), **options), rig.add(prompt(40, 2))
    rig.run()
    assert "`shohin validate`" in str(damaged.error)
    assert not any(delta.finish_reason for delta in rig.deltas[damaged])
    assert rig.answer(sound) == alone(prompt(40, 2))


def test_a_lone_prompt_takes_whole_steps():
    rig = Rig()
    rig.add(prompt(600), 2)
    rig.run()
    assert rig.backend.steps == [[(0, 256)], [(256, 256)], [(512, 88)], [(600, 1)]]


def test_a_long_prompt_takes_short_steps_behind_those_that_stream():
    rig = Rig()
    rig.add(prompt(5), 4)
    rig.step()
    rig.add(prompt(600, 1))
    rig.run()
    assert rig.backend.steps[1:5] == [
        [(5, 1), (0, 64)],
        [(6, 1), (64, 64)],
        [(7, 1), (128, 64)],
        [(192, 256)],
    ]


def test_a_short_prompt_gets_past_a_long_one():
    rig = Rig()
    long, short = rig.add(prompt(2000)), rig.add(prompt(10, 1))
    rig.run()
    assert rig.finished == [short, long]


def test_short_prompts_cannot_starve_a_long_one():
    rig = Rig()
    long = rig.add(prompt(2000), 1)
    for first in range(1, 17):
        rig.add(prompt(256, first), 1)
        rig.step()
    assert long in rig.finished


def test_small_requests_cannot_starve_one_that_needs_the_whole_pool():
    rig = Rig(pages=8)
    rig.add(prompt(10, 1), 5)
    large = rig.add(prompt(250), 1)
    for first in range(2, 8):
        rig.add(prompt(10, first), 5)
        rig.step()
    assert large in rig.finished


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_requests_that_fit_only_alone_are_preempted_and_resumed(prefix_cache):
    rig = Rig(pages=10, prefix_cache=prefix_cache)
    requests = [rig.add(prompt(40, first), 150, repetition_penalty=1.2) for first in (1, 2)]
    rig.run()
    assert rig.roster.tally.preemptions == 1
    for first, request in enumerate(requests, 1):
        assert rig.answer(request) == alone(prompt(40, first), 150, repetition_penalty=1.2)
        assert request.usage.cached_tokens == 0


@pytest.mark.parametrize(("prefix_cache", "cached"), [(True, [0, 96, 64, 96]), (False, [0, 0, 0, 0])])
def test_a_hit_does_not_change_the_answer(prefix_cache, cached):
    rig, a, b = Rig(prefix_cache=prefix_cache), prompt(128), prompt(70) + prompt(58, 1)
    for tokens, expected in zip((a, a, b, a), cached, strict=True):
        request = rig.add(tokens)
        rig.run()
        assert (rig.answer(request), request.usage.cached_tokens) == (alone(tokens), expected)
    assert rig.backend.computed_tokens == 4 * (128 + 7) - sum(cached)
    assert bool(rig.roster.pool.cached_bytes) == prefix_cache


def test_no_hit_crosses_salts():
    rig, hits = Rig(), []
    for salt in ("a", "b", "", "a"):
        request = rig.add(prompt(100), cache_salt=salt)
        rig.run()
        hits.append(request.usage.cached_tokens)
    assert hits == [0, 0, 0, 96]


def test_prompts_that_arrive_together_share_their_prefix():
    rig = Rig()
    requests = [rig.add(prompt(1024) + prompt(5, first), 1) for first in range(4)]
    rig.run()
    assert [request.usage.cached_tokens for request in requests] == [0, 1024, 1024, 1024]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_choices_share_their_prompt(prefix_cache):
    rig = Rig(pages=20, prefix_cache=prefix_cache)
    request = rig.add(prompt(330), n=4)
    rig.run()
    assert rig.backend.computed_tokens == 320 + 4 * (10 + 7)
    assert len(set(map(tuple, rig.answer(request)))) == 4
    assert rig.answer(request)[0] == alone(prompt(330))[0]
    assert (request.usage.completion_tokens, request.usage.cached_tokens) == (32, 0)


def test_a_prompt_is_scored_in_full_even_when_it_is_cached():
    rig, tokens = Rig(), list(prompt(100))
    rig.add(tokens)
    rig.run()
    request = rig.add(tokens, 0, echo=True, logprobs=True)
    rig.run()
    echo, end = rig.deltas[request]
    logits = [babble(tokens[:position]) for position in range(1, 100)]
    expected = [row[token] - np.logaddexp.reduce(row) for row, token in zip(logits, tokens[1:], strict=True)]
    assert [entry.token for entry in echo.logprobs] == tokens
    assert [entry.logprob for entry in echo.logprobs] == pytest.approx([None, *expected], abs=1e-4)
    assert (end.tokens, end.finish_reason, request.usage.completion_tokens) == ((), "length", 0)


@pytest.mark.parametrize("crowded", [{"max_sequences": 1}, {"pages": 4}])
def test_a_paused_request_gives_way_and_loses_nothing(crowded):
    rig = Rig(**crowded)
    paused = rig.add(prompt(100))
    rig.step()
    rig.roster.set_paused(paused, True)
    assert rig.step() is None
    other = rig.add(prompt(100, 1))
    while rig.step():
        pass
    assert (rig.finished, len(rig.deltas[paused])) == ([other], 1)
    rig.roster.set_paused(paused, False)
    rig.run()
    assert rig.answer(paused) == alone(prompt(100))


REQUESTS = st.tuples(
    st.builds(
        lambda shared, own, first: prompt(shared) + prompt(own, first),
        *map(st.sampled_from, ([0, 64, 70], [1, 26, 32], [1, 2])),
    ),
    st.sampled_from([0, 1, 5, 40]),
    st.sampled_from(
        [{}, {"n": 3}, {"echo": True, "top_logprobs": 1, "n": 2}, {"presence_penalty": 1}, {"pin_fp16": True}]
    ),
)
EVENTS = st.tuples(
    st.sampled_from(["add", "add", "pause", "resume", "cancel", "level"]), REQUESTS, st.integers(0, 12)
)


@pytest.mark.parametrize("shape", [KV_SHAPE, HYBRID_SHAPE], ids=["dense", "hybrid"])
@settings(max_examples=60)
@given(
    st.lists(EVENTS, min_size=4, max_size=12),
    st.integers(5, 12),
    st.integers(1, 5),
    st.sampled_from([7, 64]),
    st.booleans(),
    st.sampled_from(["q4", "q8", "f16"]),
)
def test_no_schedule_changes_an_answer(shape, events, pages, max_sequences, step_tokens, prefix_cache, level):
    rig = Rig(
        pages + shape.slot_pages * (1 + pages % 4),
        shape=shape,
        max_sequences=max_sequences,
        step_tokens=step_tokens,
        prefix_cache=prefix_cache,
        kv_precision=level,
    )
    expected = {}
    for event, (tokens, max_tokens, options), number in events:
        if event == "add" or not expected:
            expected[rig.add(tokens, max_tokens, **options)] = alone(tokens, max_tokens, **options)
        elif event == "level":
            rig.roster.set_level(list(KvCacheLevel)[number % 3])
        elif event == "cancel":
            rig.roster.remove(request := list(expected)[number % len(expected)])
            del expected[request]
        else:
            rig.roster.set_paused(list(expected)[number % len(expected)], event == "pause")
        for _ in range(number):
            rig.step()
    for request in expected:
        rig.roster.set_paused(request, False)
    rig.run()
    assert {request: rig.answer(request) for request in expected} == expected
