"""A rotated hybrid through the whole engine, on real kernels: every feature leaves its answers the same."""

import anyio
import pytest

from shohin import Engine, SettingsError
from shohin.models import load_model
from tests.support.hybrid_files import write_tiny_hybrid
from tests.support.messages import PARTICULAR_TEMPLATE, said
from tests.support.model_files import CHATML, write_tiny_model

pytestmark = pytest.mark.anyio

SHAPE = {"tied": True, "block": 128}
PROMPT = "the hello in the tree, " * 9
LONG = {"max_tokens": 80, "ignore_eos": True, "top_logprobs": 2}  # log-probabilities show any change of state
REQUESTS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 20, "n": 3},
    {"presence_penalty": 1.5, "repeat_last_n": 8, "logit_bias": {101: 5, 104: 5}},
    {"json_schema": {"properties": {"hello": {"type": "string"}}, "required": ["hello"], "type": "object"}},
    {"regex": "(hello tree [a-z]{3}, ){6}"},
]
PLAIN = {"backend": "cpu", "kv_precision": "f16", "speculation": "off", "prefix_cache": False}
DRAFTING = {"speculation": "auto", "draft_tokens": 5}


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_tiny_hybrid(tmp_path_factory.mktemp("hybrid") / "target.gguf", format="Q2_0", **SHAPE)


def pool_of(target, sequences, tokens):
    return str(sequences * load_model(target).network.kv_shape.sequence_bytes(tokens))


def count(engine, name, **labels):
    return engine.metrics_registry.get_sample_value(f"shohin_{name}_total", labels)


async def ask(engine, index, **changes):
    return await engine.complete(f"{PROMPT}{index}", seed=index, **LONG | REQUESTS[index] | changes)


async def ask_all(engine, **changes):
    async def keep(index):
        results[index] = await ask(engine, index, **changes)

    results = [None] * len(REQUESTS)
    async with anyio.create_task_group() as tasks:
        for index in range(len(REQUESTS)):
            tasks.start_soon(keep, index)
    return results


def choices(results):
    return [result.choices for result in results]


@pytest.fixture(scope="module")
async def alone(target):
    async with Engine(target, max_sequences=3, **PLAIN) as engine:
        return choices([await ask(engine, index) for index in range(len(REQUESTS))])


@pytest.mark.parametrize("step_tokens", [None, 7])
async def test_batched_and_chunked(target, alone, step_tokens):
    async with Engine(target, step_tokens=step_tokens, **PLAIN) as engine:
        assert choices(await ask_all(engine)) == alone


async def test_from_the_prefix_cache(target, alone):
    async with Engine(target, **PLAIN | {"prefix_cache": True}) as engine:
        assert choices(await ask_all(engine)) == alone
        again = await ask_all(engine)
    assert choices(again) == alone
    assert all(result.usage.prompt_tokens - result.usage.cached_tokens <= 32 for result in again)


@pytest.mark.parametrize("more", [{}, {"prefix_cache": True, **DRAFTING}])
async def test_after_preemption(target, more):
    """Two prompts fit in the pool, but two whole answers do not."""

    async def run(seed):
        result = await engine.complete(f"{seed}{PROMPT}", seed=seed, **LONG | {"max_tokens": 250})
        answers[seed].append(result.choices)

    answers = [[], []]
    async with Engine(target, kv_memory=pool_of(target, 2, 192), **PLAIN | more) as engine:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run, 0)
            tasks.start_soon(run, 1)
        assert count(engine, "preemptions") > 0
    async with Engine(target, **PLAIN) as engine:
        await run(0)
        await run(1)
    assert all(together == apart for together, apart in answers)


async def test_as_one_of_several_choices(target, alone):
    async with Engine(target, **PLAIN) as engine:
        assert (await ask(engine, 1, n=1)).choices[0] == alone[1][0]
        assert {each.logprobs for each in (await ask(engine, 0, n=3)).choices} == {alone[0][0].logprobs}


async def test_with_guesses_from_the_grammar_and_from_lookup(target, alone):
    async with Engine(target, **PLAIN | DRAFTING) as engine:
        assert choices([await ask(engine, index) for index in range(len(REQUESTS))]) == alone
        assert count(engine, "accepted_tokens", source="grammar") > 0
        assert count(engine, "accepted_tokens", source="lookup") > 0
        assert count(engine, "accepted_tokens", source="lookup") < count(
            engine, "drafted_tokens", source="lookup"
        )


