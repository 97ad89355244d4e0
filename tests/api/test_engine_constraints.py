"""Constraints, from a request's options to its answer. The grammars themselves are tested elsewhere."""

import json
import re
import threading
from typing import Annotated, Literal

import anyio
import jsonschema
import msgspec
import numpy as np
import pydantic
import pytest

from shohin import (
    AllowListConstraint,
    Engine,
    EngineError,
    GrammarConstraint,
    LengthConstraint,
    OutputError,
    RequestError,
    SequenceConstraint,
)
from shohin.grammar import Compiler
from tests.support.model_files import END_THINK, THINK, write_tiny_model
from tests.support.toy_model import VOCAB_SIZE, babble, recite, until

pytestmark = pytest.mark.anyio

HELLO = [{"role": "user", "content": "Hello"}]
COMPLETE = "stop", "grammar_complete"


class Tree(msgspec.Struct):
    kind: Literal["elm", "pine"]
    name: str


class Pot(pydantic.BaseModel):
    litres: Annotated[int, pydantic.Field(ge=1, le=9)]


class Ascending:
    """Three letters in order. With `fails_at`, it raises on an output of that length."""

    def __init__(self, fails_at=None):
        self.fails_at = fails_at

    def allowed_tokens(self, output):
        if len(output) == self.fails_at:
            raise KeyError("mine")
        return range(output[-1] + 1 if output else 97, 121 + len(output)) if len(output) < 3 else ()

    def is_satisfied(self, output):
        return len(output) == 3


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("constraints") / "tiny.gguf")


def ending(result):
    return result.choices[0].finish_reason, result.choices[0].stop_reason


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": "[A-Z]{3}-[0-9]{4}"}, "[A-Z]{3}-[0-9]{4}"),
        ({"regex": ""}, ""),
        ({"choice": ["yes", "né"], "ignore_eos": True}, "yes|né"),
        ({"grammar": '<pair> ::= "(" <bit> ")"\n<bit> ::= "0" | "1"'}, r"\([01]\)"),
        ({"json_schema": {"enum": [True, None]}, "logit_bias": {256: 100}}, "true|null"),
        ({"json_schema": '{"const": 7}'}, "7"),
        ({"constraints": GrammarConstraint('root ::= "a" [bc]')}, "a[bc]"),
        ({"constraints": [AllowListConstraint([b"ab", b"1"]), GrammarConstraint("root ::= [a-z]+")]}, "ab"),
        ({"constraints": [SequenceConstraint(b"hello")]}, "hello"),
        ({"constraints": [Ascending()]}, "[a-z]{3}"),
    ],
)
async def test_every_choice_fits_and_is_reported_complete(toy, options, pattern):
    async with Engine() as engine:
        result = await engine.complete(">", n=3, temperature=1.5, seed=1, **options)
    assert all(re.fullmatch(pattern, choice.text) for choice in result.choices)
    assert [(choice.finish_reason, choice.stop_reason) for choice in result.choices] == [COMPLETE] * 3
    assert result.metrics.grammar_constrained


async def test_a_complete_answer_takes_no_step_for_an_end_token(toy):
    async with Engine() as engine:
        result = await engine.complete(">", regex="[a-z]{4}", max_tokens=4)
    assert (ending(result), result.usage.completion_tokens, len(toy.steps)) == (COMPLETE, 4, 4)


@pytest.mark.parametrize(
    ("options", "text", "expected"),
    [
        ({"regex": "[0-9]+"}, "12345", COMPLETE),
        ({"regex": "[0-9]+", "stop": "34"}, "12", ("stop", "34")),
        ({"regex": "[0-9]+!", "max_tokens": 4}, "123!", ("length", None)),
        ({"regex": "[0-9]+!", "max_tokens": 4, "close_on_length": False}, "1234", ("length", None)),
        ({"min_tokens": 7, "logit_bias": {120: 20}}, "12345xx", ("stop", None)),
        ({"min_tokens": 2, "max_tokens": 9, "ignore_eos": True}, "12345", ("length", None)),
        ({"constraints": LengthConstraint(maximum=3)}, "123", ("length", None)),
        ({"constraints": LengthConstraint(stop_token=ord("3"))}, "12", ("stop", None)),
    ],
)
async def test_endings(toy, options, text, expected):
    toy.model_logits = recite(1, b"12345")
    async with Engine() as engine:
        result = await engine.complete(">", temperature=0, **options)
    assert (result.text, ending(result)) == (text, expected)


async def test_json_is_valid_at_every_budget_eight_at_a_time(toy):
    async def ask(budget):
        result = await engine.complete(
            ">", json_schema=schema, max_tokens=budget, temperature=1.5, seed=budget
        )
        jsonschema.validate(json.loads(result.text), schema)
        assert result.usage.completion_tokens <= budget

    schema = msgspec.json.schema(Tree)
    async with Engine(max_sequences=8) as engine, anyio.create_task_group() as tasks:
        for budget in range(24, 48):
            tasks.start_soon(ask, budget)


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"regex": "("}, "regex"),
        ({"choice": []}, "choice"),
        ({"choice": "yes"}, "choice"),
        ({"grammar": "root ::= missing"}, "grammar"),
        ({"json_schema": False}, "json_schema"),
        ({"regex": "a", "json_object": True}, "json_schema"),
        ({"regex": "a{9}", "max_tokens": 8}, "max_tokens"),
        ({"min_tokens": 9, "max_tokens": 8}, "max_tokens"),
        ({"constraints": "abc"}, "constraints"),
        ({"constraints": Ascending(fails_at=0)}, "constraints"),
    ],
)
async def test_a_refusal_comes_on_entry(toy, options, param):
    async with Engine() as engine:
        with pytest.raises(RequestError) as refusal:
            await engine.stream_complete(">", **options).__aenter__()
    assert (refusal.value.param, toy.steps) == (param, [])


