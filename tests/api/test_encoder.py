"""Embedding and reranking, against sentence-transformers and transformers."""

import threading

import anyio
import numpy as np
import pytest

from shohin import (
    BackendError,
    Device,
    Encoder,
    Engine,
    EngineError,
    ModelError,
    OverloadedError,
    RequestError,
    SettingsError,
)
from shohin.retrieval.runner import Runner
from tests.support import encoders as cases
from tests.support.backends import BACKENDS, open_for_test
from tests.support.encoders import QUERY, TEXTS, expected, write_encoder
from tests.support.model_files import write_tiny_folder, write_tiny_model
from tests.support.toy_model import until

pytestmark = pytest.mark.anyio

GGUF_FILES = [f"{name}.gguf" for name in cases.IN_GGUF if name != "bert-reranker"]
TOLERANCES = {"reference": 2e-5, "cpu": 1e-3, "cuda": 5e-3, "mlx": 2e-5}


@pytest.fixture
def anyio_backend():
    return "asyncio"


both_loops = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])


@pytest.fixture
def tiny(tmp_path):
    return lambda name, **settings: Encoder(
        write_encoder(name, tmp_path), **{"backend": "reference"} | settings
    )


@pytest.fixture
def gate(monkeypatch):
    """Records each batch's lengths, and holds it between its blocks while the gate is clear."""
    event, run = threading.Event(), Runner.run
    event.batches = []
    event.set()

    def held(runner, inputs, pause):
        event.batches.append([len(each.ids) for each in inputs])
        while not event.wait(0.001):
            pause()
        return run(runner, inputs, pause)

    monkeypatch.setattr(Runner, "run", held)
    return event


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


async def outputs(encoder):
    if encoder.task == "embed":
        return (await encoder.embed(TEXTS, truncate=True)).vectors
    results = (await encoder.rerank(QUERY, TEXTS, truncate=True)).results
    assert [each.score for each in results] == sorted((each.score for each in results), reverse=True)
    return np.array([each.score for each in sorted(results, key=lambda each: each.index)])


@pytest.mark.parametrize("name", [*cases.EMBEDDERS, *cases.RERANKERS, *GGUF_FILES])
async def test_each_kind_of_model_agrees_with_its_oracle(tiny, name):
    wanted = np.array(expected()[name.removesuffix(".gguf")])
    if name.endswith(".gguf") and wanted.ndim == 2:
        wanted = unit(wanted)
    async with tiny(name) as encoder:
        np.testing.assert_allclose(await outputs(encoder), wanted, atol=2e-5)


@pytest.mark.parametrize("name", ["bert", "qwen3"])
@pytest.mark.parametrize("backend", BACKENDS[1:])
async def test_each_back_end_agrees_too(tiny, monkeypatch, backend, name):
    monkeypatch.setattr("shohin.kernels.resources.open_backend", lambda *_: open_for_test(backend))
    async with tiny(name, backend=backend) as encoder:
        np.testing.assert_allclose(await outputs(encoder), expected()[name], atol=TOLERANCES[backend])


@pytest.mark.slow
@pytest.mark.parametrize("name", [*cases.REAL_EMBEDDERS, cases.REAL_RERANKER])
async def test_real_models_agree_with_sentence_transformers(name):
    async with Encoder(name, backend="cpu") as encoder:
        found, wanted = await outputs(encoder), np.array(expected()[name])
    if found.ndim == 1:
        assert np.array_equal(found.argsort(), wanted.argsort())
    else:
        assert (unit(found) * unit(wanted)).sum(axis=1).min() > 0.99999
    np.testing.assert_allclose(found, wanted, atol=1e-2)


@pytest.mark.parametrize("name", ["bert", "qwen3"])
async def test_on_the_cpu_a_vector_has_the_same_bits_in_any_batch(tiny, name):
    async with tiny(name, backend="cpu", threads=2) as encoder:
        together = (await encoder.embed(TEXTS * 9, truncate=True)).vectors
    async with tiny(name, backend="cpu", threads=1) as encoder:
        alone = [(await encoder.embed(text, truncate=True)).vectors[0] for text in TEXTS]
    assert np.array_equal(together, alone * 9)


@pytest.mark.parametrize("setting", [{"threads": 0}, {"threads": 1025}, {"backend": 1}], ids=str)
def test_a_shared_setting_is_refused_as_an_engine_refuses_it(setting):
    with pytest.raises(SettingsError) as by_engine:
        Engine("any", **setting)
    with pytest.raises(SettingsError) as by_encoder:
        Encoder("any", **setting)
    assert str(by_encoder.value) == str(by_engine.value)


