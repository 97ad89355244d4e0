"""Responses that later requests refer to."""

import openai
import pytest

from tests.support.server import RESPONSES
from tests.support.tools import WEATHER, tagged

TOOLS = [{"type": "function", **WEATHER["function"]}]


def ask(server, said="Yes.", **fields):
    server.device.steps.clear()
    server.will_say(said)
    return server.client.responses.create(model="any", **fields)


def test_ids_and_references_give_the_prompt_that_the_whole_conversation_does(agent):
    question = {"role": "user", "content": "Rain?"}
    said = f"<think>Hm.</think>Looking.\n{tagged('weather', city='Oslo')}"
    *_, last = ask(agent, said, input=[question], instructions="Only this once.", tools=TOOLS, stream=True)
    first = last.response
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "wet"}
    second = ask(agent, input=[result], previous_response_id=first.id)
    more = {"role": "user", "content": "Sure?"}

    ask(agent, input=[question, *first.output, result, *second.output, more])
    whole = agent.seen()
    assert "Hm." in whole and "Oslo" in whole and "wet" in whole
    assert ask(agent, input="Sure?", previous_response_id=second.id).previous_response_id == second.id
    assert agent.seen() == whole
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    ask(agent, input=[question, *references, result, {"id": second.output[0].id}, more])
    assert agent.seen() == whole


def test_a_response_can_be_fetched_until_it_is_deleted(agent):
    response = ask(agent, input="Hi")
    assert agent.client.responses.retrieve(response.id) == response
    for wrong in ("1", "-1", "x"):
        with pytest.raises(openai.NotFoundError, match="no item has the id"):
            ask(agent, input=[{"id": response.output[0].id[:-1] + wrong}])
    agent.client.responses.delete(response.id)
    with pytest.raises(openai.NotFoundError, match="deleted"):
        agent.client.responses.retrieve(response.id)
    with pytest.raises(openai.NotFoundError, match="store false"):
        agent.client.responses.retrieve(ask(agent, input="Hi", store=False).id)
    with pytest.raises(openai.BadRequestError, match="restart"):
        ask(agent, input="Hi", previous_response_id="resp_elsewhere_1")


def test_the_least_recently_used_is_evicted_and_its_id_says_so(start):
    server = start(max_stored_bytes=5000)
    kept, evicted = ask(server, input="a"), ask(server, input="b")
    server.client.responses.retrieve(kept.id)
    ask(server, input="c")
    ask(server, input="d", metadata={"too big to be stored": "x" * 5000})
    with pytest.raises(openai.BadRequestError, match="evicted") as caught:
        ask(server, input="Hi", previous_response_id=evicted.id)
    assert (caught.value.code, caught.value.param) == ("previous_response_not_found", "previous_response_id")
    with pytest.raises(openai.NotFoundError, match="evicted"):
        ask(server, input=[{"id": evicted.output[0].id}])
    flood = server.http.post(RESPONSES, json={"input": [{"id": kept.output[0].id}] * 99})
    assert "too many times" in flood.json()["error"]["message"]


def test_a_store_of_no_size_says_that_it_keeps_nothing(start):
    assert ask(start(max_stored_bytes=0), input="a").store is False
