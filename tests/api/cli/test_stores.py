"""`shohin pull`, `list` and `rm`, and opening the models of Ollama and LM Studio."""

import hashlib
import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from typer.testing import CliRunner

from shohin.api.cli.commands import app
from shohin.errors import ModelError
from shohin.image.model import read_image_model
from shohin.image.settings import ImageSettings
from shohin.kernels.backend import no_progress
from shohin.models import load_model
from tests.support.hub import installed_hub
from tests.support.image_packs import TEXT_ENCODER, write_tiny_pack
from tests.support.links import CAN_LINK, needs_links
from tests.support.model_files import write_tiny_folder, write_tiny_model

TINY = {"layers": 1, "hidden": 32, "inner": 32, "heads": 1, "kv_heads": 1}


@pytest.fixture
def hub(tmp_path):
    with installed_hub(tmp_path) as hub:
        write_quants(hub / "a/b", "Q4_0", "Q8_0")
        yield hub


def write_quants(folder, *quants, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    return [write_tiny_model(folder / f"m-{quant}.gguf", format=quant, seed=seed, **TINY) for quant in quants]


def shohin(*arguments, stdin=None):
    return CliRunner().invoke(app, arguments, input=stdin, catch_exceptions=False)


def listed():
    return {model["name"]: model for model in json.loads(shohin("list", "--json").stdout)}


def files_under(folder):
    return {path for path in folder.rglob("*") if path.is_symlink() or path.is_file()}


def add_to_ollama(place, **layers):
    """The layout of Ollama's manifest package. `layers` are their bytes, by kind."""
    folder, entries = Path.home() / ".ollama/models", []
    (folder / "blobs").mkdir(parents=True, exist_ok=True)
    for kind, data in layers.items():
        digest = hashlib.sha256(data).hexdigest()
        (folder / "blobs" / f"sha256-{digest}").write_bytes(data)
        entries.append(
            {
                "mediaType": f"application/vnd.ollama.image.{kind}",
                "digest": f"sha256:{digest}",
                "size": len(data),
            }
        )
    manifest = folder / "manifests" / place
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": entries or None}))
    return manifest


@pytest.fixture
def weights(hub):
    return (hub / "a/b/m-Q8_0.gguf").read_bytes()


def test_what_is_pulled_is_listed_and_opens_without_the_hub(hub, weights):
    assert "shohin pull" in shohin("list").stderr and listed() == {}
    write_tiny_folder(hub / "a/folder", shards=2, **TINY)
    hub.tags["v1"] = hub.commit("a/b")
    write_quants(hub / "a/b", "Q4_0", seed=1)
    assert "m-Q8_0.gguf" in shohin("pull", "hf.co/a/b:q8_0", "a/b", "a/folder", "a/b@v1").stdout
    hub.go_down()
    models = listed()
    assert list(models) == ["a/b:Q4_0", "a/b:Q8_0", "a/b@v1:Q4_0", "a/folder"]
    assert models["a/b:Q8_0"]["bytes"] == len(weights)
    assert models["a/folder"]["bytes"] == sum(
        p.stat().st_size for p in (hub / "a/folder").glob("*.safetensors")
    )
    for name, model in models.items():
        assert load_model(name, notify=pytest.fail).path.samefile(model["path"])
    row = shohin("list").stdout.splitlines()[2].split()
    assert row[:3] + row[4:] == ["a/b:Q8_0", f"{len(weights) / 1000:.1f}", "kB", "Hugging", "Face"]


@pytest.mark.parametrize("command", ["pull", "rm"])
def test_the_usage_line_says_once_that_a_model_may_be_repeated(command):
    assert shohin(command, "--help").stdout.splitlines()[0].count("...") == 1


def test_a_quantization_that_two_files_share_is_not_a_name(hub):
    shutil.copy(hub / "a/b/m-Q8_0.gguf", hub / "a/b/m-UD-Q8_0.gguf")
    shohin("pull", "a/b:m-Q8_0.gguf")
    assert list(listed()) == ["a/b:m-Q8_0.gguf"]


def test_pull_updates_and_never_settles_for_the_cache(hub):
    shohin("pull", "a/b:Q8_0")
    [newer] = write_quants(hub / "a/b", "Q8_0", seed=1)
    shohin("pull", "a/b:Q8_0")
    assert load_model("a/b:Q8_0").path.read_bytes() == newer.read_bytes()
    hub.go_down()
    with pytest.raises(ModelError, match="could not be downloaded"):
        shohin("pull", "a/b:Q8_0")


def test_pull_refuses_what_would_not_load(hub):
    write_tiny_folder(hub / "a/gemma", config={"model_type": "gemma3"}, **TINY)
    with pytest.raises(ModelError, match="'gemma3' is not supported"):
        shohin("pull", "a/gemma")
    with pytest.raises(ModelError, match="not a hub id"):
        shohin("pull", "llama3.2:1b")
    assert listed() == {} and "config.json" in shohin("rm", "-y", "a/gemma").stdout


def test_pull_refuses_an_unknown_tokenizer_unless_another_is_named(hub):
    write_tiny_model(hub / "a/b/m-F16.gguf", metadata={"tokenizer.ggml.pre": "newer"}, **TINY)
    write_tiny_folder(hub / "a/words", **TINY)
    with pytest.raises(ModelError, match="'newer', is unknown"):
        shohin("pull", "a/b:F16")
    assert listed() == {}
    shohin("pull", "a/b:F16", "--tokenizer", "a/words")
    hub.go_down()
    assert load_model("a/b:F16", tokenizer="a/words", notify=pytest.fail)


@pytest.mark.parametrize("tokenizer_folder", [TEXT_ENCODER, "tokenizer"])
def test_an_image_model_is_pulled_listed_and_removed(hub, tmp_path, tokenizer_folder):
    write_tiny_pack(pack := hub / "a/image")
    (pack / tokenizer_folder).mkdir(exist_ok=True)
    (pack / TEXT_ENCODER / "tokenizer.json").replace(pack / tokenizer_folder / "tokenizer.json")
    shohin("pull", "a/image")
    hub.go_down()
    assert list(listed()) == ["a/image"]
    assert read_image_model(ImageSettings(model="a/image"), no_progress, pytest.fail)
    shohin("rm", "-y", "a/image")
    assert not list(tmp_path.glob("cache/models--*"))


def test_a_projector_is_pulled_with_a_model_and_removed_with_the_last(hub, tmp_path):
    (hub / "a/b/mmproj-F16.gguf").write_text("a tower")
    shohin("pull", "a/b:Q4_0", "a/b:Q8_0")
    shohin("rm", "-y", "a/b:Q4_0")
    assert list(tmp_path.glob("cache/models--*/snapshots/*/mmproj-F16.gguf"))
    shohin("rm", "-y", "a/b:Q8_0")
    assert not list(tmp_path.glob("cache/models--*"))


def test_an_image_model_of_another_kind_is_refused_before_its_download(hub):
    write_tiny_pack(hub / "a/image")
    (hub / "a/image" / TEXT_ENCODER / "config.json").write_text('{"model_type": "t5"}')
    with pytest.raises(ModelError, match="'t5' is not supported"):
        shohin("pull", "a/image")
    assert listed() == {}


@pytest.mark.parametrize("answer", ["n\n", "\n", ""])
def test_rm_deletes_nothing_without_a_yes(hub, tmp_path, answer):
    shohin("pull", "a/b")
    before = files_under(tmp_path)
    result = CliRunner().invoke(app, ["rm", "a/b"], input=answer)
    assert result.exit_code == 1 and "m-Q4_0.gguf" in result.stdout and files_under(tmp_path) == before


def test_rm_deletes_every_copy_of_one_model_and_nothing_else(hub, tmp_path):
    write_tiny_folder(hub / "a/b", **TINY)
    shohin("pull", "a/b", "a/b:Q4_0", "a/b:Q8_0")
    write_quants(hub / "a/b", "Q8_0", seed=1)
    shohin("pull", "a/b:Q8_0")
    links = set(tmp_path.glob("cache/*/snapshots/*/m-Q8_0.gguf"))
    doomed, before = links | {link.resolve() for link in links}, files_under(tmp_path)
    result = shohin("rm", "a/b:q8_0", stdin="y\n")
    assert len(doomed) == (4 if CAN_LINK else 2) and files_under(tmp_path) == before - doomed
    assert {Path(line.split()[2]) for line in result.stdout.splitlines() if ".gguf" in line} == links
    shohin("rm", "a/b", "--yes")
    hub.go_down()
    assert list(listed()) == ["a/b:Q4_0"] and load_model("a/b:Q4_0", notify=pytest.fail)


@needs_links
def test_rm_keeps_a_blob_that_another_revision_shares(hub):
    hub.tags["v1"] = hub.commit("a/b")
    write_quants(hub / "a/b", "Q4_0", seed=1)
    shohin("pull", "a/b:Q8_0", "a/b@v1:Q8_0")
    assert "Freed 0 bytes" in shohin("rm", "-y", "a/b:Q8_0").stderr
    hub.go_down()
    assert list(listed()) == ["a/b@v1:Q8_0"] and load_model("a/b@v1:Q8_0")


def test_a_repository_goes_with_its_last_model_and_its_copy_stays(hub, tmp_path):
    for repo in ("a/first", "a/second", "a/third"):
        write_tiny_folder(hub / repo, **TINY)
        shohin("pull", repo)
    shohin("rm", "-y", "a/first", "A/Third")
    assert [path.name for path in tmp_path.glob("cache/models--*")] == ["models--a--second"]


def test_rm_leaves_what_other_programs_need(hub, tmp_path):
    (write_tiny_folder(hub / "a/c", **TINY) / "pytorch_model.bin").write_text("theirs")
    shohin("pull", "a/c", "a/b")
    snapshot = Path(huggingface_hub.hf_hub_download("a/c", "pytorch_model.bin")).parent
    (unfinished := tmp_path / "cache/models--a--b/blobs/0.incomplete").touch()
    shohin("rm", "-y", "a/c", "a/b")
    assert listed() == {} and unfinished.exists() and (snapshot / "config.json").exists()


def test_what_a_killed_download_left_is_pointed_out(hub, tmp_path):
    shohin("pull", "a/b")
    (unfinished := tmp_path / "cache/models--a--b/blobs/0.1234abcd.incomplete").write_bytes(bytes(200_000))
    for result in shohin("list"), shohin("rm", "-y", "a/b"):
        assert f"takes 0.2 MB; unless it is still running, delete {unfinished}\n" in result.stderr


@needs_links
def test_rm_does_not_follow_a_link_out_of_the_cache(hub):
    shohin("pull", "a/b")
    link = Path(listed()["a/b:Q4_0"]["path"]).with_name("m-Q8_0.gguf")
    link.symlink_to(own := hub / "a/b/m-Q8_0.gguf")
    shohin("rm", "-y", "a/b:Q8_0")
    assert own.exists() and not link.is_symlink()


@needs_links
def test_rm_of_an_alias_leaves_the_file_that_it_stands_for(hub):
    shohin("pull", "a/b")
    Path(listed()["a/b:Q4_0"]["path"]).with_name("alias.gguf").symlink_to("m-Q4_0.gguf")
    assert "Freed 0 bytes" in shohin("rm", "-y", "a/b:alias.gguf").stderr
    assert list(listed()) == ["a/b:Q4_0"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a/b", "several models of a/b; name one of a/b:Q4_0, a/b:Q8_0"),
        ("a/b:F16", "not in the Hugging Face cache"),
        ("a/b@v9", "not in the Hugging Face cache"),
        ("..", "not in the Hugging Face cache"),
        ("Tiny", "tiny:latest belongs to Ollama"),
        ("lm/studio:Q8_0", "belongs to LM Studio"),
    ],
)
def test_one_bad_name_stops_rm(hub, tmp_path, weights, name, cause):
    shohin("pull", "a/b:Q4_0", "a/b:Q8_0")
    add_to_ollama("registry.ollama.ai/library/tiny/latest", model=weights)
    write_quants(Path.home() / ".lmstudio/models/lm/studio", "Q8_0")
    before = files_under(tmp_path)
    with pytest.raises(ModelError, match=cause):
        shohin("rm", "-y", "a/b:Q4_0", name)
    assert files_under(tmp_path) == before


