"""From settings to the models that a server offers."""

import tomllib

import pytest

from shohin import SettingsError
from shohin.api.catalog.lineup import Lineup
from shohin.api.cli.config import KINDS, resolve
from shohin.api.spellings import fields_of


def offers_in(text):
    return Lineup.parse(tomllib.loads(text)).offers


def test_each_model_inherits_what_is_not_about_the_firsts_files():
    first, extra, small, image = offers_in("""
        model = "a.gguf"
        extra_model = ["b.gguf", "a.gguf", "b.gguf"]
        image_model = "pack"
        draft = "draft.gguf"
        context_length = 64
        max_tokens = 9
        temperature = 0.5
        steps = 2
        [models.small]
        model = "c.gguf"
        Aliases = "mini"
        Max-Tokens = 5
        temperature = 0
    """)
    settings = [(each.settings["model"], each.settings.get("draft")) for each in (first, extra, small, image)]
    assert settings == [("a.gguf", "draft.gguf"), ("b.gguf", None), ("c.gguf", None), ("pack", None)]
    assert [each.settings["context_length"] for each in (first, extra)] == [64, None]
    assert [each.settings["max_tokens"] for each in (first, extra, small)] == [9, 9, 5]
    assert [each.defaults["temperature"] for each in (first, extra, small)] == [0.5, 0.5, 0]
    assert (small.names, small.defaults["max_tokens"], image.defaults["steps"]) == (
        ("small", "mini"),
        None,
        2,
    )


def test_a_row_for_a_model_that_is_named_at_the_top_is_that_model():
    offers = offers_in("""
        model = "a.gguf"
        extra_model = ["b"]
        image_model = "pack"
        models.painter = { model = "pack", aliases = ["dall-e-3"], width = 64 }
        models.b = { model = "b.gguf" }
        models.main = { model = "a.gguf" }
    """)
    assert [(each.names, each.settings["model"]) for each in offers] == [
        (("main",), "a.gguf"),
        (("b",), "b.gguf"),
        (("painter", "dall-e-3"), "pack"),
    ]
    assert offers[2].is_image and offers[2].defaults["width"] == 64


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("kv_precision = 'Q8'", "q8"),
        ("kv_precision = 'FP16'", "fp16"),
        ("pooling = ' Mean'", "mean"),
        ("prefix_cache = 'Off'", False),
        ("prefix_cache = 0", False),
        ("max_tokens = '064'", 64),
        ("temperature = '.5'", 0.5),
        ("stop = 'END'", ("END",)),
        ("""stop = '["a", "b"]'""", ("a", "b")),
        ("""logit_bias = '{"5": -1}'""", {5: -1}),
        ("resident = 'no'", False),
        ("width = '64'", 64),
    ],
)
def test_a_value_in_a_row_means_what_it_does_at_the_top(line, meaning):
    [key] = top = tomllib.loads(line)
    kind = [kind for kind in KINDS if key in kind.__struct_fields__][-1]
    assert getattr(resolve(kind, fields_of(kind), {}, top), key) == meaning
    is_image = key in ("resident", "width")
    offer = offers_in(f"{'image_model' if is_image else 'model'} = 'a'\n[models.a]\n{line}")[-1]
    assert (offer.defaults | offer.settings)[key] == meaning


def test_a_table_alone_takes_the_place_of_the_default_model():
    assert [each.settings["model"] for each in offers_in('[models."bonsai:8b"]')] == ["bonsai:8b"]
    assert [each.settings["model"] for each in offers_in('extra_model = ["b"]')] == [None, "b"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("models.a.temprature = 1", "models.a: unknown setting 'temprature'; did you mean 'temperature'"),
        ("models.a.port = 1", "models.a: unknown setting 'port'"),
        ("models.a.threads = 1", "models.a: threads is for all models"),
        ("models.a.top_p = 2", "models.a: top_p: expected float <= 1"),
        ("models.a.kv_memory = 'much'", "models.a: kv_memory"),
        ("pooling = 'cls'", "^pooling: invalid"),
        ("models.a.pooling = 'cls'", "models.a: pooling: choose from first, last, max, mean, rank"),
        ("models.a.aliases = [1]", "models.a: aliases"),
        ("kv_memory = 'much'\n[models.a]", "^kv_memory"),
        ("models.a = 1", "^models: expected object"),
        ("models.a = { top_k = 1, Top-K = 2 }", "set twice"),
        ("[models.bonsai-1.7b]", r'quotes, as in \[models."bonsai-1.7b"\]'),
        ("models.a.aliases = ['B:latest']\n[models.b]", "'B:latest' is given twice"),
        ("model = 'a.gguf'\nextra_model = ['A.gguf']", "'a.gguf' is given twice"),
        ("model = 'llama3'\nmodels.b.aliases = ['llama3']", "'llama3' is given twice"),
        ("image_model = 'pack'\nwidth = 500", "width 500 is not"),
    ],
)
def test_a_mistake_is_named(text, complaint):
    with pytest.raises(SettingsError, match=complaint):
        offers_in(text)