@pytest.mark.parametrize(
    ("write", "options", "least", "most"),
    [
        (write_tiny_hybrid, SHAPE, 0.95, 1),  # itself, which keeps up only if its own state stays right
        (write_tiny_hybrid, SHAPE | {"seed": 1}, 0.01, 0.9),
        (write_tiny_model, {}, 0.01, 0.9),
    ],
    ids=["twin", "stranger", "dense"],
)
async def test_with_a_draft_model(target, alone, tmp_path, write, options, least, most):
    draft = write(tmp_path / "draft.gguf", format="Q2_0", **options)
    async with Engine(target, draft=draft, **PLAIN | DRAFTING | {"prefix_cache": True}) as engine:
        assert choices(await ask_all(engine)) == alone
        accepted, drafted = (
            count(engine, f"{kind}_tokens", source="model") for kind in ("accepted", "drafted")
        )
    assert least <= accepted / drafted <= most


@pytest.mark.parametrize("precision", ["q8", "q4"])
async def test_compressed_kv_changes_little_and_spares_a_pinned_request(target, precision):
    async def run(name):
        forced = {"max_tokens": 250, "logit_bias": {101: 100}, "pin_fp16": name == "pinned"}
        results[name] = await engine.complete(PROMPT * 2, **LONG | forced)

    def scores(name):
        return [entry.logprob for entry in results[name].choices[0].logprobs]

    results, settings = {}, PLAIN | {"kv_precision": precision, "kv_memory": pool_of(target, 3, 320)}
    async with Engine(target, **settings) as engine:
        await run("alone")
        async with anyio.create_task_group() as tasks:
            for name in ("pinned", "second", "third"):
                tasks.start_soon(run, name)
    assert results["pinned"].choices == results["alone"].choices
    assert precision in (results["second"].kv_precision, results["third"].kv_precision)
    for name in ("second", "third"):  # any change rounds the 8-bit activations otherwise, which costs 0.1
        assert scores(name) == pytest.approx(scores("alone"), abs=0.25)


@pytest.mark.parametrize("template", [CHATML, PARTICULAR_TEMPLATE], ids=["kept", "rewritten"])
async def test_an_agents_turn_reuses_nine_tenths_of_the_last_prompt(target, tmp_path, template):
    (file := tmp_path / "chat.jinja").write_text(template)
    history, last = [said("system", PROMPT * 4)], None
    settings, options = PLAIN | {"chat_template": file}, {"max_tokens": 50, "seed": 0, "top_logprobs": 1}
    async with (
        Engine(target, **settings | {"prefix_cache": True}) as engine,
        Engine(target, **settings) as cold,
    ):
        for turn in range(4):
            history.append(said("user", f"Step {turn}. {PROMPT}"))
            result = await engine.chat(history, **options)
            assert result.choices == (await cold.chat(history, **options)).choices
            assert last is None or result.usage.cached_tokens >= 0.9 * last.usage.prompt_tokens
            history.append(said("assistant", result.text))  # without its thinking, as most clients send it
            last = result


async def test_a_shared_system_prompt_is_computed_once(target):
    async def chat(user):
        result = await engine.chat(
            [said("system", PROMPT * 4), said("user", f"{user}{PROMPT}")], max_tokens=1
        )
        cached.append(result.usage.cached_tokens)

    cached = []
    async with Engine(target, **PLAIN | {"prefix_cache": True}) as engine:
        async with anyio.create_task_group() as tasks:
            for user in "abc":
                tasks.start_soon(chat, user)
        await chat("d")
    system = len(load_model(target).tokenizer.encode(PROMPT * 4))
    assert sorted(cached)[0] == 0 and sorted(cached)[1] > system - 32


async def test_a_pool_too_small_for_one_state_is_refused_with_the_sizes(target):
    shape = load_model(target).network.kv_shape
    state = shape.slot_pages * shape.page_bytes
    with pytest.raises(SettingsError, match=f"{state:,} bytes are too few.*recurrent state {state:,}$"):
        await Engine(target, kv_memory=str(state), **PLAIN).__aenter__()
