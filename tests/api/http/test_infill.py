"""Filling in the middle, by `suffix` and by /infill."""

import openai
import pytest

from tests.support.model_files import TAGS, TOKENS, write_tiny_model
from tests.support.server import events_in, eventually, live_server
from tests.support.tools import SMALL

MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
PREFIX, SUFFIX, MIDDLE, FILE = range(len(TOKENS) - len(TAGS), len(TOKENS))
GAP = {"input_prefix": "a", "input_suffix": "z"}


@pytest.fixture(scope="module")
def shared_coder(tmp_path_factory):
    metadata = {"tokenizer.ggml.tokens": TOKENS[:PREFIX] + MARKERS}
    path = write_tiny_model(tmp_path_factory.mktemp("coder") / "tiny.gguf", metadata=metadata, **SMALL)
    with live_server(path, prefix_cache=False) as live:
        yield live


@pytest.fixture
def coder(shared_coder):
    shared_coder.device.steps.clear()
    return shared_coder


def prompt_of(server):
    return list(server.device.steps[0][0].tokens)


def will_say(server, text):
    eventually(
        lambda: not server.metric("running_sequences")
    )  # an answer that was left may have a step to go
    server.device.script.clear()
    server.device.script.extend([*text.encode(), FILE])


def test_a_suffix_goes_between_the_markers_and_its_text_stays_text(coder):
    will_say(coder, "b")
    [choice] = coder.complete("a", suffix="<|fim_suffix|>").choices
    assert (choice.text, choice.finish_reason) == ("b", "stop")
    assert prompt_of(coder) == [PREFIX, *b"a", SUFFIX, *b"<|fim_suffix|>", MIDDLE]


def test_other_files_come_first(coder):
    will_say(coder, "c")
    body = GAP | {"prompt": "b", "input_extra": [{"filename": "x.py", "text": "y\n"}]}
    reply = coder.http.post("/infill", json=body).json()
    prompt = [FILE, *b"x.py\ny\n", FILE, *b"untitled\n", PREFIX, *b"ab", SUFFIX, *b"z", MIDDLE]
    assert prompt_of(coder) == prompt
    assert (reply["content"], reply["tokens_evaluated"], reply["tokens_predicted"]) == ("c", len(prompt), 2)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("a\n  b\n\n  c\n d", "eos", "")),
        ({"n_predict": 1}, ("a", "limit", "")),
        ({"stop": ["b"]}, ("a\n  ", "word", "b")),
        ({"n_indent": 2}, ("a\n  b\n\n  c\n ", "limit", "")),
        ({"t_max_predict_ms": 1e-6}, ("a\n", "limit", "")),
    ],
)
def test_endings_streamed_or_not(coder, fields, expected):
    for stream in (False, True):
        will_say(coder, "a\n  b\n\n  c\n d")
        reply = coder.http.post("/infill", json=GAP | fields | {"stream": stream})
        *_, last = parts = events_in(reply.text) if stream else [reply.json()]
        assert (
            "".join(part["content"] for part in parts),
            last["stop_type"],
            last["stopping_word"],
        ) == expected
        assert [part["stop"] for part in parts].index(True) == len(parts) - 1


def test_what_cannot_be_filled_is_refused(coder, agent):
    with pytest.raises(openai.BadRequestError, match="no fill-in-the-middle tokens"):
        agent.complete(suffix="z")
    assert agent.http.post("/infill", json=GAP).json()["error"]["param"] == "input_suffix"
    with pytest.raises(openai.BadRequestError, match="must both be text"):
        coder.complete([97], suffix="z")
    with pytest.raises(openai.BadRequestError, match="echo"):
        coder.complete(suffix="z", echo=True)
