"""Cancelling, back-pressure and overload, with the device held at chosen steps."""

from contextlib import AsyncExitStack

import anyio
import pytest

from shohin import Engine, EngineError, OverloadedError
from tests.support.toy_model import until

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
    async with Engine(stream_buffer=4, reader_timeout=0.01) as engine, engine.stream_complete("a") as stream:
        await until(lambda: ended(engine, "stalled"))
        assert is_idle(engine)
        assert len(await stream.receive()) == 5
        with pytest.raises(EngineError, match=r"stayed behind for 0\.01 seconds"):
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
                await engine.complete("x" * 10)
        assert [(await stream.result()).usage.total_tokens for stream in streams] == [12] * 5
        await engine.complete("x" * 100, max_tokens=1)
        assert (ended(engine, "overloaded"), ended(engine, "length")) == (1, 6)


async def test_a_burst_beyond_the_queue_is_refused_while_the_device_is_busy(toy):
    async def ask():
        try:
            await engine.complete("a", max_tokens=2)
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
