"""Cancelling, back-pressure and overload, with the device held at chosen steps."""

from contextlib import AsyncExitStack, suppress

import anyio
import pytest

from shohin import Engine, EngineError, OverloadedError
from tests.support.toy_model import KV_SHAPE, until

pytestmark = pytest.mark.anyio


def ended(engine, outcome):
    return engine.metrics_registry.get_sample_value("shohin_requests_total", {"outcome": outcome})


def is_idle(engine):
    stats = engine.workload_stats()
    return not (
        stats.running_sequences or stats.queued_requests or stats.queued_tokens or stats.kv_cache.used_bytes
    )


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("steps", [1, 6], ids=["prefill", "decode"])
async def test_a_cancelled_request_ends_with_the_step_in_flight(toy, steps, streamed):
    async def ask():
        if streamed:
            async with engine.stream_complete("x" * 600) as stream:
                [delta async for delta in stream]
        else:
            await engine.complete("x" * 600)

    async with Engine() as engine:
        with toy.held() as allow:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(ask)
                for _ in range(steps - 1):
                    allow()
                await until(lambda: len(toy.steps) == steps)
                tasks.cancel_scope.cancel()
            await anyio.wait_all_tasks_blocked()
            assert engine.workload_stats().kv_cache.used_bytes > 0  # the device is still writing to them
        await until(lambda: is_idle(engine))
        assert (len(toy.steps), ended(engine, "cancelled")) == (steps, 1)


async def test_a_request_cancelled_in_the_queue_never_runs(toy):
    async with Engine(max_sequences=1) as engine:
        with toy.held():
            async with engine.stream_complete("a"), engine.stream_complete("queued"):
                await until(lambda: engine.workload_stats().queued_tokens == 6)
        await until(lambda: is_idle(engine))
        assert toy.steps == [[(0, 1)]]


async def test_a_slow_reader_pauses_alone_and_misses_nothing(toy):
    async with Engine(stream_buffer=4, max_sequences=1) as engine:
        async with engine.stream_complete("a", max_tokens=60, seed=1) as slow:
            other = await engine.complete("a", max_tokens=60, seed=1)
            assert slow.usage.completion_tokens == 5
            assert "".join([delta.text async for delta in slow]) == other.text
        assert is_idle(engine)


async def test_the_smallest_buffer_holds_many_echoed_choices(toy):
    async with Engine(stream_buffer=1) as engine:
        async with engine.stream_complete("abc", n=100, echo=True, max_tokens=3) as stream:
            assert sum([len(delta.tokens) async for delta in stream]) == 600
        assert is_idle(engine)


async def test_a_reader_that_stays_away_is_dropped(toy):
    async with Engine(stream_buffer=4, reader_timeout=0.25) as engine, engine.stream_complete("a") as stream:
        await until(lambda: ended(engine, "stalled"))
        assert is_idle(engine)
        assert len(await stream.receive()) == 5
        with pytest.raises(EngineError, match=r"stayed behind for 0\.25 seconds"):
            await anext(stream)
        assert (await engine.complete("a", max_tokens=1)).usage.completion_tokens == 1


@pytest.mark.parametrize("bound", [{"max_queued_requests": 2}, {"max_queued_tokens": 25}])
async def test_the_queue_is_bounded(toy, bound):
    async with Engine(max_sequences=3, **bound) as engine, AsyncExitStack() as stack:
        with toy.held():
            streams = [
                await stack.enter_async_context(engine.stream_complete("x" * 10, max_tokens=2))
                for _ in range(5)
            ]
            with pytest.raises(OverloadedError, match="the queue is full"):
                await engine.complete("x" * 10, when_full="refuse")
        assert [(await stream.result()).usage.total_tokens for stream in streams] == [12] * 5
        await engine.complete("x" * 100, max_tokens=1)
        assert (ended(engine, "overloaded"), ended(engine, "length")) == (1, 6)


async def test_a_burst_beyond_the_queue_is_refused_while_the_device_is_busy(toy):
    async def ask():
        try:
            await engine.complete("a", max_tokens=2, when_full="refuse")
        except OverloadedError:
            refused.append(True)

    refused = []
    async with Engine(max_sequences=8, max_queued_requests=20) as engine:
        async with anyio.create_task_group() as tasks:
            with toy.held():
                for _ in range(500):
                    tasks.start_soon(ask)
                await until(lambda: len(refused) == 472)
        assert ended(engine, "length") == 28


async def test_callers_wait_for_room_by_default(toy):
    async def ask(number):
        counts.append((await engine.complete([number % 256], max_tokens=1)).usage.total_tokens)

    counts = []
    async with Engine(max_sequences=8, max_queued_requests=16) as engine:
        async with anyio.create_task_group() as tasks:
            for number in range(1000):
                tasks.start_soon(ask, number)
        assert (counts, ended(engine, "overloaded")) == ([2] * 1000, 0)


async def test_callers_that_wait_for_room_can_leave_and_are_let_go_when_the_engine_closes(toy):
    async def ask():
        with pytest.raises(EngineError, match="the engine is closed"):
            await engine.complete("a")
        told.append(True)

    told = []
    async with anyio.create_task_group() as tasks, Engine(max_sequences=1, max_queued_requests=1) as engine:
        for _ in range(20):
            tasks.start_soon(ask)
        await until(lambda: engine.workload_stats().queued_requests)
        with anyio.move_on_after(0.001) as impatient:
            await engine.complete("b")
        assert (impatient.cancelled_caught, ended(engine, "cancelled")) == (True, 1)
    assert len(told) == 20


SMALLEST = {
    "max_sequences": 1,
    "max_queued_requests": 1,
    "max_queued_tokens": 1,
    "stream_buffer": 1,
    "step_tokens": 1,
    "streaming_step_tokens": 1,
    "draft_tokens": 1,
    "max_tokens": 3,
    "threads": 1,
    "context_length": 8,
    "kv_memory": str(KV_SHAPE.page_bytes),
}


@pytest.mark.parametrize("when_full", ["wait", "refuse"])
@pytest.mark.parametrize("names", [*([name] for name in SMALLEST), list(SMALLEST)], ids="+".join)
async def test_a_burst_gets_answers_or_refusals_with_any_setting_at_its_smallest(toy, names, when_full):
    async def ask(number):
        with suppress(OverloadedError):
            regex = {"regex": f"[a-f]{{2}}{number % 10}"} if number % 3 else {"max_tokens": 3}
            result = await engine.complete("ab", n=2, when_full=when_full, **regex)
            assert [len(each.tokens) for each in result.choices] == [3, 3]
            answered.append(number)

    answered = []
    async with Engine(**{name: SMALLEST[name] for name in names}) as engine:
        async with anyio.create_task_group() as tasks:
            for number in range(24):
                tasks.start_soon(ask, number)
        assert len(answered) == 24 - ended(engine, "overloaded") >= (24 if when_full == "wait" else 1)
        assert engine.healthy and is_idle(engine)


async def test_a_wait_for_the_result_that_is_cancelled_loses_nothing(toy):
    async with Engine(stream_buffer=2, speculation="off") as engine, anyio.create_task_group() as tasks:
        expected = await engine.complete("a", max_tokens=20, seed=1)

        async def give_up():
            await until(lambda: stream.usage.completion_tokens == 8)
            scope.cancel()

        async with AsyncExitStack() as stack:
            with toy.held() as allow, anyio.CancelScope() as scope:
                stream = await stack.enter_async_context(engine.stream_complete("a", max_tokens=20, seed=1))
                allow(8)
                tasks.start_soon(give_up)
                await stream.result()
            assert (await stream.result()).choices == expected.choices
