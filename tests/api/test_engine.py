"""The whole engine, from a model file to text, on the real back ends."""

import gc
import subprocess
import sys
import threading
from pathlib import Path

import anyio
import psutil
import pytest

from shohin import Engine
from tests.support.model_files import write_tiny_model

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("embed_*.py"))
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("engine") / "tiny.gguf")


@pytest.mark.anyio
@pytest.mark.parametrize("backend", ["reference", "cpu"])
async def test_a_streamed_chat_adds_up_to_the_whole_one(model, backend):
    options = {"seed": 3, "max_tokens": 12, "ignore_eos": True, "n": 2}
    async with Engine(model, backend=backend, prefix_cache=False) as engine:
        whole = await engine.chat(HELLO, **options)
        async with engine.stream_chat(HELLO, **options) as stream:
            deltas = [delta async for delta in stream]
    for choice in whole.choices:
        assert "".join(delta.text for delta in deltas if delta.index == choice.index) == choice.text
    assert whole.choices[0].tokens != whole.choices[1].tokens
    assert (stream.usage, stream.usage.completion_tokens) == (whole.usage, 24)


@pytest.mark.anyio
async def test_a_seeded_answer_is_the_same_alone_cached_batched_and_preempted(model):
    async def ask(engine, seed):
        prompt = "Tell me about small trees. " * 3 + "and more " * seed
        options = {"max_tokens": 200, "ignore_eos": True, "top_p": 0.9, "repetition_penalty": 1.1}
        (choice,) = (await engine.complete(prompt, seed=seed, **options)).choices
        answers.setdefault(seed, set()).add(choice.tokens)

    answers = {}
    async with Engine(model, backend="cpu", context_length=384, max_sequences=1) as engine:
        for seed in [*range(8), 7]:
            await ask(engine, seed)
        one_context = engine.workload_stats().kv_cache.capacity_bytes
    crowded = {"kv_memory": str(one_context), "kv_precision": "f16", "step_tokens": 50}
    async with Engine(model, backend="cpu", **crowded) as engine:
        async with anyio.create_task_group() as tasks:
            for seed in range(8):
                tasks.start_soon(ask, engine, seed)
        assert engine.metrics_registry.get_sample_value("shohin_preemptions_total") > 0
    assert [len(versions) for versions in answers.values()] == [1] * 8


@pytest.mark.anyio
async def test_scoring_a_prompt_gives_the_logprobs_of_generating_it(model):
    async with Engine(model, backend="cpu") as engine:
        (written,) = (
            await engine.complete("Once", max_tokens=80, ignore_eos=True, echo=True, logprobs=True)
        ).choices
        (scored,) = (await engine.complete(written.tokens, max_tokens=0, echo=True, logprobs=True)).choices
    assert scored.tokens == written.tokens
    assert [each.logprob for each in scored.logprobs] == pytest.approx(
        [each.logprob for each in written.logprobs], abs=0.01
    )


@pytest.mark.anyio
async def test_closing_releases_threads_and_files(model, request):
    gc.disable()  # which would hide a cycle, now and then
    request.addfinalizer(gc.enable)
    before = set(threading.enumerate())
    for _ in range(3):
        async with Engine(model) as engine:
            await engine.chat(HELLO, max_tokens=2)
    process = psutil.Process()
    assert set(threading.enumerate()) <= before
    assert str(model) not in {file.path for file in process.open_files()}
    if hasattr(process, "memory_maps"):
        assert str(model) not in {mapping.path for mapping in process.memory_maps()}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_the_examples_run(model, example):
    done = subprocess.run([sys.executable, "-X", "utf8", example, model], capture_output=True, check=True)
    assert b"tokens/s" in done.stdout
    assert done.stderr == b""