@needs_links
def test_rm_warns_of_another_programs_link(hub):
    shohin("pull", "a/b")
    (folder := Path.home() / ".lmstudio/models/a/b").mkdir(parents=True)
    (folder / "m-Q4_0.gguf").symlink_to(listed()["a/b:Q4_0"]["path"])
    assert "LM Studio's a/b:Q4_0 is a link" in shohin("rm", "-y", "a/b").stderr


@pytest.mark.parametrize(
    ("place", "shown", "typed"),
    [
        ("registry.ollama.ai/library/llama3.2/1b", "llama3.2:1b", "Llama3.2:1B"),
        ("registry.ollama.ai/library/bonsai/latest", "bonsai:latest", "bonsai"),
        ("registry.ollama.ai/someone/tuned/latest", "someone/tuned:latest", "someone/tuned"),
        ("hf.co/a/b/Q8_0", "hf.co/a/b:Q8_0", "hf.co/a/b:q8_0"),
    ],
)
def test_an_ollama_model_opens_where_it_lies(hub, weights, place, shown, typed):
    add_to_ollama(place, model=weights, system=b"Be brief.", license=b"Free.")
    lines, entry = [], listed()[shown]
    assert (entry["store"], entry["bytes"]) == ("Ollama", len(weights))
    for name in (shown, typed):
        model = load_model(name, notify=lines.append)
        assert (model.name, str(model.path)) == (name, entry["path"])
    assert lines == [f"Using Ollama's {shown}, without its Modelfile's system prompt"] * 2
    assert hub.requests == [] and load_model(entry["path"])


