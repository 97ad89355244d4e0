"""No draft changes an answer. The toy executors read their context back through their pages, so a position
that is rolled back wrongly, in the target or the draft, shows."""

import gc
import weakref
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shohin import EngineError
from shohin.grammar import Matcher
from shohin.runtime.speculation.guesser import DraftKv
from tests.support.rig import Rig, prompt
from tests.support.toy_model import (
    END,
    HYBRID_SHAPE,
    KV_SHAPE,
    VOCAB_SIZE,
    ToyBackend,
    babble,
    recite,
    toy_model,
)

PERSON = '{"properties": {"name": {"maxLength": 6}, "age": {"type": "integer"}}, "required": ["name", "age"]}'


def few_words(context):
    """So few tokens are likely that the text repeats itself, which gives lookup something to find."""
    logits = babble(context)
    logits[97:101] += 9
    logits[END] = 3
    return logits


def nearly(context):
    return few_words(context) + 0.3 * babble([0, *context])


def drafting(pages=200, logits=few_words, draft_logits=nearly, context=4096, draft_shape=KV_SHAPE, **values):
    draft = (toy_model(context, draft_shape), ToyBackend(draft_logits)) if draft_logits else None
    return Rig(pages, draft=draft, logits=logits, **{"draft_tokens": 4, **values})


def finish(rig, tokens, max_tokens, **options):
    request = rig.add(tokens, max_tokens, **options)
    rig.run()
    return request


@cache
def plain(tokens, max_tokens, **options):
    rig = Rig(logits=few_words, speculation="off")
    return rig.answer(finish(rig, tokens, max_tokens, **options))


OPTIONS = [
    {"temperature": 0},
    {"temperature": 1.5, "top_p": 0.9, "n": 3},
    {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.2},
    {"stop": ("ab", "dd"), "top_logprobs": 2},
    {"echo": True, "logprobs": True, "n": 2},
    {"min_tokens": 20},
    {"regex": "[a-d]{2,9}-fixed-(x|yy)+[a-c]*", "frequency_penalty": 1},
    {"regex": "abc-[a-d]+-end", "stop": "c-", "logprobs": True},
    {"json_schema": PERSON, "n": 2},
]


@pytest.mark.parametrize("draft_logits", [nearly, None], ids=["model", "no model"])
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
def test_every_delta_is_the_same(options, draft_logits):
    rig = drafting(draft_logits=draft_logits)
    requests = {first: rig.add(prompt(30, first) + tuple(b"abcd"), 45, **options) for first in range(8)}
    rig.run()
    for first, request in requests.items():
        assert rig.answer(request) == plain(prompt(30, first) + tuple(b"abcd"), 45, **options)
    assert sum(request.accepted_tokens for request in requests.values()) > 0


REQUESTS = st.tuples(
    st.builds(
        lambda shared, own, first: prompt(shared) + prompt(own, first),
        *map(st.sampled_from, ([0, 64], [1, 30], [1, 2])),
    ),
    st.sampled_from([25, 60]),
    st.sampled_from(OPTIONS),
)
EVENTS = st.tuples(st.sampled_from(["add", "add", "pause", "resume", "cancel"]), REQUESTS, st.integers(0, 8))


@pytest.mark.parametrize(
    ("shape", "draft_shape"),
    [(KV_SHAPE, KV_SHAPE), (HYBRID_SHAPE, HYBRID_SHAPE), (KV_SHAPE, HYBRID_SHAPE)],
    ids=["dense", "hybrids", "hybrid draft"],
)
@settings(max_examples=20)
@given(
    st.lists(EVENTS, min_size=4, max_size=10),
    st.integers(10, 24),
    st.sampled_from([1, 4, 15]),
    st.sampled_from([7, 64]),
    st.booleans(),
)
def test_no_schedule_changes_an_answer(
    shape, draft_shape, events, pages, draft_tokens, step_tokens, prefix_cache
):
    rig = drafting(
        pages + 4 * draft_shape.slot_pages,
        shape=shape,
        draft_shape=draft_shape,
        draft_tokens=draft_tokens,
        step_tokens=step_tokens,
        prefix_cache=prefix_cache,
    )
    play(rig, events)


def play(rig, events):
    expected = {}
    for event, (tokens, max_tokens, options), number in events:
        if event == "add" or not expected:
            expected[rig.add(tokens, max_tokens, **options)] = plain(tokens, max_tokens, **options)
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


def test_the_target_as_its_own_draft_is_always_right_through_preemption_and_hits():
    rig, options = drafting(20, draft_logits=few_words), {"ignore_eos": True, "presence_penalty": 0.5}
    requests = [rig.add(prompt(70) + prompt(3, first), 150, **options) for first in (1, 2, 3)]
    while plan := rig.step():
        for share, gain in zip(plan.shares, rig.stepped.gains, strict=True):
            if proposal := rig.stepped.proposals.get(share.sequence):
                assert proposal.sources[len(gain.tokens) - 1 :][:1] != ("model",)
    tally = rig.roster.tally
    assert tally.preemptions and tally.cached_tokens
    assert tally.accepted.count("model") > 250
    for first, request in enumerate(requests, 1):
        assert rig.answer(request) == plain(prompt(70) + prompt(3, first), 150, **options)


