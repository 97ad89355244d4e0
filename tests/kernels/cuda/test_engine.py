"""Whole generations from tiny files, against the same engine on the reference."""

import anyio
import pytest

from shohin import Engine
from shohin.kernels.formats import FORMATS
from shohin.kernels.probe import probe
from tests.support.model_files import write_tiny_model

pytestmark = pytest.mark.cuda

SHARED = "The same long beginning, so that its pages are reused. "
REQUESTS = [
    (SHARED + "One", {"temperature": 0, "max_tokens": 30}),
    ("hello", {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": 1, "n": 2, "max_tokens": 12}),
    (
        "x",
        {"temperature": 0, "repetition_penalty": 1.3, "logprobs": True, "top_logprobs": 2, "max_tokens": 8},
    ),
]


async def generate(path, backend):
    results = {}
    async with Engine(path, backend=backend, kv_memory="4MiB", step_tokens=48) as engine:

        async def ask(prompt, options):
            results[prompt] = await engine.complete(prompt, ignore_eos=True, **options)

        async with anyio.create_task_group() as group:
            for request in REQUESTS:
                group.start_soon(ask, *request)
        await ask(SHARED + "Two", {"temperature": 0, "max_tokens": 5})
    return {prompt: [choice.tokens for choice in result.choices] for prompt, result in results.items()}


@pytest.mark.parametrize(
    "options",
    [{"format": "Q1_0", "tied": True, "yarn": True}, {"format": "Q8_0", "architecture": "qwen2"}],
    ids=["qwen3", "qwen2"],
)
def test_generations_equal_the_reference(backend, monkeypatch, tmp_path, options):
    monkeypatch.setattr("shohin.kernels.registry.CudaBackend", lambda: backend)
    path = write_tiny_model(tmp_path / "tiny.gguf", **options)
    assert anyio.run(generate, path, "cuda") == anyio.run(generate, path, "reference")


def test_the_full_probe_passes(backend):
    assert probe(backend, FORMATS["Q1_0"]) < 4e-3
