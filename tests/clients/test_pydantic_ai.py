import pydantic
import pytest

from tests.support.tools import tagged

pytestmark = [pytest.mark.slow, pytest.mark.anyio]


class Verdict(pydantic.BaseModel):
    guilty: bool


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def ai():
    return pytest.importorskip("pydantic_ai")


@pytest.fixture(params=["OpenAIChatModel", "OpenAIResponsesModel"])
def model(request, ai, server):
    from pydantic_ai.models import openai
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=f"{server.url}/v1", api_key="unused")
    return getattr(openai, request.param)("any", provider=provider)


@pytest.mark.parametrize("streamed", [False, True])
async def test_an_agent_thinks_calls_and_answers(ai, server, model, streamed):
    cities = []

    async def weather(city: str) -> str:
        cities.append(city)
        server.will_say("Warm.")
        return "sunny"

    server.will_say(f"<think>Hm.</think>{tagged('weather', city='Oslo')}\n{tagged('weather', city='Rome')}")
    agent = ai.Agent(model, instructions="Be brief.", tools=[weather])
    if streamed:
        async with agent.run_stream("Weather?") as run:
            output = await run.get_output()
    else:
        output = (run := await agent.run("Weather?")).output
    assert (output, sorted(cities)) == ("Warm.", ["Oslo", "Rome"])
    assert run.all_messages()[1].parts[0].part_kind == "thinking" and "sunny" in server.seen()


@pytest.mark.parametrize("mode", ["ToolOutput", "NativeOutput"])
async def test_typed_output_from_random_weights(ai, model, mode):
    settings = {"extra_body": {"thinking_budget": 0}, "parallel_tool_calls": False}
    agent = ai.Agent(model, output_type=getattr(ai, mode)(Verdict), model_settings=settings, retries=0)
    assert isinstance((await agent.run("Well?")).output, Verdict)