async def test_a_constraint_that_fails_ends_its_request_alone(toy):
    async with Engine() as engine, engine.stream_complete("a", max_tokens=200) as other:
        with pytest.raises(RequestError, match="Ascending failed: KeyError"):
            await engine.complete(">", n=3, constraints=Ascending(fails_at=2))
        assert (await other.result()).usage.completion_tokens == 200
        assert engine.workload_stats().kv_cache.used_bytes == 0


async def test_logits_that_are_not_numbers_never_break_a_constraint(toy):
    toy.model_logits = lambda context: babble(context) if context[0] == 97 else np.full(VOCAB_SIZE, -np.inf)
    async with Engine() as engine:
        with pytest.raises(EngineError, match="logits are not finite"):
            await engine.complete(">", regex="x+", temperature=0)
        assert (await engine.complete("a", regex="x")).text == "x"


async def test_other_requests_are_served_while_a_grammar_compiles(toy, monkeypatch):
    def slow(*arguments, **options):
        if not entered.is_set():
            entered.set()
            assert release.wait(60)
        return compile_now(*arguments, **options)

    entered, release, compile_now = threading.Event(), threading.Event(), Compiler.matcher
    monkeypatch.setattr(Compiler, "matcher", slow)
    async with Engine() as engine, anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: engine.complete(">", regex="a"))
        await until(entered.is_set)
        assert (await engine.complete("a", max_tokens=5)).usage.completion_tokens == 5
        assert (await engine.complete(">", regex="b")).text == "b"
        release.set()


@pytest.mark.parametrize("value", [Tree("elm", "Old one"), Pot(litres=3), [1, 2]])
async def test_a_type_gives_an_instance(toy, value):
    said = value.model_dump_json().encode() if isinstance(value, Pot) else msgspec.json.encode(value)
    toy.model_logits = recite(1, said)
    async with Engine() as engine:
        assert await engine.complete_as(list[int] if value == [1, 2] else type(value), ">") == value


@pytest.mark.parametrize(
    ("options", "problem", "value"),
    [({"max_tokens": 27}, "closed early", Tree("elm", "Old")), ({"stop": "one"}, "not a valid Tree", None)],
)
async def test_an_instance_that_is_not_whole_raises(toy, options, problem, value):
    toy.model_logits = recite(1, b'{"kind":"elm","name":"Old one"}')
    async with Engine() as engine:
        with pytest.raises(OutputError, match=problem) as error:
            await engine.complete_as(Tree, ">", **options)
    assert (error.value.value, error.value.result.text[:25]) == (value, '{"kind":"elm","name":"Old')


@pytest.mark.parametrize(
    ("kind", "options"), [(threading.Thread, {}), (Tree, {"n": 2}), (Tree, {"regex": "a"})]
)
async def test_a_type_that_cannot_be_served_is_refused(toy, kind, options):
    async with Engine() as engine:
        with pytest.raises(RequestError):
            await engine.complete_as(kind, ">", **options)


@pytest.mark.parametrize("constraint", [{"regex": "[0-9]{3}"}, {"grammar": "root ::= [0-9]{3}"}])
async def test_thinking_is_free_and_ends_in_time_for_the_answer(thinker, constraint):
    options = {"seed": 1, "max_tokens": 40, "logit_bias": {END_THINK: -100, THINK: -100}, **constraint}
    async with Engine(thinker, backend="cpu") as engine:
        opened = await engine.complete("Hello<think>\n", **options)
        budgeted = await engine.complete("Hello<think>\n", thinking_budget=4, **options)
        closed = await engine.complete("Hello<think></think>\n", **options)
    thought, _, answer = opened.text.rpartition("</think>")
    assert len(thought) > 20
    assert budgeted.choices[0].tokens.index(END_THINK) == 4
    assert all(re.fullmatch("[0-9]{3}", text) for text in (answer, budgeted.text[-3:], closed.text))


async def test_an_instance_leaves_out_the_thinking_that_the_model_chose(thinker):
    async with Engine(thinker, backend="cpu") as engine:
        options = {"seed": 1, "max_tokens": 400, "thinking_budget": 5, "logit_bias": {THINK: 100}}
        chosen = await engine.chat(HELLO, choice=["a"], **options)
        assert (chosen.text, chosen.usage.reasoning_tokens) == ("a", len(chosen.choices[0].tokens) - 1)
        assert chosen.reasoning
        assert await engine.chat_as(Literal["elm", "pine"], HELLO, **options) in ("elm", "pine")
