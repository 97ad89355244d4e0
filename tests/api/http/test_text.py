"""Control tokens, SentencePiece's padding and stop strings, as they show in an answer's text."""

import json
import unicodedata

import numpy as np
import pytest

from shohin.models import load_model
from tests.support import model_cases as cases
from tests.support.model_files import IM_END, IM_START, TOKENS, write_tiny_model
from tests.support.server import CHAT, HELLO, live_server
from tests.support.tools import SMALL, WEATHER

PERSON = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
WHOLE = '{"name": "Ada", "age": 36}'


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    """A server whose tokenizer is SentencePiece, with a first token."""
    golden = json.loads((cases.GOLDEN / "model_tokens.json").read_text(encoding="utf-8"))["sentencepiece"]
    keys = {"model": "llama", "tokens": golden["tokens"], "bos_token_id": 1, "eos_token_id": 2}
    keys |= {"scores": np.float32(golden["scores"]), "token_type": np.int32(golden["types"])}
    keys |= {"add_bos_token": True, "merges": None, "pre": None}
    path = write_tiny_model(
        tmp_path_factory.mktemp("padded") / "tiny.gguf",
        metadata={f"tokenizer.ggml.{name}": value for name, value in keys.items()},
        template="{% for message in messages %}[INST] {{ message.content }} [/INST]{% endfor %}",
        vocab_size=len(golden["tokens"]),
        **SMALL,
    )
    with live_server(path) as live:
        yield live


def test_only_a_completion_keeps_the_space_before_its_first_word(padded):
    said = [*padded.model.tokenizer.encode("the end"), 2]
    padded.device.script.extend(said)
    assert padded.chat().choices[0].message.content == "the end"
    padded.device.script.extend(said)
    assert padded.complete("At").choices[0].text == " the end"
    assert padded.chat(extra_body={"regex": " the"}).choices[0].message.content == " the"


@pytest.mark.parametrize(("opening", "answer"), [("assistant:", "the"), ("assistant: ", " the")])
def test_a_space_that_the_template_would_write_is_no_part_of_the_answer(tmp_path, opening, answer):
    template = "{% for each in messages %}{{ each.role }}: {{ each.content }};{% endfor %}" + opening
    with live_server(write_tiny_model(tmp_path / "tiny.gguf", template=template, **SMALL)) as live:
        live.device.script.extend([*live.model.tokenizer.encode(" the"), IM_END])
        assert live.chat().choices[0].message.content == answer


@pytest.mark.parametrize("text", ["the end", " the  end ", "a</s>b</s> c", "\nné"])
def test_detokenizing_undoes_tokenizing(padded, text):
    tokens = padded.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert padded.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": f"<s>{text}"}
    assert padded.http.post("/detokenize", json={"tokens": tokens[1:]}).json() == {"prompt": text}


def spans(choice, text):
    starts = choice.logprobs.text_offset
    return [text[start:end] for start, end in zip(starts, [*starts[1:], len(text)], strict=True)]


def test_offsets_index_the_text_whatever_the_tokenizer_adds(padded):
    prompt = "the end</s>the"
    said = [1, *padded.model.tokenizer.encode("the end")]
    padded.device.script.extend([*said, 2])
    [plain] = padded.complete(prompt, logprobs=0).choices
    assert plain.logprobs.text_offset[0] == len(prompt)
    assert spans(plain, prompt + plain.text) == ["", *plain.logprobs.tokens[1:]]

    [echoed] = padded.complete(prompt, logprobs=0, echo=True, max_tokens=0).choices
    tokens = echoed.logprobs.tokens
    starts = (1, tokens.index("</s>") + 1)
    shown = [token.removeprefix(" ") if at in starts else token for at, token in enumerate(tokens)]
    assert spans(echoed, echoed.text) == ["", *shown[1:]]


