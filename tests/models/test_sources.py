import shutil
from contextlib import suppress

import huggingface_hub
import pytest

from shohin.errors import EngineError, ModelError, SettingsError
from shohin.models import DEFAULT_MODEL, load_model
from shohin.models.model import FALLBACK_MODEL
from tests.support.fake_hub import install_hub
from tests.support.model_files import write_tiny_folder, write_tiny_model


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return install_hub(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("selector", "chosen"),
    [
        ("", "m-PQ2_0"),
        (":q2_0", "m-Q2_0"),
        (":Q2_0_g64", "m-Q2_0_g64"),
        (":f16", "m-F16"),
        (":m-BF16.gguf", "m-BF16"),
    ],
)
def test_a_file_is_chosen_downloaded_and_then_found_offline(hub, selector, chosen):
    (hub / "a/b").mkdir(parents=True)
    for name in ("m-PQ2_0", "m-Q2_0", "m-Q2_0_g64", "m-F16", "m-BF16", "mmproj-F16"):
        write_tiny_model(hub / "a/b" / f"{name}.gguf", layers=1)
    reports = []
    assert load_model(f"a/b{selector}", progress=lambda *report: reports.append(report)).path.stem == chosen
    assert reports[-1] == (f"Downloading {chosen}.gguf", 10, 10)
    with pytest.raises(ModelError, match=r"no GGUF file fits 'q5_k'.*m-F16"):
        load_model("a/b:q5_k")
    shutil.rmtree(hub)
    assert load_model(f"a/b{selector}").path.stem == chosen


def publish(folder, *names):
    folder.mkdir(parents=True)
    for name in names:
        write_tiny_model(folder / f"{name}.gguf", layers=1)


@pytest.mark.parametrize("source", [None, DEFAULT_MODEL])
def test_what_was_fetched_before_does_not_change_the_choice(hub, source):
    publish(hub / DEFAULT_MODEL, "m-Q2_0", "m-F16")
    load_model(f"{DEFAULT_MODEL}:F16")
    lines = []
    assert load_model(source, notify=lines.append).path.stem == "m-Q2_0"
    shutil.rmtree(hub)
    assert load_model(source, notify=lines.append).path.stem == "m-Q2_0"
    assert lines == []


@pytest.mark.parametrize("source", [None, DEFAULT_MODEL])
def test_without_the_hub_another_cached_file_is_used_with_a_notice(hub, source):
    publish(hub / DEFAULT_MODEL, "m-Q2_0", "m-F16")
    load_model(f"{DEFAULT_MODEL}:F16")
    shutil.rmtree(hub)
    lines = []
    assert load_model(source, notify=lines.append).path.stem == "m-F16"
    assert len(lines) == 1 and "the cached 'm-F16.gguf'" in lines[0]


def test_a_damaged_listing_is_asked_for_again(hub, tmp_path):
    publish(hub / "a/b", "m-Q2_0", "m-F16")
    load_model("a/b")
    [listing] = tmp_path.glob("cache/*/shohin-listings/*")
    listing.write_bytes(b'["m-')
    assert load_model("a/b").path.stem == "m-Q2_0"
    assert "m-F16.gguf" in listing.read_text()


@pytest.mark.parametrize(
    ("selector", "chosen"),
    [
        ("", "m-imatrix-Q4_0"),
        (":q8_0", "m-Q8_0-imatrix"),
        (":f16", "m-F16"),
        (":m-imatrix-F16.gguf", "m-imatrix-F16"),
        (":m.imatrix.gguf", "m.imatrix"),
        (":dspark.gguf", "dspark"),
    ],
)
def test_no_word_in_its_name_keeps_a_model_from_being_chosen(hub, selector, chosen):
    publish(hub / "a/b", "m-imatrix-Q4_0", "m-Q8_0-imatrix", "m-F16", "m-imatrix-F16", "m.imatrix", "dspark")
    assert load_model(f"a/b{selector}").path.stem == chosen


def test_an_importance_matrix_is_not_taken_for_a_model(tmp_path):
    publish(tmp_path / "folder", "m", "m.imatrix")
    assert load_model(tmp_path / "folder").path.stem == "m"


@pytest.mark.parametrize("kind", [EngineError, KeyError])
@pytest.mark.parametrize("is_hidden", [False, True])
def test_cancelling_the_default_download_starts_no_fallback(hub, monkeypatch, kind, is_hidden):
    def download(repo, name, tqdm_class):
        with suppress(kind if is_hidden else ()):
            tqdm_class(total=10, disable=True).close()

    def cancel(*_):
        raise kind("cancelled")

    publish(hub / DEFAULT_MODEL, "m-Q2_0")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(kind, match="cancelled"):
        load_model(None, progress=cancel, notify=pytest.fail)


def test_the_default_falls_back_in_one_line(hub):
    write_tiny_folder(hub / FALLBACK_MODEL, shards=2)
    lines = []
    model = load_model(None, notify=lines.append)
    assert model.name == FALLBACK_MODEL and "Q8_0" in model.describe()["formats"]
    assert len(lines) == 1 and DEFAULT_MODEL in lines[0] and FALLBACK_MODEL in lines[0]


def test_another_tokenizer_brings_its_template(tmp_path):
    folder = write_tiny_folder(tmp_path / "other", template="hello")
    model = load_model(write_tiny_model(tmp_path / "model.gguf"), tokenizer=str(folder))
    assert model.template.source == "hello"


@pytest.mark.parametrize("source", ["", "models/missing.gguf", "no such thing", "x" * 5000], ids=len)
def test_a_missing_source_is_named(source):
    with pytest.raises(ModelError, match="is not a file, a folder or a hub id"):
        load_model(source)


def test_an_unknown_quantization_is_refused_before_any_download(hub):
    with pytest.raises(SettingsError, match="q8_0"):
        load_model("a/b", quantize="q3")
