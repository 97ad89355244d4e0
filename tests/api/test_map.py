"""`map`, which must behave alike on the blocking engine and on both event loops."""

from itertools import count

import anyio
import pytest

from shohin import Engine, EngineError, RequestError, SyncEngine
from tests.support.model_files import write_tiny_model

QUIET = {"raw": True, "progress_bar": False, "max_tokens": 3, "seed": 1}


@pytest.fixture(params=["blocking", "asyncio", "trio"])
def run_map(request):
    """Hands each outcome to `take`, until that returns something true."""

    def blocking(inputs, take, settings, **options):
        with SyncEngine(**settings) as engine:
            any(take(each) for each in engine.map(inputs, **options))

    async def awaiting(inputs, take, settings, options):
        async with Engine(**settings) as engine, engine.map(inputs, **options) as outcomes:
            async for each in outcomes:
                if take(each):
                    break

    def run(inputs, take, settings=None, **options):
        if request.param == "blocking":
            return blocking(inputs, take, settings or {}, **options)
        return anyio.run(awaiting, inputs, take, settings or {}, options, backend=request.param)

    return run


def test_answers_come_in_order_and_a_failure_takes_only_its_own_place(toy, run_map):
    lengths, found = [40, 1, -1, 20, 2], []
    inputs = [*({"prompt": "a", "max_tokens": length} for length in lengths), {"promt": "a"}, None, "b", [98]]
    run_map(inputs, found.append, **QUIET)
    said = [type(each) if isinstance(each, Exception) else each.usage.completion_tokens for each in found]
    assert said == [40, 1, RequestError, 20, 2, RequestError, RequestError, 3, 3]
    assert found[-1].choices == found[-2].choices and max(map(len, toy.steps)) > 1


def test_endless_inputs_are_read_only_a_little_ahead(toy, run_map):
    numbers, found = count(), []

    def take(result):
        found.append(result)
        return len(found) == 100

    run_map((str(number) for number in numbers), take, {"max_sequences": 2}, **QUIET)
    assert len(found) == 100 and next(numbers) <= 100 + 32


def test_a_long_answer_does_not_keep_later_inputs_from_starting(toy, run_map):
    inputs = [{"prompt": "a", "max_tokens": 300}, *["b"] * 20]
    run_map(inputs, lambda _: None, {"max_sequences": 2, "speculation": "off"}, **QUIET)
    assert len(toy.steps) < 330  # one after another, they would take 360


def test_inputs_that_raise_lose_no_earlier_answer(toy, run_map):
    def inputs():
        yield from "abc"
        raise OSError("the disk is gone")

    found = []
    with pytest.raises(OSError, match="gone"):
        run_map(inputs(), found.append, **QUIET)
    assert [each.usage.completion_tokens for each in found] == [3, 3, 3]


def test_an_engine_that_dies_ends_even_endless_inputs(toy, run_map):
    toy.model_logits, found = lambda _: 1 / 0, []
    with pytest.raises(EngineError, match="failed"):
        run_map(map(str, count()), found.append, {"max_sequences": 2}, **QUIET)
    assert {type(each) for each in found} == {EngineError}


@pytest.mark.parametrize(
    ("inputs", "options", "cause"), [("abc", {}, "inputs"), (["a"], {"temprature": 1}, "temperature")]
)
def test_a_mistake_that_would_fail_every_input_is_raised(toy, run_map, inputs, options, cause):
    with pytest.raises(RequestError, match=cause):
        run_map(inputs, pytest.fail, **QUIET, **options)


def test_chats_may_be_typed_and_a_bar_counts_them(run_map, tmp_path, capsys):
    settings, found = {"model": write_tiny_model(tmp_path / "tiny.gguf"), "backend": "reference"}, []
    chat = [{"role": "user", "content": "hi"}]
    run_map(["hi", chat, {"messages": chat}], found.append, settings, kind=bool, temperature=0)
    assert found in ([True] * 3, [False] * 3)
    assert "3/3" in capsys.readouterr().err


@pytest.mark.anyio
async def test_inputs_may_be_async_and_leaving_cancels_the_rest(toy):
    async def inputs():
        yield {"prompt": "a", "max_tokens": 5}
        yield {"prompt": "b", "max_tokens": 1000}

    async with Engine() as engine:
        async with engine.map(inputs(), **QUIET) as outcomes:
            assert (await anext(outcomes)).usage.completion_tokens == 5
        await engine.complete("c", max_tokens=3)
        assert len(toy.steps[-1]) == 1
