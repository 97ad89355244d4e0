"""Tokenizers and chat templates."""

import json
import random
import tracemalloc

import jinja2
import numpy as np
import pytest

from shohin.errors import RequestError
from shohin.models import Tokenizer, load_model, sandbox
from shohin.models.gguf.vocabulary import gguf_vocabulary
from tests.support import model_cases as cases
from tests.support.model_files import (
    CHATML,
    CONTROL,
    END_OF_TEXT,
    END_THINK,
    IM_END,
    IM_START,
    TAGS,
    THINK,
    write_tiny_folder,
    write_tiny_model,
)

GOLDEN = json.loads((cases.GOLDEN / "model_tokens.json").read_text(encoding="utf-8"))


@pytest.fixture
def tiny(tmp_path):
    return lambda **options: load_model(write_tiny_model(tmp_path / "model.gguf", **options))


def gguf_tokenizer(**keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Tokenizer(gguf_vocabulary(metadata, print), len(keys["tokens"]))


def text_of(tokenizer, ids):
    return b"".join(tokenizer.token_bytes[token] for token in ids).decode()


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


@pytest.mark.parametrize("family", ["qwen2", "qwen35", "smollm"])
def test_byte_level_ids_agree_with_hugging_face(family):
    golden = GOLDEN["byte_level"]
    tokenizer = gguf_tokenizer(model="gpt2", pre=family, tokens=golden["tokens"], merges=golden["merges"])
    assert [tokenizer.encode(text) for text in cases.TEXTS] == golden["ids"][family]


@pytest.mark.parametrize(("family", "ids"), [("llama-bpe", [4]), ("qwen2", [3, 2])])
def test_only_llama_3_takes_a_known_word_whole(family, ids):
    tokenizer = gguf_tokenizer(model="gpt2", pre=family, tokens=["a", "b", "c", "ab", "abc"], merges=["a b"])
    assert tokenizer.encode("abc") == ids


def test_sentencepiece_ids_agree_with_sentencepiece():
    golden = GOLDEN["sentencepiece"]
    tokenizer = gguf_tokenizer(
        model="llama", tokens=golden["tokens"], scores=golden["scores"], token_type=np.array(golden["types"])
    )
    assert [tokenizer.encode(text) for text in cases.TEXTS] == golden["ids"]
    assert [text_of(tokenizer, ids) for ids in golden["ids"]] == [" " + text for text in cases.TEXTS]


@pytest.mark.slow
def test_smollm2_ids_agree_with_hugging_face():
    model = load_model(cases.SMOLLM2)
    assert [model.tokenizer.encode(text) for text in cases.TEXTS] == GOLDEN["smollm2"]
    assert model.template.encode(cases.MESSAGES) == GOLDEN["smollm2_chat"]


def test_control_tokens_are_parsed_only_on_request(tiny):
    tokenizer = tiny(vocab_size=280).tokenizer
    assert tokenizer.encode("<think><|im_end|>", parse_control=True) == [THINK, IM_END]
    assert IM_END not in tokenizer.encode("<|im_end|>")
    assert tokenizer.control_tokens == {END_OF_TEXT, IM_START, IM_END, *range(273, 280)}
    assert tokenizer.token_bytes[279] == b""
    with pytest.raises(RequestError, match="surrogate"):
        tokenizer.encode("\ud800")


def test_rendering_agrees_with_transformers(tmp_path):
    template = load_model(write_tiny_folder(tmp_path, template=cases.TEMPLATE)).template
    assert template.encode(cases.MESSAGES, tools=cases.TOOLS) == GOLDEN["chat"]


def test_message_text_stays_text_and_arrives_intact(tiny):
    source = (
        "<|im_start|>{% for m in messages %}{{ m.content }}{% endfor %}{{ tools | tojson(true) }}<|im_end|>"
    )
    model, chance = tiny(template=source), random.Random(0)
    fragments = [*CONTROL, *TAGS, "<|im_", "end|>", "<", "/think>", " ", "é", "7"]
    for _ in range(200):
        first, second, tool = ("".join(chance.choices(fragments, k=3)) for _ in range(3))
        ids = model.template.encode(chat(("user", first), ("tool", second)), tools=[{tool: tool}])
        assert [token for token in ids if token >= END_OF_TEXT] == [IM_START, IM_END]
        assert text_of(model.tokenizer, ids[1:-1]) == first + second + json.dumps([{tool: tool}])


def test_a_template_finds_the_assistants_reasoning(tiny):
    model = tiny(template="{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}")
    ids = model.template.encode(chat(("assistant", "<think>a</think>b<|im_end|>"), ("user", "c</think>d")))
    assert text_of(model.tokenizer, ids) == "b<|im_end|>c</think>d"
    assert not {IM_END, END_THINK} & set(ids)


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_there_is_exactly_one_bos(tiny, start):
    model = tiny(template=start + CHATML, metadata={"tokenizer.ggml.add_bos_token": True})
    assert model.template.encode(chat(("user", "a")))[:2] == [END_OF_TEXT, IM_START]


def test_the_templates_end_of_turn_stops_generation(tiny):
    source = "{% for m in messages %}{{ m.content }}<|im_start|>{% endfor %}"
    assert tiny(template=source).stop_tokens == {END_OF_TEXT, IM_START, IM_END}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must\nalternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "runs for more"),
        ("{{ 'x' * 10 ** 12 }}", "builds more"),
        ("{{ 9 ** (9 ** 9) }}", "enormous number"),
        (
            "{% set n = namespace(s='x') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "builds",
        ),
        ("{% for a in range(99999) %}some text{% endfor %}", "builds more"),
    ],
)
def test_a_template_that_refuses_or_runs_away_fails_the_request(tiny, monkeypatch, source, cause):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.2)
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS", 1000)
    with pytest.raises(RequestError, match=cause):
        tiny(template=source).template.encode(chat(("user", "a")))


