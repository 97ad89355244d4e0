"""A slow constraint delays its own request, and changes no answer."""

import threading
from collections import Counter
from random import Random

import anyio
import pytest

from shohin import Engine
from shohin.grammar import Matcher
from tests.support.rig import Rig, alone, prompt
from tests.support.toy_model import HYBRID_SHAPE, KV_SHAPE, until


class Letters:
    """It allows lower-case letters, and calls `pause` with the output's length whenever it is asked."""

    def __init__(self, pause=lambda length: None):
        self._pause = pause

    def allowed_tokens(self, output):
        self._pause(len(output))
        return range(ord("a"), ord("z") + 1)

    def is_satisfied(self, output):
        return False


@pytest.mark.anyio
@pytest.mark.parametrize("stuck_at", [0, 1, 5], ids=["first mask", "second", "later"])
async def test_a_constraint_that_sleeps_delays_only_its_own_request(toy, stuck_at):
    asleep, awake, answers = threading.Event(), threading.Event(), []

    def pause(length):
        if length == stuck_at:
            asleep.set()
            assert awake.wait(60)

    async def ask(constraint):
        answers.append((await engine.complete("a", max_tokens=12, seed=1, constraints=constraint)).text)

    async with Engine() as engine:
        async with anyio.create_task_group() as tasks:
            for _ in range(5):  # more than there are compilers
                tasks.start_soon(ask, Letters(pause))
            await until(asleep.is_set)
            assert (await engine.complete("b", max_tokens=40)).usage.completion_tokens == 40
            assert (await engine.complete("b", regex="[0-9]{5}")).text.isdigit()
            await ask(Letters())
            awake.set()
        assert len(set(answers)) == 1 and len(answers) == 6 and answers[0].isalpha()


@pytest.mark.anyio
async def test_a_constraint_that_sleeps_on_gives_up_its_place_and_loses_nothing(toy, monkeypatch):
    monkeypatch.setattr("shohin.runtime.harvest._STUCK_SECONDS", 0.02)
    monkeypatch.setattr("shohin.actors.scheduler.TICK_SECONDS", 0.01)
    awake, options = threading.Event(), {"max_tokens": 9, "seed": 1, "n": 2}
    sleeper = Letters(lambda length: length < 3 or awake.wait(60))
    async with (
        Engine(max_sequences=1) as engine,
        engine.stream_complete("a", constraints=sleeper, **options) as stream,
    ):
        with anyio.fail_after(30):
            assert (await engine.complete("b", max_tokens=5)).usage.completion_tokens == 5
        awake.set()
        assert (await stream.result()).choices == (
            await engine.complete("a", constraints=Letters(), **options)
        ).choices


@pytest.mark.anyio
async def test_a_request_can_be_cancelled_while_its_constraint_sleeps(toy):
    awake = threading.Event()
    async with Engine() as engine:
        async with engine.stream_complete(
            "a", constraints=Letters(lambda n: n < 3 or awake.wait(60))
        ) as stream:
            await until(lambda: stream.usage.completion_tokens == 2)
        await until(lambda: not engine.workload_stats().kv_cache.used_bytes)
        awake.set()


@pytest.mark.anyio
async def test_the_pages_of_a_request_whose_constraint_sleeps_are_compressed_for_another(toy):
    awake = threading.Event()
    sleepy = Letters(lambda length: length < 3 or awake.wait(60))
    async with Engine(kv_memory=str(24 * KV_SHAPE.page_bytes)) as engine:
        async with engine.stream_complete(prompt(14 * 32), constraints=sleepy) as stream:
            await until(lambda: stream.usage.completion_tokens == 2)
            with anyio.fail_after(10):
                assert (await engine.complete(prompt(11 * 32, 1), max_tokens=2)).usage.completion_tokens == 2
            assert stream.usage.completion_tokens == 2
        awake.set()


@pytest.mark.parametrize("shape", [KV_SHAPE, HYBRID_SHAPE], ids=["dense", "hybrid"])
@pytest.mark.parametrize("seed", range(6))
def test_masks_that_come_at_any_moment_change_no_answer(shape, seed):
    """The pool is small, so sequences are also preempted while their rulings are out."""
    random, permits = Random(seed), threading.Semaphore(0)

    def add(rig, constraint):
        return [
            rig.add(prompt(20 + 9 * i, i), 90, [constraint], n=1 + i % 2, logprobs=True) for i in range(3)
        ]

    prompt_rig = Rig(shape=shape)
    expected = add(prompt_rig, Letters())
    prompt_rig.run()

    rig = Rig(11 if shape.slot_pages else 5, shape=shape, kv_precision="f16")
    slow = add(rig, Letters(lambda length: not length or permits.acquire(timeout=60)))
    plain = rig.add(prompt(30, 5), 60)
    while len(rig.finished) < 4:
        if random.random() < 0.4:
            permits.release(random.randint(1, 3))
        rig.step(waits=False)
    permits.release(1000)
    rig.run()
    assert [rig.answer(each) for each in slow] == [prompt_rig.answer(each) for each in expected]
    assert rig.answer(plain) == alone(prompt(30, 5), 60)
    assert rig.roster.tally.preemptions


def test_choices_whose_masks_turn_slow_together_do_not_all_hold_up_the_step(monkeypatch):
    options = {"n": 16, "regex": "[a-z]{20}"}
    expected = alone(prompt(3), 30, **options)
    rig, consume, in_line = Rig(speculation="off"), Matcher.consume, []

    def slow_at_the_fifth(matcher, token):
        if len(matcher._answer) == 4 and threading.current_thread() is threading.main_thread():
            in_line.append(len(rig.backend.steps))
            rig.backend.clock.now += 1
        return consume(matcher, token)

    monkeypatch.setattr(Matcher, "consume", slow_at_the_fifth)
    request = rig.add(prompt(3), 30, **options)
    rig.run()
    assert max(Counter(in_line).values()) == 1
    assert rig.answer(request) == expected
