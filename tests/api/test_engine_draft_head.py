"""A model with a head that is often right, through the whole engine and on real kernels."""

import anyio
import pytest

from shohin import Engine
from tests.api.test_engine_hybrids import LONG, PLAIN, PROMPT, REQUESTS, count, pool_of
from tests.api.test_engine_vision import in_turn, together
from tests.support.backends import open_for_test
from tests.support.draft_heads import write_with_apt_head, write_with_head
from tests.support.vision_files import write_seeing_model

pytestmark = pytest.mark.anyio

DRAFTING = {"speculation": "auto", "draft_tokens": 3, "prefix_cache": True}


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_with_apt_head(tmp_path_factory.mktemp("head") / "model-mtp.gguf", format="Q2_0")


async def answers(engine, prompts, requests, **changes):
    async def ask(index, prompt, options):
        result = await engine.complete(prompt, seed=index, **LONG | {"temperature": 0.4} | options | changes)
        results[index] = result.choices

    results = {}
    async with anyio.create_task_group() as tasks:
        for index, each in enumerate(zip(prompts, requests, strict=True)):
            tasks.start_soon(ask, index, *each)
    return results


def acceptance(engine):
    return count(engine, "accepted_tokens", source="mtp") / count(engine, "drafted_tokens", source="mtp")


@pytest.mark.parametrize("likely_tokens", [1 << 16, 128])
async def test_every_kind_of_request_has_the_same_answer_cold_and_cached(target, monkeypatch, likely_tokens):
    monkeypatch.setattr("shohin.models.draft_head.LIKELY_TOKENS", likely_tokens)
    prompts = [f"{PROMPT}{index}" for index in range(len(REQUESTS))]
    async with Engine(target, **PLAIN) as engine:
        expected = await answers(engine, prompts, REQUESTS)
    async with Engine(target, **PLAIN | DRAFTING) as engine:
        for _ in range(2):
            assert await answers(engine, prompts, REQUESTS) == expected
        assert (await engine.complete(prompts[0], max_tokens=1)).usage.cached_tokens > 0
        assert 0.4 < acceptance(engine) < 0.95


async def test_after_preemption(target):
    work = [f"{seed}{PROMPT}" for seed in range(2)], [{"max_tokens": 250}] * 2
    async with Engine(target, **PLAIN) as engine:
        expected = await answers(engine, *work)
    small = {"kv_memory": pool_of(target, 4, 192), "context_length": 384}  # half of it is the head's
    async with Engine(target, **PLAIN | DRAFTING | small) as engine:
        assert await answers(engine, *work) == expected
        assert count(engine, "preemptions") > 0 and acceptance(engine) > 0.4


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=getattr(pytest.mark, each)) for each in ("cuda", "mlx")]
)
async def test_on_a_gpu(target, monkeypatch, name):
    monkeypatch.setattr("shohin.kernels.resources.open_backend", lambda *_: open_for_test(name))
    work, small = (
        ([PROMPT[:60]], [{"max_tokens": 16, "top_logprobs": None}]),
        {"backend": name, "context_length": 128, "max_sequences": 1, "step_tokens": 64},
    )
    async with Engine(target, **PLAIN | small) as engine:
        expected = await answers(engine, *work)
    async with Engine(target, **PLAIN | small | DRAFTING) as engine:
        assert await answers(engine, *work) == expected
        assert acceptance(engine) > 0.3


async def test_with_pictures(tmp_path):
    """The head is random, and right only as often as the noise that it shares with the target decides."""
    model = write_with_head(tmp_path, write=write_seeing_model, format="Q2_0")
    options = {"max_tokens": 40, "temperature": 2, "top_k": 0, "top_p": 1}
    async with Engine(model, **PLAIN) as engine:
        expected = await together(engine, **options)
    async with Engine(model, **PLAIN | DRAFTING) as engine:
        assert await together(engine, **options) == expected == await in_turn(engine, **options)
        assert acceptance(engine) > 0.2


async def test_a_draft_model_takes_its_place(target):
    lines = []
    async with Engine(target, draft=target, notify=lines.append, **PLAIN | DRAFTING) as engine:
        await engine.complete(PROMPT, **LONG)
        assert (
            count(engine, "drafted_tokens", source="mtp")
            == 0
            < count(engine, "drafted_tokens", source="model")
        )
    assert lines == ["Not using the draft head, because there is a draft model."]