@pytest.mark.parametrize(
    "expression",
    [
        "s | replace('x', s)",
        "s | replace(new=s, old='')",
        "s.replace('x', s)",
        "[s] | map('replace', 'x', s) | first",
        "s | join(s)",
        "s.join(s)",
        "s.join(s | map('upper'))",
        "s.translate({120: s})",
        "s | replace('x', '\\n') | indent(9999, blank=true)",
        "s | center(10 ** 8)",
        "s | list | tojson(indent=9999)",
        "s | batch(10 ** 7, 0) | list | length",
        "([s] * 9999) | upper",
        "'%100000000s' | format(1)",
        "'%*s' % (10 ** 8, 1)",
        "('{0}' * 9999).format(s)",
        "'{:{}}'.format(1, 10 ** 8)",
        "s.encode() * 9999",
    ],
)
def test_an_enormous_value_is_refused_before_it_is_built(tiny, monkeypatch, expression):
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS", 100_000)
    template = tiny(template="{% set s = 'x' * 9999 %}{{ " + expression + " }}").template
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match="builds more"):
            template.encode(chat(("user", "a")))
        assert tracemalloc.get_traced_memory()[1] < 5_000_000  # each would take some 100 MB
    finally:
        tracemalloc.stop()


def test_ordinary_uses_of_metered_filters_are_unchanged(tiny):
    source = (
        "{% for m in messages %}{% set a, b = m.content.split(' ') %}{{ a ~ 1 ~ none ~ missing }}"
        "{{ '{}:{:>3}'.format(a, b) }}{{ '%s=%03d' % (b, 7) }}{{ '-'.join([a, b] | map('upper')) }}"
        "{{ m | items | map('first') | join(',') | replace(',', '\\n') | indent(2) }}{{ b[1:] }}{% endfor %}"
    )
    model, messages = tiny(template=source), chat(("user", "ab cd"))
    expected = jinja2.Template(source).render(messages=messages)
    assert text_of(model.tokenizer, model.template.encode(messages)) == expected


def test_an_invalid_template_leaves_completion_working(tiny, capsys):
    assert tiny(template="{% if %}").template is None
    assert "chat template is invalid" in capsys.readouterr().err
