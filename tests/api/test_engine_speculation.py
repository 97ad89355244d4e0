"""Speculation through the whole engine, on real kernels."""

import anyio
import pytest

from shohin import Engine, ModelError, SettingsError
from shohin.kernels.registry import open_backend
from tests.support.clock import DEVICE_CLOCK, Clock
from tests.support.model_files import END_THINK, TOKENS, write_tiny_model
from tests.support.toy_model import KV_SHAPE, ToyBackend, recite

pytestmark = pytest.mark.anyio

PROMPT = "the hello in the tree, " * 4
REQUESTS = [
    {"temperature": 0, "ignore_eos": True},
    {"temperature": 0.7, "top_k": 20, "top_logprobs": 3, "n": 2},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "logit_bias": {101: 3}, "stop": "ee"},
    {"json_schema": {"properties": {"hello": {"type": "string"}}, "required": ["hello"], "type": "object"}},
    {"regex": "hello [a-z]{5,}!", "thinking_budget": 6, "logit_bias": {END_THINK: 3}},
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def clocked(monkeypatch):
    """The CPU back end, on a clock by which a draft model costs a twentieth of its target."""

    def open_clocked(*arguments):
        backend, prices = open_backend(*arguments), iter([0.01, 0.0005])

        def load(*arguments):
            executor, seconds = real_load(*arguments), next(prices)
            run = executor.run
            executor.run = lambda spans: clock.charge(spans, seconds) or run(spans)
            return executor

        real_load, backend.load = backend.load, load
        return backend

    monkeypatch.setattr(DEVICE_CLOCK, clock := Clock())
    monkeypatch.setattr("shohin.kernels.resources.open_backend", open_clocked)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speculation")
    renamed = [*TOKENS[:-1], "</tool>"]
    kinds = {
        "target": {},
        "quantized": {"format": "Q8_0"},
        "padded": {"vocab_size": 352},
        "foreign": {"metadata": {"tokenizer.ggml.tokens": renamed}},
    }
    return {name: write_tiny_model(folder / f"{name}.gguf", **options) for name, options in kinds.items()}


async def answers(model, **settings):
    async def ask(index, options):
        prompt = PROMPT + "<think>" * ("thinking_budget" in options)
        results[index] = await engine.complete(prompt, seed=index, max_tokens=70, **options)

    results = [None] * len(REQUESTS)
    async with Engine(model, backend="cpu", kv_precision="f16", **settings) as engine:
        async with anyio.create_task_group() as tasks:
            for index, options in enumerate(REQUESTS):
                tasks.start_soon(ask, index, options)
        assert engine.workload_stats().kv_cache.used_bytes == 0
    return [result.choices for result in results], [result.metrics for result in results]


@pytest.mark.parametrize(
    ("target", "draft", "draft_tokens"),
    [
        ("target", None, None),
        ("target", "quantized", None),
        ("target", "quantized", 5),
        ("target", "padded", 3),
        ("padded", "target", 3),
    ],
)
async def test_answers_and_logprobs_are_exactly_the_same(clocked, models, target, draft, draft_tokens):
    expected, off = await answers(models[target], speculation="off", draft=models["foreign"])
    actual, on = await answers(models[target], draft=models.get(draft), draft_tokens=draft_tokens)
    assert actual == expected
    assert not any(metrics.speculative_iterations for metrics in off)
    assert (all if draft else any)(metrics.speculative_iterations for metrics in on)
    assert any(0 < metrics.acceptance_rate < 100 for metrics in on)


async def test_the_target_as_its_own_draft_is_accepted_even_across_the_end_of_thinking(models):
    _, metrics = await answers(models["target"], draft=models["target"], draft_tokens=4)
    assert min(metrics[index].acceptance_rate for index in (0, 1, 4)) > 75


async def test_a_draft_with_other_tokens_is_refused_by_its_first_difference(models):
    message = (
        f"foreign cannot draft for target: token {len(TOKENS) - 1} is '</tool>' in the draft but '</tool_"
    )
    with pytest.raises(ModelError, match=message):
        await Engine(models["target"], draft=models["foreign"], backend="reference").__aenter__()


@pytest.mark.parametrize("bad", [{"draft_tokens": 0}, {"draft_tokens": 16}, {"speculation": "maybe"}])
def test_bad_settings_are_named(bad):
    with pytest.raises(SettingsError, match=next(iter(bad))):
        Engine(**bad)


async def test_the_draft_shares_the_kv_budget_and_the_device_thread(toy):
    toy.draft = ToyBackend()
    async with Engine(draft="toy", draft_tokens=2, kv_memory=str(20 * KV_SHAPE.page_bytes)) as engine:
        await engine.complete("a", max_tokens=9)
        assert engine.workload_stats().kv_cache.capacity_bytes == 10 * KV_SHAPE.page_bytes
    assert (toy.draft.limits.kv_bytes, toy.draft.threads) == (toy.limits.kv_bytes, toy.threads)
    assert toy.draft.closed


async def test_drafts_are_reported(toy):
    toy.model_logits, toy.draft = recite(1, b"abcdefghij"), ToyBackend(recite(1, b"abcdeXYZij"))
    async with Engine(draft="toy", draft_tokens=3) as engine:
        async with engine.stream_complete(">", max_tokens=7) as stream:
            metrics = (await stream.result()).metrics

        def sample(name, **labels):
            return engine.metrics_registry.get_sample_value(f"shohin_{name}", labels)

        # The draft "abc" is right and "d" comes with it. Of "eX", only "e" is.
        assert (metrics.speculative_iterations, metrics.acceptance_rate) == (2, 80)
        assert [sample(f"{kind}_tokens_total", source="model") for kind in ("drafted", "accepted")] == [5, 4]
        assert (sample("drafted_tokens_total", source="lookup"), sample("speculation_lookahead")) == (0, 3)
    assert metrics == stream.metrics
    assert metrics.tokens_per_second > 0 and metrics.ttft_ms > 0 and not metrics.grammar_constrained


async def test_a_slow_reader_loses_nothing_of_a_long_draft(toy):
    toy.draft = ToyBackend()
    engine, options = Engine(draft="toy", draft_tokens=15, stream_buffer=1), {"max_tokens": 100, "seed": 1}
    async with engine, engine.stream_complete("a", n=2, **options) as slow:
        whole = await engine.complete("a", n=2, **options)
        assert (await slow.result()).choices == whole.choices
