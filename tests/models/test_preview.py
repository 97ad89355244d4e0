"""Refusing a model on the hub before its weights are downloaded."""

from dataclasses import replace

import numpy as np
import pytest

from shohin.errors import ModelError
from shohin.kernels.backend import no_progress
from shohin.models import load_model
from shohin.models.encoder import load_encoder
from shohin.models.hub.remote import HubError
from shohin.models.selection import is_weights
from shohin.models.sources import find_model
from tests.support.encoders import write_encoder
from tests.support.hub import installed_hub
from tests.support.hybrid_files import write_tiny_hybrid
from tests.support.model_files import write_tiny_folder, write_tiny_model


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr("shohin.models.hub.preview._FIRST_READ", 1000)  # so that a header takes several
    with installed_hub(tmp_path) as hub:
        (hub / "a/b").mkdir(parents=True)
        yield hub


def refusal(hub, name):
    with pytest.raises(ModelError) as caught:
        load_model("a/b")
    assert hub.sent[name] < (hub / "a/b" / name).stat().st_size / 20
    return str(caught.value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"architecture": "gemma3"}, "the architecture 'gemma3' is not supported"),
        ({"metadata": {"qwen3.expert_count": 8}}, "qwen3.expert_count is set"),
        ({"edit": lambda tensors: [replace(each, type_id=39) for each in tensors]}, "(MXFP4)"),
        ({"metadata": {"tokenizer.ggml.pre": "newer"}}, "pre-tokenizer, 'newer', is unknown"),
    ],
)
def test_a_gguf_file_is_refused_by_its_header(hub, options, cause):
    write_tiny_model(hub / "a/b/m.gguf", **options)
    message = refusal(hub, "m.gguf")
    assert message.startswith("a/b/m.gguf: ") and cause in message


def with_tensor(name, dtype):
    return lambda tensors: tensors | {name: np.zeros((4, 4), dtype)}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"config": {"model_type": "gemma3"}}, "a/b/config.json: the architecture 'gemma3'"),
        ({"config": {"quantization_config": {"quant_method": "awq"}}}, "quantized by 'awq'"),
        ({"edit": with_tensor("lm_head.weight", np.int8)}, "has type 'I8'"),
        (
            {
                "config": {"quantization": {"bits": 6, "group_size": 64}},
                "edit": with_tensor("lm_head.scales", np.float16),
            },
            "packs of 6 bits",
        ),
    ],
)
def test_a_folder_is_refused_by_its_config_and_headers(hub, options, cause):
    write_tiny_folder(hub / "a/b", **options)
    assert cause in refusal(hub, "model.safetensors")


def test_a_truncated_file_is_refused(hub):
    path = write_tiny_model(hub / "a/b/m.gguf")
    path.write_bytes(path.read_bytes()[:-100])
    assert "truncated" in refusal(hub, "m.gguf")


def test_a_tokenizer_is_judged_even_if_the_checkpoint_has_wanted_a_weight(hub):
    write_tiny_hybrid(hub / "a/b/m.gguf", metadata={"tokenizer.ggml.pre": "newer"})
    (write_tiny_folder(hub / "a/c") / "tokenizer.json").write_text('{"model": {"type": "Unigram"}}')
    for name, cause in ("a/b", "'newer', is unknown"), ("a/c", "a/c/tokenizer.json"):
        with pytest.raises(ModelError, match=cause):
            find_model(name, no_progress, pytest.fail)
    assert not [path for path in hub.root.parent.glob("cache/*/snapshots/*/*") if is_weights(path.name)]


def test_another_tokenizer_excuses_the_files_own(hub, tmp_path):
    write_tiny_model(hub / "a/b/m.gguf", layers=1, metadata={"tokenizer.ggml.pre": "newer"})
    assert load_model("a/b", tokenizer=write_tiny_folder(tmp_path / "other", layers=1)).path.name == "m.gguf"


@pytest.mark.parametrize("name", ["distilbert", "qwen3", "qwen3-classifier", "xlm-roberta.gguf"])
def test_an_encoder_passes_and_comes_with_its_stages(hub, name):
    is_file = name.endswith(".gguf")
    original, repo = write_encoder(name, hub / ("a/b" if is_file else "a")), "a/b" if is_file else f"a/{name}"
    with pytest.raises(ModelError, match="cannot generate"):
        load_model(repo)
    fetched, expected = load_encoder(find_model(repo, no_progress, pytest.fail)), load_encoder(original)
    assert fetched.describe() | {"name": "", "path": ""} == expected.describe() | {"name": "", "path": ""}


@pytest.mark.filterwarnings("ignore:.*symlinks")
def test_a_user_need_not_be_allowed_to_make_links(hub, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr("os.symlink", refuse)
    write_tiny_folder(hub / "a/b", layers=1)
    assert load_model("a/b").name == "a/b"


def test_a_mirror_need_not_honour_ranges(hub):
    write_tiny_model(hub / "a/b/m-Q8_0.gguf", layers=1, format="Q8_0")
    write_tiny_model(hub / "a/b/m-F16.gguf", layers=1, architecture="gemma3")
    hub.honours_ranges = False
    assert load_model("a/b:Q8_0").path.name == "m-Q8_0.gguf"
    with pytest.raises(ModelError, match=r"a/b/m-F16\.gguf: the architecture"):
        load_model("a/b:F16")


def test_a_failing_hub_is_not_blamed_on_the_file(hub):
    write_tiny_model(hub / "a/b/m.gguf", layers=1)
    hub.faults["GET"] = [(503, {})] * 5
    with pytest.raises(HubError, match=r"^a/b: the hub is busy"):
        load_model("a/b", notify=print)