@pytest.mark.parametrize(("salt", "read_again"), [("", 5), ("other", 101)])
def test_the_draft_model_reuses_a_prefix_under_the_same_salt(salt, read_again):
    rig = drafting()
    finish(rig, prompt(100), 9, ignore_eos=True)
    rig.backend.draft.steps.clear()
    finish(rig, prompt(100), 9, ignore_eos=True, cache_salt=salt)
    assert rig.backend.draft.steps[0] == [(101 - read_again, read_again)]


def test_a_draft_model_stops_at_the_end_of_its_context():
    rig = drafting(context=50)
    request = finish(rig, prompt(30), 60, ignore_eos=True)
    assert rig.answer(request) == plain(prompt(30), 60, ignore_eos=True)
    assert 45 < max(start + length for ((start, length),) in rig.backend.draft.steps) <= 50


def test_forced_text_is_drafted_without_a_model():
    rig = drafting(draft_logits=None, draft_tokens=15)
    finish(rig, prompt(5), 40, regex="[ab]0123456789[ab]")
    assert rig.backend.steps == [[(0, 5)], [(5, 11)]]


def test_a_draft_model_that_wants_a_code_fence_is_masked():
    def fenced(context):
        return few_words(context) + 50 * (np.arange(VOCAB_SIZE) == ord("`"))

    rig, options = (
        drafting(draft_logits=fenced),
        {"json_schema": '{"items": {"type": "integer"}, "type": "array"}'},
    )
    requests = [rig.add(prompt(5, first), 30, **options) for first in range(8)]
    rig.run()
    assert [rig.answer(request) for request in requests] == [
        plain(prompt(5, i), 30, **options) for i in range(8)
    ]
    assert {request.metrics.acceptance_rate for request in requests if request.drafts} == {100}


def test_a_constraint_may_fail_on_a_draft_that_the_target_rejects():
    class NoSecondX:
        def allowed_tokens(self, output):
            assert ord("x") not in output

        def is_satisfied(self, output):
            return True

    rig = drafting(logits=recite(1, b"abcdef"), draft_logits=recite(1, b"abcxef"))
    request = finish(rig, [0], 20, constraints=[NoSecondX()])
    assert ("".join(delta.text for delta in rig.deltas[request]), request.error) == ("abcdef", None)


def test_a_matcher_that_panics_while_drafting_ends_only_its_request(monkeypatch):
    def panic(*_):
        raise BaseException("panicked")

    monkeypatch.setattr(Matcher, "forced_tokens", panic)
    rig = drafting()
    broken, other = rig.add(prompt(5), 20, regex="[a-d]{20}"), rig.add(prompt(6), 20)
    rig.run()
    assert isinstance(broken.error, EngineError) and "panicked" in str(broken.error)
    assert rig.answer(other) == plain(prompt(6), 20)


def test_the_draft_model_lets_go_of_sequences_that_only_shared_a_prefix():
    """They take no page of their own while drafting does not pay, so a full pool would never evict them."""
    rig, tokens = drafting(max_sequences=4), prompt(100)
    finish(rig, tokens, 20, ignore_eos=True)
    remembered = weakref.WeakSet()
    for _ in range(2):
        rig.add(tokens, 30, ignore_eos=True)
        rig.step(), rig.step()
        remembered |= {each for each in gc.get_objects() if isinstance(each, DraftKv) and each.settled >= 96}
        assert remembered
        rig.run()
        assert not remembered


@pytest.mark.parametrize("precision", ["q8", "q4"])
def test_drafts_roll_back_beside_compressed_pages(precision):
    """The toy's pages lose nothing, so a changed answer means a page that was moved or written wrongly."""
    rig = drafting(36, kv_precision=precision)
    requests = [rig.add(prompt(100, first), 150, ignore_eos=True) for first in range(4)]
    rig.run()
    assert precision in [request.kv_precision for request in requests]
    for first, request in enumerate(requests):
        assert 0 < request.accepted_tokens < request.drafted_tokens
        assert rig.answer(request) == plain(prompt(100, first), 150, ignore_eos=True)


def test_sampling_keeps_the_targets_distribution():
    """Pearson's test on pairs of tokens from a Markov chain, with a draft that prefers the unlikely ones."""
    chain = np.array([[0.6, 0.3, 0.1], [0.2, 0.2, 0.6], [0.35, 0.5, 0.15]])

    def markov(table):
        return lambda context: np.pad(np.log(table[context[-1]]), (0, VOCAB_SIZE - 3), constant_values=-99)

    rig = drafting(400, markov(chain), markov(chain[:, ::-1]), draft_tokens=3)
    requests = [rig.add([0], 100, seed=seed) for seed in range(30)]
    rig.run()
    pairs = np.zeros((3, 3))
    for request in requests:
        tokens = [0, *(delta.tokens[0] for delta in rig.deltas[request])]
        np.add.at(pairs, (tokens[:-1], tokens[1:]), 1)

    def chi_square(table):
        expected = pairs.sum(axis=1, keepdims=True) * table
        return ((pairs - expected) ** 2 / expected).sum()

    tally = rig.roster.tally
    assert 1000 < len(tally.accepted) < len(tally.drafted) - 1000
    assert chi_square(chain) < 22.46  # the 99.9th percentile for six degrees of freedom
    assert chi_square(0.85 * chain + 0.15 * chain[:, ::-1]) > 22.46  # a little of the draft would show
