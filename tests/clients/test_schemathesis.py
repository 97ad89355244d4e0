import pytest
from hypothesis import HealthCheck, given, settings

from tests.support.server import CHAT, COMPLETIONS, HELLO, RESPONSES, live_server
from tests.support.tools import WEATHER

pytestmark = pytest.mark.slow

# Random prompts and tools are nearly all refused, which would leave the code behind them untried.
SOUND = {
    CHAT: {"messages": HELLO, "tools": [WEATHER]},
    COMPLETIONS: {"prompt": "a"},
    RESPONSES: {"input": "a", "tools": [{"type": "function", **WEATHER["function"]}]},
}


@pytest.mark.parametrize("mode", ["positive", "negative"])
def test_no_request_made_from_the_description_is_a_server_error(model_path, mode):
    schemathesis = pytest.importorskip("schemathesis")
    statuses = set()
    with live_server(model_path, max_tokens=3) as server:
        schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())

        def try_out(operation):
            @settings(max_examples=30, suppress_health_check=list(HealthCheck))
            @given(operation.as_strategy(generation_mode=schemathesis.GenerationMode(mode)))
            def check(case):
                replies = [case.call(base_url=server.url)]
                if operation.path in SOUND and isinstance(case.body, dict):
                    bodies = (SOUND[operation.path] | {name: value} for name, value in case.body.items())
                    replies += [server.http.post(operation.path, json=body) for body in bodies]
                statuses.update(reply.status_code for reply in replies)
                assert max(statuses) < 500

            check()

        for result in schema.get_all_operations():
            if mode == "positive" or result.ok().method == "post":  # the rest take no input to get wrong
                try_out(result.ok())
        assert {200, 400} <= statuses and server.http.get("/health").is_success