async def test_requests_are_counted_by_how_they_end(tiny):
    async with tiny("bert", metrics_prefix="own") as encoder:
        await encoder.embed([[2, 3], [2, 5, 3]])
        with pytest.raises(RequestError):
            await encoder.embed("any", dimensions=65)
        with anyio.CancelScope() as scope:
            scope.cancel()
            await encoder.embed("any")
    with pytest.raises(EngineError):
        await encoder.embed("any")
    read = encoder.metrics_registry.get_sample_value
    for outcome in ("completed", "invalid", "cancelled", "error"):
        assert read("own_encoder_requests_total", {"outcome": outcome}) == 1
    assert (read("own_encoder_inputs_total"), read("own_encoder_tokens_total")) == (2, 5)


async def test_settings_outrank_the_files(tiny, tmp_path):
    async with tiny("bert", quantize="Q8_0", context_length=128) as encoder:
        assert (encoder.context_length, encoder.describe()["formats"]["Q8_0"]) == (128, 12)
        np.testing.assert_allclose(
            (await encoder.embed(TEXTS[0])).vectors[0], expected()["bert"][0], atol=0.01
        )
    unmarked = tiny("qwen3-reranker", pooling="rank")
    (tmp_path / "qwen3-reranker/modules.json").unlink()
    async with unmarked as encoder:
        np.testing.assert_allclose(await outputs(encoder), expected()["qwen3-reranker"], atol=2e-5)
    with pytest.raises(SettingsError, match="reads from 5 to 128 tokens"):
        await tiny("bert", context_length=129).__aenter__()


async def test_options_shape_the_vectors(tiny):
    wanted = np.array(expected()["qwen3 query"])
    async with tiny("qwen3") as encoder:
        found = await encoder.embed(iter(TEXTS), prompt_name="query", dimensions=16, truncate=True)
        assert (await encoder.embed([])).vectors.shape == (0, 64)
        assert np.linalg.norm((await encoder.embed("any", normalize=False)).vectors) > 2
    np.testing.assert_allclose(found.vectors, unit(wanted[:, :16]), atol=2e-5)


async def test_token_ids_are_taken_as_they_are(tiny):
    async with tiny("bert") as encoder:
        empty, long = await encoder.embed([[2, 3]]), await encoder.embed([[2, *[9] * 200, 3]], truncate=True)
        cut = await encoder.embed(np.array([[2, *[9] * 98, 3]]))
    np.testing.assert_allclose(empty.vectors[0], expected()["bert"][TEXTS.index("")], atol=2e-5)
    assert np.array_equal(long.vectors, cut.vectors) and (empty.tokens, long.tokens) == (2, 100)


@pytest.mark.parametrize(
    ("name", "text"),
    [("bert", "[SEP]"), ("xlm-roberta", "</s>"), ("xlm-roberta.gguf", "</s>"), ("qwen3", "<|endoftext|>")],
)
async def test_a_control_token_in_a_text_is_only_text(tiny, name, text):
    async with tiny(name) as encoder:
        assert (await encoder.embed(text)).tokens > (await encoder.embed("")).tokens + 2


async def test_a_pair_is_cut_as_in_transformers(tiny):
    async with tiny("bert-reranker") as encoder:
        ranking = await encoder.rerank(TEXTS[-1], TEXTS, truncate=True, top_n=3)
    wanted = sorted(enumerate(expected()["long query"]), key=lambda pair: -pair[1])[:3]
    assert [(each.index, pytest.approx(each.score, abs=2e-5)) for each in ranking.results] == wanted


async def test_an_instruction_reaches_a_judge(tiny):
    async with tiny("qwen3-reranker") as encoder:
        assert await encoder.rerank(QUERY, TEXTS[:1], instruction="Any") != await encoder.rerank(
            QUERY, TEXTS[:1]
        )


REFUSALS = {
    r"input\[1\]: it is longer than the 100 tokens": ("bert", lambda e: e.embed(["a", "b c " * 10**7])),
    r"input\[0\]: it is longer": ("bert", lambda e: e.embed([[5] * 101])),
    "from 0 to 199": ("bert", lambda e: e.embed([[5, 200]])),
    "one or more token ids": ("bert", lambda e: e.embed([[]])),
    "input: it must be a list": ("bert", lambda e: e.embed(b"any")),
    "surrogate": ("bert", lambda e: e.embed("\ud83c")),
    "has only 64": ("bert", lambda e: e.embed("a", dimensions=65)),
    "none of query, document": ("bert", lambda e: e.embed("a", prompt_name="title")),
    "did you mean 'truncate'": ("bert", lambda e: e.embed("a", truncat=True)),
    "cannot rerank; it embeds": ("bert", lambda e: e.rerank("a", ["b"])),
    "cannot embed": ("bert-reranker", lambda e: e.embed("a")),
    r"documents\[4\]: with the query": ("bert-reranker", lambda e: e.rerank("a", TEXTS)),
    "documents: it must be a list": ("bert-reranker", lambda e: e.rerank("a", "b")),
    "query: it must be a text": ("bert-reranker", lambda e: e.rerank(None, ["b"])),
    "takes none": ("bert-reranker", lambda e: e.rerank("a", ["b"], instruction="c")),
    "no room for a document": ("qwen3-reranker", lambda e: e.rerank(TEXTS[-1], ["b"], truncate=True)),
}


