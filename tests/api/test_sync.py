"""The blocking faces: the same answers as the engine's, from any thread, and a clean end however it comes."""

import gc
import inspect
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anyio
import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from shohin import (
    Encoder,
    Engine,
    EngineError,
    ModelError,
    RequestError,
    SettingsError,
    Stream,
    SyncEncoder,
    SyncEngine,
    SyncStream,
)
from tests.support.encoders import QUERY, TEXTS, write_encoder
from tests.support.model_files import write_tiny_model
from tests.support.server import eventually
from tests.support.threads import engine_threads

SEEDED = {"seed": 3, "max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("sync") / "tiny.gguf")


def ended(engine, outcome):
    return engine.metrics_registry.get_sample_value("shohin_requests_total", {"outcome": outcome})


@contextmanager
def ctrl_c_when(condition):
    """A real signal, which the block must be interrupted by."""

    def press():
        eventually(condition)
        signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(press)
            yield
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(
    ("face", "inner"), [(SyncEngine, Engine), (SyncEncoder, Encoder), (SyncStream, Stream)]
)
def test_it_has_every_call_and_none_is_a_coroutine(face, inner):
    names = [name for name in dir(inner) if not name.startswith("_")]
    assert not [name for name in names if inspect.iscoroutinefunction(getattr(face, name))]


@pytest.mark.anyio
async def test_beside_a_running_loop_it_answers_as_the_engine_does(model):
    async with Engine(model, backend="reference") as engine:
        expected = await engine.chat([{"role": "user", "content": "hi"}], **SEEDED)
        assert (await engine.chat("hi", **SEEDED)).choices == expected.choices
    with SyncEngine(model, backend="reference") as engine:
        assert engine.chat("hi", **SEEDED).choices == expected.choices
        assert engine.complete(engine.tokenize_chat("hi"), **SEEDED).text == expected.text
        assert engine.chat_as(bool, "hi") in (True, False)
        with engine.stream_chat("hi", **SEEDED) as stream:
            first, rest = next(stream), stream.result()
        assert first.tokens + rest.choices[0].tokens == expected.choices[0].tokens
    assert (stream.usage.completion_tokens, stream.rates.tokens_emitted) == (12, 12)


def test_threads_share_batches_and_get_their_own_answers(toy):
    def streamed(seed):
        with engine.stream_complete("a", seed=seed, max_tokens=20) as stream:
            return "".join(delta.text for delta in stream)

    with SyncEngine() as engine, ThreadPoolExecutor(8) as pool:
        alone = [engine.complete("a", seed=seed, max_tokens=20).text for seed in range(8)]
        with toy.held():
            together = pool.map(streamed, range(8))
            eventually(lambda: len(engine._portal.held._supervisor._open) == 8)
        assert list(together) == alone
    assert max(map(len, toy.steps)) > 1


def test_a_stream_needs_no_with_and_leaving_its_loop_cancels_it(toy):
    with SyncEngine() as engine:
        deltas = engine.stream_complete("a", seed=1, max_tokens=20)
        assert "".join(delta.text for delta in deltas) == engine.complete("a", seed=1, max_tokens=20).text
        for _ in engine.stream_complete("a"):
            break
        eventually(lambda: ended(engine, "cancelled") == 1)


def test_errors_arrive_as_they_are(toy):
    with pytest.raises(SettingsError, match="threads"):
        SyncEngine(threads=0)
    with SyncEngine() as engine:
        with pytest.raises(RequestError, match="temperature"):
            engine.complete("a", temperature=-1)
        with pytest.raises(RequestError, match="temperature"), engine.stream_complete("a", temperature=-1):
            pass
        with pytest.raises(KeyError), engine.stream_complete("a"):
            raise KeyError
        eventually(lambda: ended(engine, "cancelled") == 1)


def test_a_model_that_cannot_load_leaves_no_thread(tmp_path):
    with pytest.raises(ModelError):
        SyncEngine(tmp_path / "missing.gguf").open()
    eventually(lambda: not engine_threads())


def read_a_stream(engine):
    with engine.stream_complete("a") as stream:
        list(stream)


@pytest.mark.parametrize(
    "wait",
    [
        lambda engine: engine.complete("a"),
        read_a_stream,
        lambda engine: list(engine.map(["a"], raw=True, progress_bar=False)),
    ],
)
def test_ctrl_c_cancels_only_the_request_that_was_waited_for(toy, wait):
    with SyncEngine() as engine, engine.stream_complete("b", max_tokens=400) as other:
        eventually(lambda: other.usage.completion_tokens >= 256)  # where it pauses
        with toy.held():
            steps = len(toy.steps)
            with ctrl_c_when(
                lambda: len(toy.steps) > steps and len(engine._portal.held._supervisor._open) == 2
            ):
                wait(engine)
        eventually(lambda: ended(engine, "cancelled") == 1)
        assert other.result().usage.completion_tokens == 400


def test_ctrl_c_while_loading_returns_at_once_and_a_later_call_loads_again(toy, monkeypatch):
    loading, may_load, load = threading.Event(), threading.Event(), toy.load

    def slowly(*arguments):
        loading.set()
        may_load.wait()
        return load(*arguments)

    monkeypatch.setattr(toy, "load", slowly)
    engine = SyncEngine()
    with ctrl_c_when(loading.is_set):
        engine.open()
    may_load.set()
    eventually(lambda: not engine_threads())
    assert engine.complete("a", max_tokens=2).usage.completion_tokens == 2
    engine.close()


def test_closing_ends_other_threads_requests_and_refuses_later_ones(toy):
    with SyncEngine() as engine, ThreadPoolExecutor() as pool, engine.stream_complete("b") as stream:
        with toy.held() as allow:
            asked = pool.submit(engine.complete, "a")
            eventually(lambda: len(engine._portal.held._supervisor._open) == 2)
            closing = pool.submit(engine.close)
            with pytest.raises(EngineError, match="closed"):
                asked.result()
            allow()
        closing.result()
        for late in (stream.result, lambda: engine.complete("a")):
            with pytest.raises(EngineError, match="closed"):
                late()
    assert toy.closed and not engine.healthy and not engine_threads()


def test_without_a_block_the_first_call_loads_and_dropping_it_releases(toy):
    engine = SyncEngine()
    assert not engine.healthy
    with engine.stream_complete("a", max_tokens=3) as stream:
        del engine
        gc.collect()
        assert len(list(stream)) == 3
    eventually(lambda: toy.closed and not engine_threads())


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
def test_a_script_that_forks_and_never_closes_ends_cleanly(model):
    script = f"""
import os, shohin
engine = shohin.SyncEngine({str(model)!r}, backend="reference").open()
if not os.fork():
    try:
        engine.chat("hi")
    except shohin.EngineError as error:
        print(error)
    raise SystemExit
os.wait()
print(engine.chat("hi", max_tokens=2, ignore_eos=True).usage.completion_tokens)
"""
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "forked" in done.stdout and done.stdout.endswith("\n2\n")


def test_the_encoder_gives_the_same_vectors_and_ranks(tmp_path):
    embedder, reranker = (write_encoder(name, tmp_path) for name in ("bert", "bert-reranker"))

    async def expected():
        async with (
            Encoder(embedder, backend="reference") as first,
            Encoder(reranker, backend="reference") as second,
        ):
            return await first.embed(TEXTS, truncate=True), await second.rerank(QUERY, TEXTS, truncate=True)

    embeddings, ranking = anyio.run(expected)
    with SyncEncoder(embedder, backend="reference") as encoder:
        np.testing.assert_array_equal(encoder.embed(TEXTS, truncate=True).vectors, embeddings.vectors)
        assert isinstance(encoder.metrics_registry, CollectorRegistry)
    with SyncEncoder(reranker, backend="reference") as encoder:
        assert encoder.rerank(QUERY, TEXTS, truncate=True) == ranking
