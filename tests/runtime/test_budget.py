"""A step counts all its work, so a costly request takes turns with itself and not with others."""

import pytest

from shohin import RequestError
from tests.support.rig import Rig, alone, prompt

COSTLY = {"n": 16, "logprobs": True, "top_logprobs": 5}


def decoded_in_each_step(rig):
    return [sum(len(share.tokens) == 1 for share in plan.shares) for plan in iter(rig.step, None)]


def test_costly_draws_take_turns_beside_another_request_and_keep_their_answers():
    rig = Rig(streaming_step_tokens=4, speculation="off")
    bystander = rig.add(prompt(3, 1), 80)
    costly = rig.add(prompt(3), 6, **COSTLY)
    shares = decoded_in_each_step(rig)
    assert (max(shares), len(shares) <= 81) == (1 + 4, True)
    assert rig.answer(costly) == alone(prompt(3), 6, **COSTLY)
    assert rig.answer(bystander) == alone(prompt(3, 1), 80)


def test_a_costly_request_that_runs_alone_is_not_held_back():
    rig = Rig(streaming_step_tokens=4, speculation="off")
    rig.add(prompt(3), 40, **COSTLY)
    assert max(decoded_in_each_step(rig)) == 16


def test_choices_share_their_biases_and_the_scores_of_their_prompt():
    rig = Rig(speculation="off")
    request = rig.add(prompt(100), 1, n=8, echo=True, logprobs=True, logit_bias=dict.fromkeys(range(256), 1))
    rig.run()
    echoes = [answer[0].logprobs for answer in rig.answer(request)]
    assert len(echoes[0]) == 100 and all(each is echoes[0] for each in echoes)
    assert rig.backend.computed_tokens == 100 + 7 * 4  # each further choice redoes the last page


def test_a_reply_that_would_pass_the_limit_is_refused():
    with pytest.raises(RequestError, match="5,376,000 tokens and alternatives") as caught:
        Rig().add(prompt(2000), 1, n=128, echo=True, logprobs=True, top_logprobs=20)
    assert caught.value.code == "reply_too_large"


def test_a_start_takes_the_pages_of_as_many_paused_requests_as_it_needs():
    """Nothing else can run here, so no later step would finish the job."""
    rig = Rig(pages=48, streaming_step_tokens=1, kv_precision="f16")
    for first in range(3):
        stalled = rig.add(prompt(400, first))
        while not stalled.completion_tokens:
            rig.step()
        rig.roster.set_paused(stalled, True)
    request = rig.add(prompt(1400, 9), 1)
    while rig.step():
        pass
    assert rig.finished == [request]