def test_offsets_follow_accents_that_the_tokenizer_composes(agent):
    prompt = unicodedata.normalize("NFD", "aéb")
    [choice] = agent.complete(prompt, logprobs=0, echo=True, max_tokens=0).choices
    assert choice.logprobs.text_offset == [0, 1, 1, 3]


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ("<|im_start|>", "a\n", "<|im_start|>"),
        ("\n<|im_start|>b", "a", "\n<|im_start|>b"),
        ("<|im_start|>c", "a\nb", None),
        ("b<|im_end|>", "a\n", "b<|im_end|>"),
        ("im_start", "a\nb", None),
    ],
)
def test_a_stop_string_may_name_a_control_token(agent, stop, text, reason):
    agent.device.script.extend([*b"a\n", IM_START, *b"b", IM_END])
    [choice] = agent.complete(stop=stop).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (text, "stop", reason)


@pytest.mark.parametrize(
    ("constraint", "said", "stop", "expected"),
    [
        ({"json_schema": PERSON}, WHOLE, ",", ('{"name": "Ada"', "length")),
        ({"json_object": True}, WHOLE, "}", (WHOLE[:-1], "length")),
        ({"json_schema": PERSON}, WHOLE, "<|im_end|>", (WHOLE, "stop")),
        ({"choice": ["red wine"]}, "red wine", " ", ("red", "length")),
        ({"regex": "[a-z ]+"}, "red wine", " ", ("red", "stop")),
    ],
)
def test_a_stop_string_that_breaks_a_constraint_gives_length(agent, constraint, said, stop, expected):
    agent.will_say(said)
    [choice] = agent.complete(stop=stop, extra_body=constraint).choices
    assert (choice.text, choice.finish_reason) == expected


@pytest.mark.parametrize(("regex", "reason"), [("hel|hello", "stop"), ("hello", "length")])
def test_a_stop_string_may_begin_inside_a_token(agent, regex, reason):
    agent.device.script.append(TOKENS.index("hello"))
    [choice] = agent.complete(stop="lo", extra_body={"regex": regex}).choices
    assert (choice.text, choice.finish_reason) == ("hel", reason)


def test_a_response_that_a_stop_string_breaks_is_incomplete(agent):
    agent.will_say(WHOLE)
    fields = {"stop": ",", "json_schema": PERSON}
    assert agent.client.responses.create(model="any", input="Hi", extra_body=fields).status == "incomplete"


@pytest.mark.parametrize("name", ["<|file_sep|>", "<|fim_pad|>"])
def test_what_follows_a_filled_in_middle_ends_an_answer(tmp_path, name):
    metadata = {"tokenizer.ggml.tokens": [*TOKENS[:-1], name]}
    model = load_model(write_tiny_model(tmp_path / "tiny.gguf", metadata=metadata, **SMALL))
    assert len(TOKENS) - 1 in model.stop_tokens


def test_the_first_token_can_be_left_out(padded):
    first, *rest = padded.http.post("/tokenize", json={"prompt": "the"}).json()["tokens"]
    bare = padded.http.post("/tokenize", json={"prompt": "the", "add_special_tokens": False})
    assert (first, rest) == (1, bare.json()["tokens"])
    about = padded.http.get("/tokenizer_info").json()
    assert (about["bos_token"], about["eos_token"], about["pad_token"]) == ("<s>", "</s>", None)
    assert "[INST]" in about["chat_template"]


def test_messages_are_tokenized_as_a_chat_would_be(agent):
    body = {"messages": HELLO, "tools": [WEATHER], "reasoning_effort": "none", "max_tokens": 1}
    tokens = agent.http.post("/tokenize", json=body | {"add_special_tokens": False}).json()["tokens"]
    agent.http.post(CHAT, json=body)
    assert [token for step in agent.device.steps for token in step[0].tokens] == tokens
    for unclear in ({}, body | {"prompt": "a"}):
        assert agent.http.post("/tokenize", json=unclear).status_code == 400


def test_log_probabilities_are_the_same_in_slices(agent, monkeypatch):
    def replies():
        fields = {"max_tokens": 5, "n": 2, "seed": 1}
        completion = agent.complete(["héllo", "🌱 x"], echo=True, logprobs=2, **fields)
        return completion.choices, agent.chat(logprobs=True, top_logprobs=2, **fields).choices

    whole = replies()
    monkeypatch.setattr("shohin.api.http.choices._SLICE", 8)
    monkeypatch.setattr("shohin.api.http.exchange._PIECE_BYTES", 100)
    assert replies() == whole and len(whole[0][0].logprobs.tokens) > 6
