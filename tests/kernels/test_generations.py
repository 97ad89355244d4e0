"""Whole generations from tiny files on each GPU back end, against the same engine on the reference."""

from contextlib import AsyncExitStack

import anyio
import pytest

from shohin import Engine
from shohin.kernels.formats import FORMATS
from shohin.kernels.probe import probe
from shohin.models import load_model
from tests.support.backends import open_for_test
from tests.support.hybrid_files import write_tiny_hybrid
from tests.support.model_files import write_tiny_model

SHARED = "The same long beginning, so that its pages are reused. "
REQUESTS = [
    (SHARED + "One", {"temperature": 0, "max_tokens": 30}),
    ("A number:", {"temperature": 1, "seed": 2, "regex": "[0-9]{3}, and (yes|no)", "max_tokens": 20}),
    ("hello", {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": 1, "n": 2, "max_tokens": 12}),
    (
        "x",
        {"temperature": 0, "repetition_penalty": 1.3, "logprobs": True, "top_logprobs": 2, "max_tokens": 8},
    ),
]


async def generate(path, backend, settings):
    results = {}
    async with Engine(path, backend=backend, kv_memory="4MiB", step_tokens=48, **settings) as engine:

        async def ask(prompt, options):
            results[prompt] = await engine.complete(prompt, ignore_eos="regex" not in options, **options)

        async with anyio.create_task_group() as group:
            for request in REQUESTS:
                group.start_soon(ask, *request)
        await ask(SHARED + "Two", {"temperature": 0, "max_tokens": 5})
    return {prompt: [choice.tokens for choice in result.choices] for prompt, result in results.items()}


@pytest.fixture(
    params=[pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("mlx", marks=pytest.mark.mlx)]
)
def backend(request, monkeypatch):
    opened = open_for_test(request.param)
    monkeypatch.setattr("shohin.kernels.registry.CudaBackend", lambda: opened)  # which may be emulated
    return opened


def test_generations_equal_the_reference(tmp_path, backend):
    path = write_tiny_model(tmp_path / "tiny.gguf", format="Q1_0", tied=True, yarn=True)
    assert anyio.run(generate, path, backend.name, {}) == anyio.run(generate, path, "reference", {})


def test_a_draft_model_changes_no_answer(tmp_path, backend):
    path = write_tiny_model(tmp_path / "tiny.gguf", format="Q8_0", architecture="qwen2")
    drafted = anyio.run(generate, path, backend.name, {"draft": path, "draft_tokens": 3})
    assert drafted == anyio.run(generate, path, "reference", {})


@pytest.mark.parametrize("drafts", [False, True])
def test_a_hybrid_s_generations_equal_the_reference(tmp_path, backend, drafts):
    """They resume from a checkpoint, fork, and run ahead or else reject some of a draft's tokens."""
    path = write_tiny_hybrid(tmp_path / "tiny.gguf", format="PTQ1_0", kinds="DA", state_size=16)
    draft = write_tiny_hybrid(tmp_path / "draft.gguf", format="Q8_0", kinds="DAD", state_size=16)
    settings = {"draft": draft, "draft_tokens": 3} if drafts else {"speculation": "off"}
    assert anyio.run(generate, path, backend.name, settings) == anyio.run(generate, path, "reference", {})


def test_a_short_pool_is_compressed_while_it_is_read(tmp_path, backend):
    """Two requests need 6 pages each. Their tokens are forced, and the model's odds for them compared."""

    async def run(name):
        settings = {"kv_memory": str(10 * page_bytes), "kv_precision": "q8", "speculation": "off"}
        options = {"max_tokens": 60, "logit_bias": {66: 100}, "logprobs": True}
        async with Engine(path, backend=name, **settings) as engine, AsyncExitStack() as stack:
            requests = [engine.stream_complete([*range(first, first + 128)], **options) for first in (0, 1)]
            streams = [await stack.enter_async_context(request) for request in requests]
            results = [await stream.result() for stream in streams]
        assert "q8" in [result.kv_precision for result in results]
        return [each.logprob for result in results for each in result.choices[0].logprobs]

    path = write_tiny_model(tmp_path / "tiny.gguf", format="Q8_0", architecture="qwen2")
    page_bytes = load_model(path).network.kv_shape.page_bytes
    assert anyio.run(run, backend.name) == pytest.approx(anyio.run(run, "reference"), abs=0.03)


def test_the_full_probe_passes(backend):
    assert probe(backend, FORMATS["Q1_0"]) < 4e-3