def test_ollama_models_that_cannot_open_say_why(weights):
    library = "registry.ollama.ai/library"
    add_to_ollama(f"{library}/tuned/latest", model=weights, adapter=b"lora")
    add_to_ollama(f"{library}/cloud/latest")
    add_to_ollama(f"{library}/torn/latest").write_text('{"layers": [')
    astray = add_to_ollama(f"{library}/astray/latest", model=weights)
    astray.write_text(astray.read_text().replace("sha256:", "../"))
    causes = {"tuned": "has an adapter", "cloud": "no GGUF file", "torn": "truncated", "astray": "digest"}
    for name, cause in causes.items():
        with pytest.raises(ModelError, match=cause):
            load_model(name)
    assert list(listed()) == ["tuned:latest"] and shohin("list").stderr.count("Skipping Ollama's") == 2


@pytest.mark.parametrize("place", [".lmstudio/models", ".cache/lm-studio/models", "moved/models", "chosen"])
def test_an_lm_studio_model_opens_where_it_lies(hub, place):
    home = Path.home()
    [path] = write_quants(home / place / "lm/gguf", "Q8_0")
    (path.parent / "mmproj-F16.gguf").touch()
    folder = write_tiny_folder(home / place / "lm/mlx", **TINY)
    if not place.startswith("."):
        (home / ".lmstudio-home-pointer").write_text(f"{home / 'moved'}\r\n", encoding="utf-8-sig")
    if place == "chosen":
        (home / "moved").mkdir()
        (home / "moved/settings.json").write_text(json.dumps({"downloadsFolder": str(home / place)}))
    assert {name: each["path"] for name, each in listed().items()} == {
        "lm/gguf:Q8_0": str(path),
        "lm/mlx": str(folder),
    }
    assert [load_model(name).path for name in ("lm/gguf:Q8_0", "LM/GGUF", "lm/mlx")] == [path, path, folder]
    assert hub.requests == []


def test_another_programs_copy_comes_after_the_cache_and_before_a_download(hub, tmp_path):
    [theirs] = write_quants(Path.home() / ".lmstudio/models/a/b", "Q8_0")
    assert load_model("a/b:Q4_0").path.is_relative_to(tmp_path / "cache")
    assert load_model("a/b:Q8_0").path == theirs
    shohin("pull", "a/b:Q8_0")
    assert load_model("a/b:Q8_0").path.is_relative_to(tmp_path / "cache")
