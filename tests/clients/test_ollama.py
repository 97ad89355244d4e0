"""Ollama's own Python client, and LangChain's over it."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pydantic
import pytest

from tests.support.encoders import TEXTS, expected, write_encoder
from tests.support.photos import swatch
from tests.support.server import HELLO, live_server
from tests.support.tools import tagged
from tests.support.vision_files import write_seeing_model

pytestmark = pytest.mark.slow


class Verdict(pydantic.BaseModel):
    """A verdict."""

    guilty: bool


def weather(city: str) -> str:
    """The weather in a city.

    Args:
        city: Its name.
    """
    return f"sunny in {city}"


@pytest.fixture
def ollama():
    return pytest.importorskip("ollama")


@pytest.fixture
def client(ollama, server):
    with ollama.Client(server.url) as opened:
        yield opened


@pytest.fixture
def langchain(server):
    chat_model = pytest.importorskip("langchain_ollama").ChatOllama
    return lambda **fields: chat_model(model="m", base_url=server.url, validate_model_on_init=True, **fields)


def test_a_tool_loop_with_thinking(server, client):
    server.will_say(f"Hm.</think>{tagged('weather', city='Oslo')}")
    asked = client.chat("m:latest", HELLO, tools=[weather], think=True).message
    [call] = asked.tool_calls
    assert (asked.thinking, asked.content, call.function.arguments) == ("Hm.", "", {"city": "Oslo"})
    server.will_say("Warm\u2028air.")
    result = {"role": "tool", "tool_name": "weather", "content": weather(**call.function.arguments)}
    parts = list(client.chat("m", [*HELLO, asked, result], tools=[weather], stream=True))
    assert (
        "".join(part.message.content for part in parts) == "Warm\u2028air."
        and "sunny in Oslo" in server.seen()
    )
    assert (parts[-1].done_reason, parts[-1].eval_count) == ("stop", 12)


def test_generating_with_a_format_options_and_a_context(ollama, client):
    options = ollama.Options(seed=1, temperature=1, num_ctx=4096, repeat_penalty=1.1, num_predict=40)
    first = client.generate("m", "Well?", format=Verdict.model_json_schema(), think=False, options=options)
    assert Verdict.model_validate_json(first.response)
    fresh, later = (
        client.generate("m", "Why?", context=context, options=options, logprobs=True)
        for context in (None, first.context)
    )
    assert later.prompt_eval_count > fresh.prompt_eval_count + len(first.response)
    assert later.logprobs and all(each.logprob < 0 for each in later.logprobs)


def test_listing_showing_keeping_and_failing(ollama, client, server):
    [listed], shown = client.list().models, client.show("m")
    assert (listed.model, listed.size, listed.details) == (
        "m:latest",
        server.model.weight_bytes,
        shown.details,
    )
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo[f"{shown.details.family}.context_length"] == server.model.context_length
    assert [step.status for step in client.pull("m", stream=True)] == ["success"]
    assert client.generate("m", keep_alive="10m").done_reason == "load"
    [running] = client.ps().models
    assert timedelta(minutes=9) < running.expires_at - datetime.now(UTC) <= timedelta(minutes=10)
    with pytest.raises(ollama.ResponseError, match="top_p") as refusal:
        list(client.chat("m", HELLO, options={"top_p": 2}, stream=True))
    assert refusal.value.status_code == 400
    assert client.chat("m", keep_alive=0).done_reason == "unload" and not client.ps().models


def test_both_clients_embed(ollama, model_path, tmp_path):
    embeddings = pytest.importorskip("langchain_ollama").OllamaEmbeddings
    with live_server(model_path, extra_model=[str(write_encoder("bert", tmp_path))]) as server:
        vectors = embeddings(model="bert", base_url=server.url, validate_model_on_init=True).embed_documents(
            TEXTS
        )
        np.testing.assert_allclose(vectors, expected()["bert"], atol=2e-5)
        with ollama.Client(server.url) as client:
            np.testing.assert_allclose(client.embeddings("bert", TEXTS[0]).embedding, vectors[0], atol=2e-5)


def test_langchains_streamed_tool_loop(server, langchain):
    from langchain_core.tools import tool

    server.will_say(f"Hm.</think>{tagged('weather', city='Oslo')}\n{tagged('weather', city='Rome')}")
    agent = langchain(reasoning=True, keep_alive="1h", num_ctx=2048).bind_tools([weather])
    first, *rest = agent.stream("Weather?")
    asked = sum(rest, first)
    assert [call["args"] for call in asked.tool_calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    assert not asked.text and asked.additional_kwargs["reasoning_content"] == "Hm."
    server.will_say("</think>Warm.")
    answer = agent.invoke(["Weather?", asked, *(tool(weather).invoke(call) for call in asked.tool_calls)])
    assert (answer.text, answer.usage_metadata["output_tokens"]) == ("Warm.", 7)
    assert "sunny in Rome" in server.seen()


def test_langchains_structured_output_from_random_weights(langchain):
    assert isinstance(langchain(reasoning=False).with_structured_output(Verdict).invoke("Well?"), Verdict)


def test_pictures_as_paths_and_bytes(ollama, tmp_path):
    (path := tmp_path / "red.png").write_bytes(swatch())
    with live_server(write_seeing_model(tmp_path)) as server, ollama.Client(server.url) as client:
        options = {"num_predict": 1}
        plain = client.generate("any", "Hello", options=options)
        once = client.generate("any", "Hello", images=[swatch()], options=options)
        twice = client.chat("any", [HELLO[0] | {"images": [path, str(path)]}], options=options)
    tokens = [each.prompt_eval_count - plain.prompt_eval_count for each in (once, twice)]
    assert tokens == [66, 132]
