"""Which sampling reaches the device: the request's, the flags', or the model's."""

from unittest import mock

import pytest

from shohin.sampling import Profiles
from tests.support.model_files import CHATML, write_tiny_model
from tests.support.server import CHAT, COMPLETIONS, HELLO, RESPONSES, live_server

PROFILES = Profiles(
    thinking={"temperature": 0.9, "top_k": 7, "presence_penalty": 1.0, "repeat_last_n": 1},
    otherwise={"temperature": 0.5, "top_k": 7, "top_p": 0.75, "min_p": 0.5},
)
BODIES = {CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": "Hello"}, RESPONSES: {"input": "Hello"}}


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    template = CHATML + "{% if enable_thinking %}<think>{% endif %}"
    path = write_tiny_model(tmp_path_factory.mktemp("sampled") / "tiny.gguf", layers=1, template=template)
    with (
        mock.patch("shohin.models.contents.choose_profiles", return_value=PROFILES),
        live_server(path, defaults={"min_p": 0.25, "top_k": None}, max_tokens=1) as live,
    ):
        yield live


def draw_for(live, route, **fields):
    live.http.post(route, json=BODIES[route] | fields).raise_for_status()
    return live.device.steps[-1][0].draws[0]


@pytest.mark.parametrize("route", BODIES)
def test_the_request_outranks_the_flags_and_they_the_model(live, route):
    sampler = draw_for(live, route).sampler
    assert (sampler.temperature, sampler.top_k, sampler.top_p, sampler.min_p) == (0.5, 7, 0.75, 0.25)
    sampler = draw_for(live, route, temperature=1, top_k=0, top_p=None, min_p=0).sampler
    assert (sampler.temperature, sampler.top_k, sampler.top_p, sampler.min_p) == (1, 0, 0.75, 0)


def test_a_prompt_that_ends_inside_thinking_takes_the_other_profile(live):
    draw = draw_for(live, CHAT, chat_template_kwargs={"enable_thinking": True})
    assert (draw.sampler.temperature, draw.sampler.top_p) == (0.9, 1)
    assert draw.adjustments.tokens.tolist() == [live.model.tokenizer.added_tokens["<think>"].id]
    assert draw.adjustments.shifts.tolist() == [-1]


def test_a_response_reports_the_sampling_that_it_had(live):
    response = live.http.post(RESPONSES, json=BODIES[RESPONSES]).json()
    assert (response["temperature"], response["top_p"]) == (0.5, 0.75)
