"""What an export writes, and what it refuses."""

import json

import pytest

from shohin.api.web import manifest, site
from shohin.errors import ModelError, SettingsError, ShohinError
from tests.support.sites import export, needs_node, write_site_model

pytestmark = needs_node


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_site_model(tmp_path_factory.mktemp("model") / "tiny.gguf")


def test_two_exports_are_the_same_and_no_piece_is_too_large(model, tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "PIECE_BYTES", 200_000)
    first, second = (export(model, tmp_path / name) for name in "ab")
    assert (first / "model.json").read_bytes() == (second / "model.json").read_bytes()
    listed = json.loads((first / "model.json").read_bytes())
    assert len(listed["image"]) > 2 and max(piece["bytes"] for piece in listed["image"]) == 200_000
    assert all((first / name).is_file() for name in listed["files"])
    assert [path.name for path in first.rglob("*.ts")] == ["shohin.d.ts"]
    assert len(list(first.glob("libraries/*.LICENSE.txt"))) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_an_existing_folder_is_left_alone_before_any_model_is_sought(tmp_path):
    with pytest.raises(SettingsError, match="exists already"):
        export("missing.gguf", tmp_path)
    with pytest.raises(SettingsError, match="is not a folder"):
        export("missing.gguf", tmp_path / "missing/site")
    assert not list(tmp_path.iterdir())


def test_a_full_disk_leaves_nothing(model, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(site.shutil, "copyfile", fail)
    with pytest.raises(SettingsError, match="No space left"):
        export(model, tmp_path / "site")
    assert not list(tmp_path.iterdir())


def test_a_model_that_cannot_chat_as_asked_is_refused(model, tmp_path):
    with pytest.raises(SettingsError, match="more than the model's 2048"):
        export(model, tmp_path / "site", context_length=2049)
    with pytest.raises(ModelError, match="no chat template"):
        export(write_site_model(tmp_path / "base.gguf", template=None), tmp_path / "site")


def test_a_build_without_the_libraries_says_what_to_do(model, tmp_path, monkeypatch):
    monkeypatch.setattr(site, "_OWN", tmp_path)
    with pytest.raises(ShohinError, match="built without npm"):
        export(model, tmp_path / "site")
