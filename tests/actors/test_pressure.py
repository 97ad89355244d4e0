"""An engine whose KV pool runs short."""

from contextlib import AsyncExitStack
from itertools import groupby

import anyio
import numpy as np
import pytest
import trio
import trio.testing

from shohin import Engine, KvCacheLevel, KvCachePolicy
from shohin.actors.messages import Report
from shohin.actors.pressure import Pressure
from shohin.models import load_model
from shohin.runtime.tally import Load, Tally
from tests.support.model_files import write_tiny_model
from tests.support.toy_model import KV_SHAPE, until


def test_the_level_returns_to_fp16_and_an_idle_actor_stops_sampling():
    policy, advice = KvCachePolicy(), []
    actor = Pressure(advice.append, policy)

    async def story():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(actor.run)
            await anyio.sleep(60)
            assert policy.samples == 0
            actor.put(Report(Load(pressure=2.5), Tally(), None))
            await anyio.sleep(1)
            actor.put(Report(Load(), Tally(), None))
            await anyio.sleep(2)
            settled = policy.samples
            await anyio.sleep(60)
            levels = [level for level, _ in groupby(each.level for each in advice)]
            assert (levels[-3:], policy.samples) == (["q4", "q8", "fp16"], settled)
            tasks.cancel_scope.cancel()

    trio.run(story, clock=trio.testing.MockClock(autojump_threshold=0))


@pytest.mark.anyio
async def test_auto_compresses_under_load_and_reports_it(toy):
    def gauge(name, **labels):
        return engine.metrics_registry.get_sample_value(f"shohin_kv_cache_{name}", labels)

    def stats():
        return engine.workload_stats().kv_cache

    async with Engine(kv_memory=str(22 * KV_SHAPE.page_bytes)) as engine, AsyncExitStack() as stack:
        with toy.held():
            streams = [
                await stack.enter_async_context(engine.stream_complete(letter * 300, max_tokens=15))
                for letter in "abc"
            ]
            await until(lambda: stats().level is KvCacheLevel.Q4)
            assert (gauge("compression_level"), stats().memory_factor) == (2, 0.25)
        used = [(await stream.result()).kv_precision for stream in streams]
        assert "q4" in used
        assert gauge("pages", precision="q4") == stats().pages["q4"] > 0
        await until(lambda: stats().level is KvCacheLevel.FP16)
        assert (gauge("compression_level"), stats().used_bytes, stats().downgrades > 0) == (0, 0, True)
        again = await engine.complete("abc"[used.index("q4")] * 300, max_tokens=1)
        assert (again.kv_precision, again.usage.cached_tokens) == ("fp16", 32)


@pytest.mark.anyio
async def test_a_stalled_reader_gives_up_its_pages_before_any_is_compressed(toy):
    settings = {"kv_memory": str(22 * KV_SHAPE.page_bytes), "stream_buffer": 1}
    async with (
        Engine(**settings) as engine,
        engine.stream_complete("a" * 640, max_tokens=40, seed=1) as stalled,
    ):
        await until(lambda: stalled.usage.completion_tokens and engine.workload_stats().running_sequences)
        await until(lambda: engine.workload_stats().kv_cache.pressure_ewma < 0.01)
        other = await engine.complete("b" * 300, max_tokens=15)
        resumed, alone = await stalled.result(), await engine.complete("a" * 640, max_tokens=40, seed=1)
    assert (other.kv_precision, resumed.kv_precision, resumed.text) == ("fp16", "fp16", alone.text)
    assert not toy.moves


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("backend", ["reference", "cpu"])
async def test_real_pages_are_compressed_beside_a_pinned_request_and_a_shared_prefix(tmp_path, backend):
    """A bias picks the tokens, so both runs see the same ones. Logprobs are the model's own all the same."""
    path = write_tiny_model(tmp_path / "tiny.gguf")
    kv_memory = str(20 * load_model(path).network.kv_shape.page_bytes)
    prompt, other = np.random.default_rng(0).integers(32, 127, (2, 400)).tolist()
    options = {"max_tokens": 20, "logprobs": True, "logit_bias": {65: 100}}

    async def run(level):
        async with (
            Engine(path, backend=backend, kv_memory=kv_memory, kv_precision=level) as engine,
            engine.stream_complete(prompt, **options | {"max_tokens": 200}) as stream,
        ):
            await stream.receive()
            pinned = await engine.complete(prompt[:64] + other[64:], pin_fp16=True, **options)
            return await stream.result(), pinned

    def distance(*results):
        first, second = ([entry.logprob for entry in each.choices[0].logprobs[-12:]] for each in results)
        return np.abs(np.subtract(first, second)).mean()

    (exact, exact_pinned), (lossy, pinned) = await run("f16"), await run("q4")
    assert [each.kv_precision for each in (exact, lossy, pinned)] == ["fp16", "q4", "fp16"]
    assert pinned.usage.cached_tokens == 64
    assert distance(pinned, exact_pinned) < 1e-5
    assert (
        0 < distance(lossy, exact) < distance(exact_pinned, exact) / 4
    )  # far nearer than other pages would be
