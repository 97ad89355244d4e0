"""Fields that were meant for other servers."""

import json

import pytest

from tests.support.server import CHAT, COMPLETIONS, HELLO, RESPONSES


def test_unknown_fields_are_named_in_each_reply_and_once_in_the_log(start, caplog):
    server = start()
    odd = {"temprature": 0, "num_ctx": 9, "a\r\nb: é": 1, "user": "ada", "mirostat": 0, "max_tokens": 1}
    for path, body in (
        (CHAT, {"messages": HELLO, "stream": True}),
        (COMPLETIONS, {"prompt": "a"}),
        (RESPONSES, {"input": "a"}),
    ):
        reply = server.http.post(path, json=body | odd)
        assert reply.status_code == 200
        assert reply.headers["x-shohin-ignored"] == "temprature, num_ctx, a%0D%0Ab:%20%C3%A9"
    assert caplog.text.count("num_ctx") == caplog.text.count("did you mean 'temperature'") == 1


def test_a_flood_of_names_fills_neither_the_header_nor_the_log(start, caplog, monkeypatch):
    monkeypatch.setattr("shohin.api.http.foreign._MOST_LOGGED", 20)
    server = start()
    for batch in "ab":
        flood = {f"{batch}{number}" + "é" * 99: 1 for number in range(99)}
        reply = server.http.post(COMPLETIONS, json={"prompt": "a", "max_tokens": 1, **flood})
        assert len(reply.headers["x-shohin-ignored"]) < 1100
    assert caplog.text.count("ignoring") == 20


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 9}, {"repetition_penalty": 9}),
        ({"repeat_penalty": 9, "repetition_penalty": 9}, {"repetition_penalty": 9}),
        ({"guided_regex": "[0-9]{3}"}, {"regex": "[0-9]{3}"}),
        ({"guided_choice": ["yes"]}, {"choice": ["yes"]}),
        ({"guided_grammar": 'root ::= "no"'}, {"choice": ["no"]}),
        ({"guided_json": '{"const": 7}'}, {"json_schema": {"const": 7}}),
        ({"structured_outputs": {"json": {"const": 7}, "regex": None}}, {"json_schema": {"const": 7}}),
        ({"structured_outputs": {"choice": ["yes"]}}, {"choice": ["yes"]}),
        ({"max_tokens": None, "n_predict": 2}, {"max_tokens": 2}),
    ],
    ids=str,
)
def test_other_names_mean_what_ours_do(agent, theirs, ours):
    def answer(fields):
        reply = agent.http.post(
            COMPLETIONS, json={"prompt": "a", "temperature": 0, "max_tokens": 30} | fields
        )
        assert "x-shohin-ignored" not in reply.headers
        return reply.json()["choices"][0]["text"]

    assert answer(theirs) == answer(ours) != answer({})


@pytest.mark.parametrize(
    "off",
    [
        {"thinking_budget_tokens": 0},
        {"enable_thinking": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"effort": "none"}},
    ],
    ids=str,
)
def test_other_switches_end_thinking(agent, off):
    eager = {
        "max_tokens": 4,
        "logit_bias": {ord("a"): 100},
        "chat_template_kwargs": {"enable_thinking": True},
    }
    assert agent.chat(extra_body=eager).choices[0].message.content == ""
    assert agent.chat(extra_body=eager | off).choices[0].message.content == "aaa"


def test_a_body_of_countless_parts_is_refused(agent):
    members = [{"name": f"f{number}"} for number in range(129)]
    for body, cause in (
        (dict.fromkeys(map(str, range(1000)), 1), "1,000 fields"),
        ({"metadata": {"a": [{}] * 100_000}}, "100,000 objects"),
        ({"metadata": dict.fromkeys(range(160_000), 0)}, "160,000 keys"),
        ({"metadata": [0] * 1_000_001}, "1,000,000 values"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": members}]}, "more than 128"),
    ):
        assert cause in agent.http.post(RESPONSES, json={"input": "a", **body}).json()["error"]["message"]


def test_punctuation_in_text_is_not_counted(agent):
    text = '\\"' + "[{" * 60_000 + '"\\'
    fields = {"prompt": "a", "max_tokens": 0, "metadata": {"a": text, "b": text}}
    assert agent.http.post(COMPLETIONS, json=fields).status_code == 200


def test_names_that_disagree_are_refused(agent):
    reply = agent.http.post(COMPLETIONS, json={"prompt": "a", "repetition_penalty": 1, "repeat_penalty": 2})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "repeat_penalty")


def test_minus_one_sets_no_limit_and_no_seed(server):
    def answer():
        fields = {"ignore_eos": True, "max_tokens": -1, "seed": -1, "temperature": 5}
        return server.complete([97] * 240, extra_body=fields)

    first = answer()
    assert first.usage.completion_tokens == 16 and first.choices[0].text != answer().choices[0].text


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        ("a\ud83c", "a\ufffd"),
        ("\udf31\ud83c🌱\ud83cA", "\ufffd\ufffd🌱\ufffdA"),
        ("\\ud83c \\\ud83c", "\\ud83c \\\ufffd"),
    ],
    ids=ascii,
)
def test_half_an_emoji_is_a_replacement_character(agent, sent, read):
    reply = agent.http.post(COMPLETIONS, content=json.dumps({"prompt": sent, "max_tokens": 0, "echo": True}))
    assert reply.json()["choices"][0]["text"] == read
