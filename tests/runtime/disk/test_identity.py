"""Whatever could change a page changes its key, and nothing else does."""

import json
import os
import shutil
import sys
from types import SimpleNamespace

import pytest

from shohin import EngineSettings
from shohin.kernels.backend import no_progress
from shohin.models import load_model
from shohin.runtime.disk import identity
from shohin.runtime.disk.opening import Opening
from tests.support.disk_rig import needs_kv_disk
from tests.support.hybrid_files import write_hybrid_pack, write_tiny_hybrid
from tests.support.model_files import write_tiny_folder, write_tiny_model

pytestmark = needs_kv_disk

KINDS = {
    "gguf": lambda path: write_tiny_model(path / "model.gguf", layers=1),
    "hybrid": lambda path: write_tiny_hybrid(path / "model.gguf"),
    "shards": lambda path: write_tiny_folder(path / "model", layers=1, shards=2),
    "pack": lambda path: write_hybrid_pack(path / "model"),
}


@pytest.fixture(autouse=True)
def files_settle_at_once(monkeypatch):
    monkeypatch.setattr(identity, "_SETTLED_NS", 0)


@pytest.fixture
def begin(tmp_path):
    def begin(path, progress=no_progress, notify=print, **options):
        settings = EngineSettings(kv_disk=str(tmp_path / "kv"))
        return Opening(settings, load_model(path, notify=print, **options), progress, notify)

    return begin


@pytest.fixture
def key(begin):
    return lambda path, arithmetic="", **options: begin(path, **options).finish(arithmetic).identity


def change_in_place(path):
    """One bit of one weight. The file keeps its size and its date."""
    file = max(path.glob("*.safetensors")) if path.is_dir() else path
    before, data = file.stat(), bytearray(file.read_bytes())
    data[len(data) // 2 // 64 * 64] ^= 1
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        file.write_bytes(data)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_has_the_same_key_and_a_file_that_changed_in_place_has_not(key, tmp_path, kind):
    path = KINDS[kind](tmp_path)
    before = key(path)
    copy = (shutil.copytree if path.is_dir() else shutil.copy)(path, tmp_path / f"copy{path.suffix}")
    change_in_place(path)
    assert key(copy) == before != key(path)


@pytest.mark.parametrize(("settling", "readings"), [(0, 1), (10**12, 4)])
def test_a_file_is_read_only_once_if_it_has_settled(key, tmp_path, monkeypatch, settling, readings):
    monkeypatch.setattr(identity, "_SETTLED_NS", settling)
    path, reports = KINDS["gguf"](tmp_path), []
    assert len({key(path, progress=lambda *report: reports.append(report)) for _ in range(2)}) == 1
    assert len(reports) == readings


def test_the_configuration_the_quantizing_and_the_arithmetic_all_count(key, tmp_path):
    path = KINDS["shards"](tmp_path)
    keys = [key(path), key(path, quantize="q8_0"), key(path, arithmetic="another")]
    config = json.loads((path / "config.json").read_text())
    for change in {"rms_norm_eps": 0.01}, {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}:
        (path / "config.json").write_text(json.dumps(config | change))
        keys.append(key(path))
    assert len(set(keys)) == 5


def test_a_model_that_changes_while_it_loads_gets_no_store(begin, tmp_path):
    path, notices = KINDS["gguf"](tmp_path), []
    opening = begin(path, notify=notices.append)
    change_in_place(path)
    assert opening.finish("") is None
    assert "changed while it was loading" in notices[0]


def test_any_source_file_counts_and_one_newer_than_the_process_matches_nothing(tmp_path, monkeypatch):
    (source := tmp_path / "cuda" / "attention.cu").parent.mkdir()
    for package in "kernels", "models":
        monkeypatch.setattr(identity, package, SimpleNamespace(__file__=str(tmp_path / "__init__.py")))
    digest, digests = identity._source_digest.__wrapped__, []
    for imported, text in (sys.maxsize, "a"), (sys.maxsize, "a"), (sys.maxsize, "b"), (0, "a"), (0, "a"):
        monkeypatch.setattr(identity, "_IMPORTED", imported)
        source.write_text(text)
        digests.append(digest())
    assert digests[0] == digests[1] and len(set(digests)) == 4
