import json
from types import SimpleNamespace

import pytest

from shohin.kernels.formats import FORMATS
from shohin.models import load_model
from shohin.models.export import convert_model
from shohin.models.gguf.reader import read_metadata
from shohin.models.profiles import choose_profiles
from shohin.sampling import Sampling, SamplingOptions
from tests.support.hybrid_files import write_tiny_hybrid
from tests.support.model_files import write_tiny_folder, write_tiny_model

DENSE = Sampling(0.5, 20, 0.85)
NOT_THINKING = Sampling(0.7, 20, 0.8, presence_penalty=1.5, repeat_last_n=64)
SMALL_THINKING = Sampling(1.0, 20, 0.95, presence_penalty=1.0, repeat_last_n=64)


def settled(profiles, **asked):
    """When thinking, and when not."""
    return tuple(profiles.settle(SamplingOptions(**asked), is_thinking=each) for each in (True, False))


def sampling_of(source, **asked):
    return settled(load_model(source, notify=pytest.fail).profiles, **asked)[1]


def shaped_like(architecture, layers, form="F16", rows=273, is_rotated=False):
    embedding = SimpleNamespace(weight=SimpleNamespace(layout=FORMATS[form].layout, rows=rows))
    config = SimpleNamespace(architecture=architecture, layers=layers)
    return SimpleNamespace(config=config, tensors={"token_embd.weight": embedding}, is_rotated=is_rotated)


def folder_asking(folder, **values):
    (write_tiny_folder(folder, layers=1) / "generation_config.json").write_text(json.dumps(values))
    return folder


def test_each_option_comes_from_the_first_that_has_it(tmp_path):
    folder = folder_asking(tmp_path / "Bonsai-8B-unpacked", temperature=0.6, top_k=40, min_p=None)
    assert sampling_of(folder, temperature=1) == Sampling(temperature=1, top_k=40, top_p=0.85, min_p=0)


def test_a_gguf_files_keys_outrank_the_published_profile(tmp_path):
    keys = {"general.name": "Ternary Bonsai 4B", "general.sampling.top_p": 0.95}
    keys |= {"general.sampling.penalty_repeat": 1.1, "general.sampling.penalty_last_n": -1}
    expected = Sampling(0.5, 20, 0.95, repetition_penalty=1.1, repeat_last_n=-1)
    assert sampling_of(write_tiny_model(tmp_path / "m.gguf", layers=1, metadata=keys)) == expected


def test_a_renamed_file_is_known_by_its_base_name_and_size(tmp_path):
    keys = {"general.name": "Hf", "general.basename": "Ternary-Bonsai", "general.size_label": "1.7B"}
    assert sampling_of(write_tiny_model(tmp_path / "m.gguf", layers=1, metadata=keys)) == DENSE


def test_a_whole_gguf_file_ignores_its_neighbours_settings(tmp_path):
    folder_asking(tmp_path, temperature=0.1)
    assert sampling_of(write_tiny_model(tmp_path / "m.gguf", layers=1)) == Sampling()


def test_a_model_that_is_not_to_be_sampled_is_greedy_unless_asked(tmp_path):
    folder = folder_asking(tmp_path, do_sample=False, temperature=0.7)
    assert [sampling_of(folder, temperature=each).temperature for each in (None, 0.2)] == [0, 0.2]


def test_a_bad_value_costs_only_itself(tmp_path):
    lines = []
    model = load_model(folder_asking(tmp_path, temperature=-1, top_k="5"), notify=lines.append)
    assert settled(model.profiles)[1] == Sampling(top_k=5)
    assert lines == ["The model's own temperature, -1, is not valid and is ignored"]


def test_converting_keeps_the_sampling_under_llama_cpps_keys(tmp_path):
    folder = folder_asking(tmp_path / "Bonsai-1.7B", temperature=0.6, presence_penalty=0.3)
    convert_model(folder, tmp_path / "a.gguf", "f16", notify=pytest.fail)
    convert_model(tmp_path / "a.gguf", tmp_path / "b.gguf", "q8_0", notify=pytest.fail)
    assert sampling_of(tmp_path / "b.gguf") == Sampling(0.6, 20, 0.85, presence_penalty=0.3)
    assert read_metadata(tmp_path / "b.gguf")["general.sampling.temp"] == pytest.approx(0.6)


@pytest.mark.parametrize(
    ("name", "checkpoint", "expected"),
    [
        ("prism-ml/Bonsai-1.7B-mlx-1bit", shaped_like("qwen3", 28), (DENSE, DENSE)),
        ("renamed", shaped_like("qwen3", 36, "Q1_0", 151669), (DENSE, DENSE)),
        ("Qwen3-Embedding", shaped_like("qwen3", 28, "F16", 151669), (Sampling(), Sampling())),
        ("deepgrove/Bonsai", shaped_like("llama", 16), (Sampling(), Sampling())),
        ("Ternary-Bonsai-27B-PQ2_0", shaped_like("qwen35", 64), (Sampling(0.7, 20, 0.95),) * 2),
        ("Ternary-Bonsai-2-27B", shaped_like("qwen35", 64), (Sampling(1, 20, 0.95, 0.05), NOT_THINKING)),
        ("bonsai-2.5:27b", shaped_like("qwen35", 64), (Sampling(1, 20, 0.95), NOT_THINKING)),
        ("Ternary-Bonsai-2-2B-PTQ1_0", shaped_like("qwen35", 24), (SMALL_THINKING, NOT_THINKING)),
        ("renamed", shaped_like("qwen35", 32, "Q2_0", 248320), (SMALL_THINKING, NOT_THINKING)),
        (
            "renamed",
            shaped_like("qwen35", 64, "F16", 248320, True),
            (Sampling(1, 20, 0.95, 0.05), NOT_THINKING),
        ),
        ("Qwen3.5-4B-bonsai-care", shaped_like("qwen35", 32, "F16", 248320), (Sampling(), Sampling())),
        ("bonsai-gardener-8b", shaped_like("qwen3", 36, "Q8_0", 151936), (Sampling(), Sampling())),
        ("Qwen3.5-9B", shaped_like("qwen35", 32, "Q2_K", 248320), (Sampling(), Sampling())),
    ],
)
def test_the_published_profiles(name, checkpoint, expected):
    assert settled(choose_profiles({}, checkpoint, [name])) == expected


def test_a_hybrid_file_has_both_profiles(tmp_path):
    model = load_model(write_tiny_hybrid(tmp_path / "Ternary-Bonsai-2-2B.gguf", kinds="DADA", block=64))
    assert (model.describe()["rotated"], model.describe()["recurrent_layers"]) == (True, 2)
    assert settled(model.profiles) == (SMALL_THINKING, NOT_THINKING)


def test_a_file_that_repeats_the_profile_for_thinking_leaves_the_other_alone():
    def profiles(**own):
        return settled(choose_profiles(own, shaped_like("qwen35", 24), ["Bonsai-2-2B"]))

    assert profiles(temperature=1.0, top_p=0.95) == (SMALL_THINKING, NOT_THINKING)
    assert [each.temperature for each in profiles(temperature=0.3)] == [0.3, 0.3]
