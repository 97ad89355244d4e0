"""Starting, failing and closing."""

import gc
import itertools
import os
import signal
import threading
import weakref
from functools import partial

import anyio
import pytest

from shohin import Engine, EngineError, ModelError
from tests.support.threads import engine_threads
from tests.support.toy_model import ByteTokenizer, babble, toy_model, until

pytestmark = pytest.mark.anyio


async def test_one_thread_does_everything_on_the_device(toy):
    async with Engine() as engine:
        await engine.complete("a", max_tokens=2, logprobs=True)
    assert [thread.name for thread in toy.threads] == ["shohin-device"]
    assert (toy.closed, engine.healthy, engine_threads()) == (True, False, [])


async def test_an_engine_leaves_signals_alone(toy):
    def handlers():
        return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]

    before = handlers()
    async with Engine():
        assert handlers() == before


async def test_closing_frees_the_model_without_waiting_for_the_collector(toy, monkeypatch):
    def load_model(*_, **__):
        model = toy_model()
        tokenizers.append(weakref.ref(model.tokenizer))
        return model

    tokenizers = []
    monkeypatch.setattr("shohin.actors.tenant.load_model", load_model)
    gc.disable()
    try:
        async with Engine() as engine:
            await engine.complete("a", max_tokens=2)
        assert tokenizers[0]() is None
    finally:
        gc.enable()


async def test_a_device_fault_ends_every_request_after_what_it_had_produced(toy):
    toy.model_logits = lambda context: babble(context) if len(context) < 11 else 1 / 0
    async with Engine(max_sequences=1) as engine:
        async with engine.stream_complete("a") as running:
            with pytest.raises(EngineError, match="ZeroDivisionError"):
                await engine.complete("b")
            assert len(await running.receive()) == 10
            with pytest.raises(EngineError, match="ZeroDivisionError"):
                await anext(running)
        assert not engine.healthy
        with pytest.raises(EngineError, match="the engine failed"):
            await engine.complete("c")
    assert toy.closed


class Panic(BaseException):
    """As native extensions raise it."""


@pytest.mark.parametrize("fault", [ZeroDivisionError, Panic])
async def test_a_fault_in_preparing_one_request_harms_no_other(toy, monkeypatch, fault):
    def encode(*_, **__):
        raise fault

    monkeypatch.setattr(ByteTokenizer, "encode", encode)
    async with Engine() as engine:
        with pytest.raises(EngineError, match=fault.__name__):
            await engine.complete("text")
        assert (await engine.complete([1], max_tokens=1)).usage.total_tokens == 2


async def test_closing_ends_the_requests_of_other_tasks(toy):
    async def ask():
        with pytest.raises(EngineError, match="the engine is closed"):
            await engine.complete("a")

    async with anyio.create_task_group() as tasks, Engine(max_sequences=1) as engine:
        for _ in range(3):
            tasks.start_soon(ask)
        await until(lambda: toy.steps)


async def test_the_callers_exception_comes_out_as_it_went_in(toy):
    with pytest.raises(KeyError):
        async with Engine() as engine, engine.stream_complete("a"):
            raise KeyError
    assert (toy.closed, engine_threads()) == (True, [])


async def test_cancelling_the_whole_block_still_closes(toy):
    with anyio.CancelScope() as scope:
        async with Engine() as engine, engine.stream_complete("a"):
            scope.cancel()
            await anyio.sleep_forever()
    assert (scope.cancelled_caught, toy.closed, engine_threads()) == (True, True, [])


async def test_cancelling_stops_a_load_at_its_next_report(toy, monkeypatch):
    def endless_download(*_, progress, **__):
        while True:
            progress("downloading", 0, 1)

    async def open_engine():
        async with Engine(progress=lambda *_: started.set()):
            pass

    started = threading.Event()
    monkeypatch.setattr("shohin.actors.tenant.load_model", endless_download)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(open_engine)
        await until(started.is_set)
        tasks.cancel_scope.cancel()
    assert engine_threads() == []


async def test_a_failed_load_leaves_nothing_behind(tmp_path):
    with pytest.raises(ModelError, match="missing"):
        async with Engine(tmp_path / "missing.gguf", backend="reference"):
            pass
    assert engine_threads() == []


async def test_misuse_is_named(toy):
    engine = Engine()
    with pytest.raises(EngineError, match="not open"):
        await engine.complete("a")
    async with engine:
        with pytest.raises(EngineError, match="already open"):
            await engine.__aenter__()
        async with engine.stream_complete("a") as stream:
            pass
        with pytest.raises(EngineError, match="closed before its end"):
            await stream.result()


async def test_the_result_of_a_stream_that_was_read_to_its_end_is_empty(toy):
    async with Engine() as engine, engine.stream_complete("a", max_tokens=2, n=2) as stream:
        [delta async for delta in stream]
        result = await stream.result()
    assert [(each.text, each.finish_reason) for each in result.choices] == [("", "length")] * 2
    assert (result.text, result.usage.completion_tokens) == ("", 4)


async def test_a_call_from_another_loop_raises(toy):
    async with Engine() as engine:
        with toy.held():
            async with engine.stream_complete("a") as stream:
                for call in (partial(engine.complete, "a"), stream.result):
                    with pytest.raises(EngineError, match="another event loop"):
                        await anyio.to_thread.run_sync(anyio.run, call)
        assert (await engine.complete("a", max_tokens=1)).usage.completion_tokens == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_a_call_after_a_fork_raises(toy):
    async with Engine() as engine:
        if not (child := os.fork()):
            try:
                engine.complete("a").send(None)
            except EngineError as error:
                os._exit(0 if "forked" in str(error) else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0  # noqa: ASYNC222 - it is soon over


async def test_a_hung_device_fails_the_engine_and_does_not_hold_up_its_closing(toy, monkeypatch):
    monkeypatch.setattr("shohin.actors.scheduler.TICK_SECONDS", 0.01)
    monkeypatch.setattr("shohin.actors.watchdog.monotonic", itertools.count().__next__)
    with toy.held():
        async with Engine() as engine, engine.stream_complete("a") as stream:
            with pytest.raises(EngineError, match="the device has hung"):
                await stream.result()
            assert not engine.healthy
        assert not toy.closed
    await until(lambda: toy.closed and not engine_threads())
