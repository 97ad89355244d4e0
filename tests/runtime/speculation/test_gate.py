"""Speculation on a clock that only the toy executors move, by costs that each test chooses."""

import math
import random

import numpy as np
import pytest

from shohin.runtime.speculation.costs import StepCosts
from tests.support.clock import Clock
from tests.support.rig import Rig, prompt
from tests.support.toy_model import VOCAB_SIZE, ToyBackend, toy_model

SCRIPT = random.Random(1).choices(range(256), k=4096)


def tiled(tokens):
    return 1 + 0.1 * (tokens - 1) if tokens <= 4 else 1.2 * math.ceil(tokens / 4)


def linear(tokens):
    return tokens


def reciting(script, right=lambda position: True):
    def logits(context):
        token = script[len(context)] + (not right(len(context)))
        return 30 * (np.arange(VOCAB_SIZE, dtype=np.float32) == token % 256)

    return logits


def mostly(position):
    return random.Random(position).random() < 0.8


@pytest.fixture
def race():
    """Gives a rig, and the speed of some requests on it over that of plain decoding."""
    clock = Clock()

    def charge(backend, cost):
        def timed(spans):
            clock.now += 0.05 * cost(sum(len(span.tokens) for span in spans)) * jitter.uniform(0.95, 1.05)
            return run(spans)

        run, backend.run, jitter = backend.run, timed, random.Random(0)

    def start(cost, right=mostly, draft_cost=0.08, script=SCRIPT):
        draft = (toy_model(4096), ToyBackend(reciting(script, right))) if right else None
        rig = Rig(600, draft=draft, logits=reciting(script), clock=clock)
        charge(rig.backend, cost)
        if draft:
            charge(draft[1], lambda tokens: draft_cost * tiled(tokens))

        def speed(streams=1, tokens=200, prompt_tokens=20):
            salt = str(clock.now)
            for first in range(streams):
                rig.add(prompt(prompt_tokens, first), tokens + 1, temperature=0, cache_salt=salt)
            while rig.step().has_prompts and any(each.lag > 1 for each in rig.roster.running):
                pass
            started, left = clock.now, sum(each.tokens_left for each in rig.roster.running)
            rig.run()
            return 0.05 * cost(streams) * left / streams / (clock.now - started)

        return rig, speed

    return start


def test_a_good_draft_fills_the_tile_and_opens_no_other(race):
    rig, speed = race(tiled)
    assert speed() > 1.7
    sizes = [length for ((_, length),) in rig.backend.steps]
    assert sizes.count(4) > 0.8 * len(sizes)


def test_drafts_grow_long_where_tokens_are_free(race):
    _, speed = race(lambda tokens: 1, right=lambda position: True, draft_cost=0.02)
    assert speed(tokens=400) > 5


def test_a_copy_needs_no_draft_model(race):
    _, speed = race(tiled, right=None, script=prompt(100) * 3)
    assert speed(tokens=100, prompt_tokens=100) > 2.5


@pytest.mark.parametrize(
    ("setup", "streams"),
    [
        ({"cost": tiled, "right": lambda position: False}, 1),
        ({"cost": tiled, "draft_cost": 0.9}, 1),
        ({"cost": linear, "right": lambda position: True}, 1),
        ({"cost": tiled}, 16),
    ],
    ids=["a useless draft", "a cheap target", "no arithmetic to spare", "sixteen streams"],
)
def test_drafting_that_does_not_pay_stops(race, setup, streams):
    _, speed = race(**setup)
    speed(streams, tokens=60)
    assert speed(streams, tokens=150) > 0.97


def test_a_draft_model_that_improves_is_noticed(race):
    improved = []
    _, speed = race(tiled, right=lambda position: bool(improved))
    assert speed(tokens=100) < 1
    improved.append(True)
    assert [speed(tokens=100) for _ in range(6)][-1] > 2


def test_a_long_prompt_is_not_read_for_a_short_answer(race):
    rig, speed = race(tiled)
    speed(tokens=40)
    rig.backend.draft.steps.clear()
    speed(tokens=10, prompt_tokens=600)
    assert rig.backend.draft.steps == []


def test_a_slower_machine_changes_the_scale_and_not_the_shape():
    costs = StepCosts()
    for slowness, sizes in ((1, [1, 1, 4, 8] * 5), (2, [4] * 30)):
        for tokens in sizes:
            costs.observe(tokens, slowness * tiled(tokens))
    assert [costs.seconds(tokens) for tokens in (1, 4, 8)] == pytest.approx([2, 2.6, 4.8], rel=0.08)


def test_a_size_that_once_measured_badly_is_forgotten():
    costs = StepCosts()
    for tokens, seconds in [(1, 1), (1, 1), (4, 1000)]:
        costs.observe(tokens, seconds)
    assert 4 < costs.seconds(4) < 6
    for _ in range(1024):
        costs.observe(1, 1)
    assert costs.seconds(4) < 2
