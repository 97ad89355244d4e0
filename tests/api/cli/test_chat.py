"""`shohin chat`, with its lines piped in."""

import json
import re

import pytest

ZZ = ("assistant", "zz")


@pytest.fixture
def chat(shohin, tiny_model, saying, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def chat(*lines, flags=()):
        typed = "".join(f"{line}\r\n" for line in lines).encode("utf-8-sig")
        return shohin("chat", tiny_model, "--backend", "reference", *saying("z"), *flags, stdin=typed)

    return chat


def test_it_remembers_clears_and_outlives_a_refusal(chat, conversations):
    lines = "one", "", "long " * 200, "two", "/CLEAR", "three", "/bye", "four"
    status, out, err = chat(*lines, flags=["-c", 200])
    assert (status, out) == (1, "zz\n\n" * 3)
    assert "maximum context length" in err and err.endswith("shohin: error: 1 of the lines failed\n")
    assert "dropped" not in err
    assert conversations[2:] == [[("user", "one"), ZZ, ("user", "two")], [("user", "three")]]


def test_a_wrong_command_never_reaches_the_model(chat, conversations):
    complaints = {
        "/hlep": "did you mean '/help'",
        " /usr/bin/env is what?": "/help lists them",
        "/retry": "nothing to answer again",
        "/clear all": "takes nothing",
        "/set temprature 1": "did you mean 'temperature'",
        "/set top_p 2": "top_p: expected float <= 1",
        "/set parameter num_ctx 9": "start with --context-length",
        "/save": "/save FILE",
        "/save no/where": "cannot write",
        "/load mistral": "shohin chat MODEL",
    }
    status, out, err = chat(*complaints, "/?")
    assert (status, out, conversations) == (1, "", [])
    for line, complaint in zip(re.findall("^error: .*", err, re.MULTILINE), complaints.values(), strict=True):
        assert complaint in line
    assert "/system TEXT" in err


def test_quotes_hold_several_lines(chat, conversations):
    code = ["def f():", '    """A', '    docstring."""', "", "/bye"]
    lines = '/system """Be', 'brief."""', '"""', *code, '"""', '/system ""', '"""/etc?"""', '"""a""" is?'
    assert chat(*lines)[0] == 0
    assert conversations[0] == [("system", "Be\nbrief."), ("user", "\n".join(code))]
    assert conversations[2] == [("user", "\n".join(code)), ZZ, ("user", "/etc?"), ZZ, ("user", '"""a""" is?')]
    status, _, err = chat('"""', "and so")
    assert status == 1 and "stdin ends before" in err


def test_retry_replaces_the_answer_under_new_settings(chat, conversations):
    lines = "one", "/set parameter num_predict 3", "/set verbose", "/retry", "/set regex (", "two"
    _, out, err = chat(*lines, "/set regex default", "/retry")
    assert out.split() == ["zz", "zzz", "zzz"] and err.count("Answer: 3 tokens") == 2
    assert conversations[-1] == [("user", "one"), ("assistant", "zzz"), ("user", "two")]


def test_a_full_context_drops_the_oldest_turns(chat, conversations, tmp_path):
    questions = [f"question {number}" for number in range(12)]
    status, out, err = chat(*questions, "/save all", flags=["-c", 200, "--system", "S"])
    assert (status, out) == (0, "zz\n\n" * 12)
    system, *kept = conversations[-1]
    whole = [message for question in questions for message in (("user", question), ZZ)][:-1]
    assert system == ("system", "S") and 3 <= len(kept) < len(whole) and kept == whole[-len(kept) :]
    told = [int(count or 1) for count in re.findall(r"is full, so the (?:(\d+) )?oldest", err)]
    assert sum(told) == 11 - len(kept) // 2 and min(told) > 1
    assert len(json.loads((tmp_path / "all.json").read_text())["messages"]) == 24


def test_a_saved_chat_goes_on_and_replaces_no_other(chat, conversations, tmp_path):
    lines = "/set max_tokens 1", "é", "/save 'a b'", "two", "/save", "/clear", "/save a b.json"
    status, _, err = chat(*lines, flags=["--system", "S"])
    assert status == 1 and "is not this conversation's" in err
    saved = tmp_path / "a b.json"
    saved.write_bytes(saved.read_text(encoding="utf-8").replace("\n", "\r\n").encode("utf-8-sig"))
    assert chat("/load a b", "three")[:2] == (0, "z\n\n")
    assert [text for _, text in conversations[-1]] == ["S", "é", "z", "two", "z", "three"]


def test_a_file_that_cannot_be_loaded_changes_nothing(chat, conversations, tmp_path):
    good = {"format": "shohin-chat", "version": 1, "model": "m", "settings": {}, "messages": []}
    files = {
        "not valid JSON": "{",
        "not a conversation": "[]",
        "version 2": json.dumps(good | {"version": 2}),
        "messages[0].role": json.dumps(good | {"messages": [{"role": "x", "content": ""}]}),
        "top_p": json.dumps(good | {"settings": {"system": "S", "top_p": 2}}),
    }
    for number, text in enumerate(files.values()):
        (tmp_path / f"{number}.json").write_text(text)
    _, _, err = chat("one", *(f"/load {number}" for number in range(len(files))), "two")
    assert [complaint for complaint in files if complaint not in err] == []
    assert conversations[-1] == [("user", "one"), ZZ, ("user", "two")]
