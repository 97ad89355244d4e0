import pydantic
import pytest

from tests.support.tools import tagged

pytestmark = pytest.mark.slow


class Verdict(pydantic.BaseModel):
    """A verdict."""

    guilty: bool


def weather(city: str) -> str:
    """The weather in a city."""
    return f"sunny in {city}"


@pytest.fixture(params=[False, True], ids=["chat", "responses"])
def model(request, server):
    chat_model = pytest.importorskip("langchain_openai").ChatOpenAI
    where = {"base_url": f"{server.url}/v1", "api_key": "unused", "max_retries": 0}
    return chat_model(model="any", **where, stream_usage=True, use_responses_api=request.param)


def test_a_streamed_tool_loop(server, model):
    from langchain_core.tools import tool

    server.will_say(f"<think>Hm.</think>{tagged('weather', city='Oslo')}\n{tagged('weather', city='Rome')}")
    agent = model.bind_tools([weather])
    first, *rest = agent.stream("Weather?")
    asked = sum(rest, first)
    assert [call["args"] for call in asked.tool_calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    assert not asked.text and asked.usage_metadata["output_token_details"]["reasoning"] == 5
    server.will_say("Warm.")
    results = [tool(weather).invoke(call) for call in asked.tool_calls]
    assert agent.invoke(["Weather?", asked, *results]).text == "Warm."
    assert "sunny in Rome" in server.seen()


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output_from_random_weights(model, method):
    model.extra_body = {"thinking_budget": 0}
    assert isinstance(model.with_structured_output(Verdict, method=method).invoke("Well?"), Verdict)
