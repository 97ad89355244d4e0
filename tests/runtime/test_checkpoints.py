"""What a hybrid reuses. The toy checks each slot against its pages, and the rig audits each step."""

from dataclasses import replace

import pytest

from shohin import SettingsError
from shohin.runtime.checkpoints import MOST_ON_A_CHAIN, landmarks
from tests.support.rig import Rig, alone, prompt
from tests.support.toy_model import CONTROL, END, HYBRID_SHAPE, KV_SHAPE, ToyBackend, babble, toy_model

OPENING = tuple(b"assistant:<think>")


def hybrid(pages=400, **values):
    return Rig(pages, shape=HYBRID_SHAPE, **values)


def turn(length, first=0):
    return (*prompt(length - 1, first), END)


def ask(rig, tokens, max_tokens=8, **options):
    """The reply's tokens, and how many of the prompt's were cached."""
    request = rig.add(tokens, max_tokens, **options)
    rig.run()
    assert rig.answer(request) == alone(tokens, max_tokens, **options)
    return tuple(
        token for delta in rig.answer(request)[0] for token in delta.tokens
    ), request.usage.cached_tokens


def checkpoints(rig):
    return sorted(checkpoint.position for checkpoint in rig.roster.pool._checkpoints.values())


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (prompt(32), ()),
        (prompt(33), (32,)),
        (turn(70) + turn(57) + OPENING, (64, 96)),
        (turn(10) + turn(118) + OPENING, (128,)),
        (turn(40) + prompt(200), (32, 224)),
        (turn(64), (32,)),
    ],
)
def test_landmarks(tokens, expected):
    assert landmarks(list(tokens), {END}) == expected


def test_the_start_of_a_tool_loop_outlasts_it_since_its_thinking_will_be_dropped():
    rig, asked = hybrid(), turn(100) + turn(200, 1) + turn(60, 2)
    rig.admission.language = replace(rig.admission.language, think_open=CONTROL)
    history = asked
    for number in range(8):
        ask(rig, history + OPENING, 1)
        history += (*b"assistant:", CONTROL, *turn(20), *turn(150, number))
    assert ask(rig, (*asked, *b"assistant:", *turn(50, 3), *OPENING))[1] == 352


def test_the_tokens_just_past_a_checkpoint_take_no_step_of_their_own():
    rig = hybrid()
    ask(rig, prompt(76), 1)
    ask(rig, prompt(90, 1), 1)
    assert rig.backend.steps == [[(0, 76)], [(0, 80)], [(80, 10)]]


@pytest.mark.parametrize("rewrites", [False, True])
def test_each_turn_resumes_near_the_end_of_the_last_and_checkpoints_stay_few(rewrites):
    rig, history, expected = hybrid(), turn(400), 0
    for number in range(1, 12):
        history += turn(45, number)
        reply, cached = ask(rig, history + OPENING, 70)
        assert expected - 32 <= cached <= expected
        assert len(checkpoints(rig)) <= MOST_ON_A_CHAIN + 1
        expected = len(history) if rewrites else len(history + OPENING + reply)
        history += (*(b"assistant:" if rewrites else OPENING), *reply, END)
    assert ask(rig, turn(400) + turn(45, 99) + OPENING)[1] == 384  # the system prompt's outlasts the rest


@pytest.mark.parametrize("together", [False, True])
def test_a_system_prompt_is_computed_once(together):
    rig, requests = hybrid(speculation="off"), []
    for user in range(1, 5):
        requests.append(rig.add(turn(1000) + turn(100, user) + OPENING, 1))
        if not together:
            rig.run()
    rig.run()
    assert [request.usage.cached_tokens for request in requests] == [0, 992, 992, 992]
    assert rig.backend.computed_tokens == 992 + 4 * (1117 - 992)


def test_a_shared_prefix_that_ends_no_turn_gets_a_checkpoint_when_it_is_first_missed():
    rig = hybrid()
    assert [ask(rig, prompt(200) + prompt(100, first))[1] for first in (1, 2, 3)] == [0, 0, 192]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_choices_share_their_prompt(prefix_cache):
    rig = hybrid(prefix_cache=prefix_cache, speculation="off")
    ask(rig, prompt(330), n=4)
    assert rig.backend.computed_tokens == 320 + 4 * (10 + 7)
    assert bool(rig.roster.pool.cached_bytes) == prefix_cache


def test_no_checkpoint_crosses_salts():
    rig = hybrid()
    assert [ask(rig, prompt(100), cache_salt=salt)[1] for salt in "aba"] == [0, 0, 96]


def test_a_pool_with_room_for_one_sequence_and_no_checkpoint_still_serves():
    rig = hybrid(HYBRID_SHAPE.slot_pages + 4)
    assert [ask(rig, prompt(100), 20)[1] for _ in range(2)] == [0, 0]


def test_sequences_that_fit_only_alone_are_preempted_and_resumed():
    rig = hybrid(2 * HYBRID_SHAPE.slot_pages + 8)
    requests = [rig.add(prompt(40, first), 150) for first in (1, 2)]
    rig.run()
    assert rig.roster.tally.preemptions == 1
    assert [rig.answer(request) for request in requests] == [
        alone(prompt(40, first), 150) for first in (1, 2)
    ]


def test_pressure_counts_slots_but_not_checkpoints():
    rig = hybrid(100, max_sequences=1)
    rig.add(prompt(40))
    rig.add(prompt(40, 1))
    rig.step()
    assert checkpoints(rig) == [32]
    assert rig.roster.load().pressure == pytest.approx(2 * (2 + HYBRID_SHAPE.slot_pages) / 100)


def test_a_hybrid_draft_model_is_accepted_and_copies_no_state_for_it():
    draft = toy_model(4096, HYBRID_SHAPE), ToyBackend(babble)
    rig = hybrid(draft=draft, draft_tokens=6, prefix_cache=False)
    request = rig.add(prompt(50), 120)
    rig.run()
    assert rig.answer(request) == alone(prompt(50), 120)
    assert request.accepted_tokens == request.drafted_tokens > 90
    assert not rig.backend.moves


def test_a_pool_too_small_for_one_state_is_refused_with_the_sizes():
    page = KV_SHAPE.page_bytes
    with pytest.raises(
        SettingsError, match=f"{3 * page:,} bytes are too few.* {page:,} .*state {3 * page:,}"
    ):
        hybrid(3)
