"""What users stored with a release opens whole in every later one. Each folder here is a release's."""

import json
import os
import shutil
import tomllib
from pathlib import Path

import anyio
import msgspec
import pytest
from msgspec import inspect
from typer.testing import CliRunner

from shohin.api.cli.chat_turns import SETTABLE
from shohin.api.cli.commands import app
from shohin.api.cli.config import FROM_FILE, KINDS, read_config, resolve
from shohin.api.cli.transcript import load_transcript
from tests.stored.make_files import ask_with_disk, behaviour_of
from tests.support.disk_rig import needs_kv_disk

HERE = Path(__file__).parent


def each_stored(pattern):
    paths = sorted(HERE.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(HERE)))


@each_stored("*.gguf")
def test_a_converted_model_behaves_as_it_did(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    expected["logprobs"] = pytest.approx(expected["logprobs"], abs=2e-3)
    assert anyio.run(behaviour_of, path) == expected


@needs_kv_disk
@each_stored("kv_disk")
def test_pages_and_a_checkpoint_on_disk_are_found(path, tmp_path):
    shutil.copytree(path, tmp_path / f"shohin-kv-{os.geteuid()}")
    assert ask_with_disk(tmp_path) == (ask_with_disk(tmp_path / "empty")[0], 64)


@each_stored("chat.json")
def test_a_saved_chat_is_loaded_whole(path):
    stored, loaded = json.loads(path.read_text(encoding="utf-8")), load_transcript(path)
    saved = json.loads(msgspec.json.encode(loaded))
    assert saved == {key: stored[key] for key in ("model", "settings", "messages")}
    assert loaded.settings.keys() <= SETTABLE.keys()


@each_stored("batch")
def test_a_batch_that_was_begun_is_taken_up(path, tmp_path, monkeypatch):
    monkeypatch.setattr("shohin.api.cli.session.configure_logging", lambda: None)
    output = Path(shutil.copy(path / "out.jsonl", tmp_path))
    files = path / "in.jsonl", "-o", output, "-m", HERE / "0.1.0" / "q8_0.gguf"
    flags = "--backend", "reference", "--raw", "--max-tokens", 2, "--seed", 1, "--stop", "x"
    CliRunner().invoke(app, ["batch", *map(str, (*files, *flags))])
    assert output.read_bytes().startswith((path / "out.jsonl").read_bytes())
    assert [json.loads(line)["line"] for line in output.read_bytes().splitlines()] == [1, 2, 3, 4]


@each_stored("*.toml")
def test_every_key_of_a_config_file_takes_effect(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    monkeypatch.setattr("os.environ", {})
    saved, found = read_config(path.name), {}
    for kind in KINDS:
        settings = resolve(kind, inspect.type_info(kind).fields, {}, saved)
        found |= json.loads(msgspec.json.encode(settings))
    for key, value in tomllib.loads(path.read_text(encoding="utf-8")).items():
        from_file = key in FROM_FILE and isinstance(value, str)
        assert found[key] == (Path(value).read_text() if from_file else value), key