@pytest.mark.parametrize("message", REFUSALS)
async def test_a_bad_request_is_refused_before_any_work(tiny, gate, message):
    name, ask = REFUSALS[message]
    async with tiny(name) as encoder:
        gate.batches.clear()
        with pytest.raises(RequestError, match=message):
            await ask(encoder)
    assert gate.batches == []


async def test_the_wrong_class_names_the_right_one(tmp_path):
    for name in ("bert", "roberta.gguf", "qwen3", "qwen3-reranker.gguf", "qwen3-classifier"):
        with pytest.raises(ModelError, match=r"shohin\.Encoder"):
            await Engine(write_encoder(name, tmp_path), backend="reference").__aenter__()
    for path in (
        write_tiny_model(tmp_path / "chat.gguf"),
        write_tiny_folder(tmp_path / "chat", architecture="llama"),
    ):
        with pytest.raises(ModelError, match=r"shohin\.Engine"):
            await Encoder(path, backend="reference").__aenter__()


@both_loops
async def test_requests_share_batches_and_a_query_passes_a_corpus(tiny, gate):
    async with tiny("bert") as encoder:
        gate.batches.clear()
        gate.clear()
        async with anyio.create_task_group() as group:
            group.start_soon(encoder.embed, [[5] * 100] * 40)
            await until(lambda: gate.batches)
            for length in 3, 4:
                group.start_soon(encoder.embed, [[5] * length])
            await until(lambda: len(encoder._open.batcher._backlog._jobs) == 3)
            gate.set()
    assert (gate.batches[0], sorted(gate.batches[1])) == ([100] * 10, [3, 4, *[100] * 10])


@both_loops
async def test_a_full_queue_refuses_and_a_cancelled_request_frees_it(tiny, gate):
    async with tiny("bert", max_queued_requests=1) as encoder:
        gate.batches.clear()
        gate.clear()
        async with anyio.create_task_group() as group:
            group.start_soon(encoder.embed, [[5] * 100] * 40)
            await until(lambda: gate.batches)
            with pytest.raises(OverloadedError):
                await encoder.embed("any", when_full="refuse")
            read = encoder.metrics_registry.get_sample_value
            assert read("shohin_encoder_requests_total", {"outcome": "overloaded"}) == 1
            group.cancel_scope.cancel()
        gate.set()
        await encoder.embed([[5]], when_full="refuse")
    assert gate.batches == [[100] * 10, [1]]


@both_loops
async def test_closing_ends_the_requests_and_returns_the_memory(tiny, gate):
    async def refused():
        with pytest.raises(EngineError, match="closed"):
            await encoder.embed([[5] * 100] * 40)

    device, threads = Device(), set(threading.enumerate())
    async with anyio.create_task_group() as group, tiny("bert", device=device) as encoder:
        assert device._claims
        gate.batches.clear()
        gate.clear()
        group.start_soon(refused)
        await until(lambda: gate.batches)
    assert not device._claims
    assert not any(each.name.startswith("shohin") for each in set(threading.enumerate()) - threads)
    with pytest.raises(EngineError, match="not open"):
        await encoder.embed("any")


async def test_a_chat_goes_on_in_the_middle_of_a_batch(tiny, gate, tmp_path):
    device, model = Device(), write_tiny_model(tmp_path / "chat.gguf")
    async with (
        tiny("bert", device=device) as encoder,
        Engine(model, device=device, backend="reference", kv_memory="8MiB") as engine,
        anyio.create_task_group() as group,
    ):
        gate.batches.clear()
        gate.clear()
        group.start_soon(encoder.embed, "any")
        await until(lambda: gate.batches)
        result = await engine.complete("Hello", max_tokens=3, ignore_eos=True)
        gate.set()
    assert result.usage.completion_tokens == 3


async def test_a_batch_does_not_wait_for_a_long_task(tiny):
    device, done = Device(), threading.Event()

    def render():
        while not done.wait(0.001):
            device.give_way()

    async with tiny("bert", device=device) as encoder:
        lease = device.lease()
        rendering = lease.start(render)
        await until(rendering.running)
        assert (await encoder.embed("")).tokens == 2 and rendering.running()
        done.set()
        lease.close()


async def test_a_model_that_does_not_fit_is_refused(tiny, monkeypatch):
    monkeypatch.setattr("shohin.host.free_memory", lambda: 1 << 20)
    with pytest.raises(BackendError, match="MiB, and 1 MiB is free"):
        await tiny("bert").__aenter__()
