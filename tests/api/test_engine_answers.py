"""What a request's options do to its answer, on a model whose words the test chooses."""

import pytest

from shohin import Engine, RequestError
from tests.support.toy_model import CONTROL, END, recite

pytestmark = pytest.mark.anyio


async def answer(toy, said, **options):
    """The whole choice, once it is known to be the same as the streamed one."""
    toy.model_logits = recite(1, list(said))
    async with Engine() as engine:
        (choice,) = (await engine.complete(">", **options)).choices
        async with engine.stream_complete(">", **options) as stream:
            deltas = [delta async for delta in stream]
    assert "".join(delta.text for delta in deltas) == choice.text
    assert [delta.finish_reason for delta in deltas if delta.finish_reason] == [deltas[-1].finish_reason]
    return choice.text, choice.finish_reason, choice.stop_reason


@pytest.mark.parametrize(
    ("said", "options", "expected"),
    [
        ("a🦜b".encode(), {}, ("a🦜b", "stop", None)),
        ("a🦜b".encode(), {"max_tokens": 3}, ("a\ufffd", "length", None)),
        (b"a\xffb\xf0\x9f", {}, ("a\ufffdb\ufffd", "stop", None)),
        (b"sum\nResult: 4", {"stop": ["4", "\nResult:"]}, ("sum", "stop", "\nResult:")),
        (b"sum\nResu", {"stop": "\nResult:"}, ("sum\nResu", "stop", None)),
        (b"sum\nResult:", {"stop": "\nResult:", "max_tokens": 6}, ("sum\nRe", "length", None)),
        (b"abc", {"stop": "c", "max_tokens": 3}, ("ab", "stop", "c")),
        ([97, CONTROL, 98], {}, ("ab", "stop", None)),
        ([97, END, 98], {"ignore_eos": True, "max_tokens": 5}, ("ab", "length", None)),
        (b"abc", {"logit_bias": {97: -100, 122: 50}}, ("zbc", "stop", None)),
        (b"a>b", {"echo": True, "stop": ">"}, (">a", "stop", ">")),
        (b"abc", {"max_tokens": 0}, ("", "length", None)),
    ],
)
async def test_text_and_endings(toy, said, options, expected):
    assert await answer(toy, said, **options) == expected


async def test_the_end_token_counts_but_is_not_shown(toy):
    toy.model_logits = recite(1, b"ab")
    async with Engine() as engine:
        result = await engine.complete(">", logprobs=True)
    (choice,) = result.choices
    assert (choice.tokens, [entry.text for entry in choice.logprobs]) == ((97, 98), ["a", "b"])
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (1, 3)


async def test_logprobs_are_the_models_own_whatever_the_sampling(toy):
    async with Engine() as engine:
        plain = await engine.complete("a", max_tokens=1, top_logprobs=5, temperature=0)
        bent = await engine.complete(
            "a", max_tokens=1, top_logprobs=5, top_p=0.2, temperature=3, logit_bias={7: 100}
        )
    (likeliest,), (forced,) = plain.choices[0].logprobs, bent.choices[0].logprobs
    assert (forced.token, forced.top, len(forced.top)) == (7, likeliest.top, 5)
    assert forced.logprob < likeliest.logprob == likeliest.top[0].logprob


async def test_max_tokens_is_a_ceiling(toy):
    async with Engine(context_length=40, max_tokens=20) as engine:
        results = [
            await engine.complete("x" * length, max_tokens=max_tokens)
            for length, max_tokens in [(30, 64000), (39, None), (5, None), (5, 64000), (5, 3), (40, 0)]
        ]
    assert [result.usage.completion_tokens for result in results] == [10, 1, 20, 20, 3, 0]
    assert {result.choices[0].finish_reason for result in results} == {"length"}


@pytest.mark.parametrize(
    ("prompt", "count"), [("x" * 40, "40"), ([1] * 50, "50"), ("x" * 9000, "at least 1000")]
)
async def test_an_overlong_prompt_is_refused_with_both_counts(toy, prompt, count):
    async with Engine(context_length=40) as engine:
        with pytest.raises(
            RequestError, match=f"maximum context length is 40 .* has {count} tokens"
        ) as refusal:
            await engine.complete(prompt)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("prompt", "options", "param"),
    [
        ("", {}, "prompt"),
        ("\ud800", {}, "prompt"),
        ([258], {}, "prompt"),
        ([-1], {}, "prompt"),
        ([1.5], {}, "prompt"),
        (None, {}, "prompt"),
        ("a", {"logit_bias": {258: 1}}, "logit_bias"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"request_id": "mine"}, "request_id"),
    ],
)
async def test_an_invalid_request_is_refused_on_entry(toy, prompt, options, param):
    async with Engine() as engine:
        with pytest.raises(RequestError) as refusal:
            await engine.stream_complete(prompt, **options).__aenter__()
        assert (refusal.value.param, engine.healthy, toy.steps) == (param, True, [])


async def test_chat_needs_a_template(toy):
    async with Engine() as engine:
        with pytest.raises(RequestError, match="toy has no chat template"):
            await engine.chat([{"role": "user", "content": "Hello"}])


async def test_only_a_seed_repeats_an_answer(toy):
    async with Engine() as engine:
        texts = [
            (await engine.complete("a", max_tokens=30, seed=seed)).text
            for seed in (-1, -1, 2**70, None, None)
        ]
    assert texts[0] == texts[1]
    assert len(set(texts)) == 4
