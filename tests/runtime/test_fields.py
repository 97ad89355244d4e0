import math

import pytest

from shohin import EngineSettings, GenerationOptions, RequestError, SettingsError

FLOATS = ["temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, value) for name in FLOATS for value in (math.nan, math.inf, -math.inf, 101, -3, "1")),
        ("repetition_penalty", 0),
        ("max_tokens", -1),
        ("max_tokens", 1.5),
        ("top_k", -2),
        ("n", 0),
        ("n", 129),
        ("top_logprobs", 21),
        ("seed", "one"),
        ("stop", ""),
        ("stop", [1]),
        ("stop", ["x"] * 65),
        ("logit_bias", {"one": 1}),
        ("logit_bias", {1: math.nan}),
        ("logit_bias", {1: 101}),
        ("no_such_option", 1),
    ],
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises(RequestError, match=name) as refusal:
        GenerationOptions.parse({name: value})
    assert refusal.value.param == name


def test_none_means_the_default():
    assert GenerationOptions.parse(dict.fromkeys(GenerationOptions.__struct_fields__)) == GenerationOptions()


def test_options_may_be_written_as_in_json():
    options = GenerationOptions.parse({"stop": "end", "logit_bias": {"7": -100}, "temperature": 0})
    assert options == GenerationOptions(stop=("end",), logit_bias={7: -100.0}, temperature=0.0)


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MiB", 512 << 20), ("512m", 512 << 20), (" 1.5 gib ", 3 << 29), ("2GB", 2 * 10**9), ("4096", 4096)],
)
def test_sizes(text, size):
    assert EngineSettings.parse({"kv_memory": text}).kv_bytes == size


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"kv_memory": "lots"}, "kv_memory: 'lots' is not a size"),
        ({"kv_memory": "-1GiB"}, "is not a size"),
        ({"threads": 0}, "threads"),
        ({"reader_timeout": math.nan}, "reader_timeout"),
        ({"metrics_prefix": "my-app"}, "metrics_prefix"),
        ({"thread": 2}, "did you mean 'threads'"),
    ],
)
def test_a_bad_setting_is_refused_by_name(values, message):
    with pytest.raises(SettingsError, match=message):
        EngineSettings.parse(values)
