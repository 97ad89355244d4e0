import threading
import time
from contextlib import suppress
from email.utils import formatdate

import huggingface_hub
import pytest

from shohin.errors import EngineError, ModelError, SettingsError
from shohin.kernels.backend import no_progress
from shohin.models import DEFAULT_MODEL, load_model
from shohin.models.hub.offline import cached_only
from shohin.models.model import FALLBACK_MODEL
from shohin.models.names import SHORT_NAMES
from shohin.models.sources import find_model
from tests.support.hub import installed_hub
from tests.support.model_files import write_tiny_folder, write_tiny_model


@pytest.fixture
def hub(tmp_path):
    with installed_hub(tmp_path) as hub:
        yield hub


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
    for name in ("m-PQ2_0", "m-Q2_0", "m-Q2_0_g64", "m-F16", "m-BF16"):
        write_tiny_model(hub / "a/b" / f"{name}.gguf", layers=1)
    (hub / "a/b/mmproj-F16.gguf").write_text("no language model")
    reports = []
    assert load_model(f"a/b{selector}", progress=lambda *report: reports.append(report)).path.stem == chosen
    size = (hub / "a/b" / f"{chosen}.gguf").stat().st_size
    assert reports[-1] == (f"Downloading {chosen}.gguf", size, size)
    with pytest.raises(ModelError, match=r"no GGUF file fits 'q5_k'.*m-F16"):
        load_model("a/b:q5_k")
    hub.go_down()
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
    hub.go_down()
    assert load_model(source, notify=lines.append).path.stem == "m-Q2_0"
    assert lines == []


@pytest.mark.parametrize("source", [None, DEFAULT_MODEL])
def test_without_the_hub_another_cached_file_is_used_with_a_notice(hub, source):
    publish(hub / DEFAULT_MODEL, "m-Q2_0", "m-F16")
    load_model(f"{DEFAULT_MODEL}:F16")
    hub.go_down()
    lines = []
    assert load_model(source, notify=lines.append).path.stem == "m-F16"
    assert len(lines) == 1 and "the cached 'm-F16.gguf'" in lines[0]


def test_a_damaged_listing_is_asked_for_again(hub, tmp_path):
    publish(hub / "a/b", "m-Q2_0", "m-F16")
    load_model("a/b")
    [listing] = tmp_path.glob("cache/*/shohin-listings/main/*")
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
    def download(repo, name, revision, tqdm_class):
        with suppress(kind if is_hidden else ()):
            tqdm_class(total=10, disable=True).close()

    def cancel(task, *_):
        if task.startswith("Downloading"):
            raise kind("cancelled")

    publish(hub / DEFAULT_MODEL, "m-Q2_0")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(kind, match="cancelled"):
        load_model(None, progress=cancel, notify=pytest.fail)


def test_a_cancelled_download_holds_up_no_other_thread(hub):
    def cancel(task, *_):
        if task.startswith("Downloading"):
            raise EngineError("cancelled")

    offer(hub / "a/b", "m.gguf")
    with pytest.raises(EngineError):
        find_model("a/b", cancel, print, read=lambda *_: None)
    other = threading.Thread(target=found, args=["a/b"], daemon=True)
    other.start()
    other.join(20)
    assert not other.is_alive()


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


def offer(folder, *names, text=""):
    """Files that are only ever chosen and fetched."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).write_text(text or name)


def found(source, notify=pytest.fail):
    return find_model(source, no_progress, notify, read=lambda *_: None)


@pytest.mark.parametrize(("kind", "status"), [("listing", 429), ("listing", 503), ("GET", 503)])
def test_a_passing_fault_is_waited_out(hub, kind, status):
    publish(hub / DEFAULT_MODEL, "m-Q2_0")
    hub.faults[kind] = [(status, {}), (status, {}), (status, {"Retry-After": 30})]
    lines, reports = [], []
    model = load_model(None, notify=lines.append, progress=lambda *report: reports.append(report))
    assert model.name == DEFAULT_MODEL and sum(hub.waited) == 1 + 2 + 30
    cause = f"{DEFAULT_MODEL}: the hub is busy or down (HTTP {status})"
    assert lines == [f"{cause}; trying again in {seconds} s" for seconds in (1, 2, 30)]
    assert {report for report in reports if "Waiting" in report[0]} == {("Waiting for the hub", 0, 0)}


def test_a_wait_may_be_given_as_a_date(hub):
    offer(hub / "a/b", "m.gguf")
    hub.faults["listing"] = [(503, {"Retry-After": formatdate(time.time() + 100, usegmt=True)})]
    assert found("a/b", print).name == "m.gguf"
    assert 50 < sum(hub.waited) <= 100


@pytest.mark.parametrize(
    ("faults", "cause", "waited"),
    [
        ([(503, {})] * 5, r"busy or down \(HTTP 503\)", 15),
        ([(429, {"Retry-After": 3600})], "try again in 3600 s", 0),
        ("down", "could not be downloaded", 15),
        ("offline", "HF_HUB_OFFLINE", 0),
        ("cache", "the cache .*cache is unusable", 0),
    ],
)
def test_only_a_refusal_starts_another_model(hub, tmp_path, monkeypatch, faults, cause, waited):
    publish(hub / DEFAULT_MODEL, "m-Q2_0")
    write_tiny_folder(hub / FALLBACK_MODEL, layers=1)
    if faults == "cache":
        (tmp_path / "cache").touch()
    else:
        found(FALLBACK_MODEL)
    if faults == "down":
        hub.go_down()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", faults == "offline")
    hub.faults["listing"] = [] if isinstance(faults, str) else list(faults)
    with pytest.raises(ModelError, match=f"{DEFAULT_MODEL}: .*{cause}"):
        load_model(None, notify=print)
    assert sum(hub.waited) == waited


def test_a_model_that_was_named_has_no_stand_in(hub):
    write_tiny_folder(hub / FALLBACK_MODEL, layers=1)
    with pytest.raises(ModelError, match=r"no such file, folder or public model.*HF_TOKEN"):
        load_model(DEFAULT_MODEL)


def test_a_snapshot_that_another_program_left_is_completed_from_its_own_commit(hub):
    folder = write_tiny_folder(hub / "a/b", layers=1)
    for path in list(folder.iterdir()):
        offer(folder, "chat_template.jinja", text="hello")
        offer(folder, "generation_config.json", text='{"top_k": 3}')
        huggingface_hub.hf_hub_download("a/b", path.name)
    offer(folder, "model.safetensors", "chat_template.jinja", text="newer")
    model = load_model("a/b", notify=pytest.fail)
    assert (model.template.source, model.profiles.otherwise) == ("hello", {"top_k": 3})
    hub.requests.clear()
    assert found("a/b") == model.path and hub.requests == []


@pytest.mark.parametrize("was_loaded", [True, False])
def test_a_newer_file_does_not_hide_the_cached_weights(hub, was_loaded):
    offer(hub / "a/b", "m-Q8_0.gguf")
    path = found("a/b") if was_loaded else huggingface_hub.hf_hub_download("a/b", "m-Q8_0.gguf")
    offer(hub / "a/b", "README.md")
    huggingface_hub.hf_hub_download("a/b", "README.md")
    hub.go_down()
    lines = []
    assert found("a/b", lines.append).samefile(path)
    assert len(lines) == (not was_loaded) and not hub.waited


def test_fetching_a_newer_file_leaves_the_older_ones_to_every_program(hub):
    offer(hub / "a/b", "m-Q8_0.gguf")
    older = found("a/b:q8_0")
    offer(hub / "a/b", "m-F16.gguf")
    newer = found("a/b:f16")
    hub.go_down()
    assert (found("a/b:q8_0"), found("a/b:f16")) == (older, newer)
    assert older.samefile(huggingface_hub.try_to_load_from_cache("a/b", "m-Q8_0.gguf"))


def test_the_hubs_own_client_updates_a_model(hub):
    offer(hub / "a/b", "m.gguf", text="first")
    found("a/b")
    offer(hub / "a/b", "m.gguf", text="second")
    assert found("a/b").read_text() == "first"
    huggingface_hub.hf_hub_download("a/b", "m.gguf")
    assert found("a/b").read_text() == "second"


def test_a_revision_is_a_branch_a_tag_or_a_commit(hub):
    offer(hub / "a/b", "m-Q8_0.gguf", "m-F16.gguf", text="first")
    hub.tags["v1.0"] = hub.tags["refs/pr/1"] = commit = hub.commit("a/b")
    offer(hub / "a/b", "m-Q8_0.gguf", text="second")
    with pytest.raises(ModelError, match="no such branch, tag or commit"):
        found("a/b@v2")
    expected = {"a/b@v1.0": "first", "a/b": "second", f"a/b@{commit}": "first", "a/b@refs/pr/1:f16": "first"}
    assert {source: found(source).read_text() for source in expected} == expected
    hub.go_down()
    assert {source: found(source).read_text() for source in expected} == expected


@pytest.fixture
def family(hub):
    """PrismML's repositories, with the names of their files."""
    for repo in SHORT_NAMES.values():
        stem = repo.removeprefix("prism-ml/").removesuffix("-gguf")
        if stem.startswith("Bonsai"):
            endings = ["", "-Q1_0"]
        elif stem.startswith(("Ternary-Bonsai-2-", "Ternary-Bonsai-2.5-")):
            endings = ["-Q2_0", "-PQ2_0", "-PTQ1_0"]
            endings += [f"{ending}-mtp" for ending in endings if "2.5" in stem]
        else:
            endings = ["-Q2_0", "-Q2_g64" if "27B" in stem else "-Q2_0_g64", "-PQ2_0", "-F16"]
        endings += ["-mmproj-Q8_0", "-dspark-Q1_0", "-kv-bias"]
        offer(hub / repo, *(f"{stem}{ending}.gguf" for ending in endings))


def test_short_names_cover_the_family(family):
    first, second = ("1.7B", "4B", "8B", "27B"), ("2B", "4B", "9B", "27B")
    expected = {
        **{f"bonsai:{size}": f"Bonsai-{size}-Q1_0" for size in first},
        **{f"ternary-bonsai:{size}": f"Ternary-Bonsai-{size}-PQ2_0" for size in first},
        **{f"bonsai-2:{size}": f"Ternary-Bonsai-2-{size}-PQ2_0" for size in second},
        "bonsai-2.5:27b": "Ternary-Bonsai-2.5-27B-PQ2_0",
        "Ternary-Bonsai-2:2b-ptq1_0": "Ternary-Bonsai-2-2B-PTQ1_0",
        "bonsai-2.5:27b-mtp": "Ternary-Bonsai-2.5-27B-PQ2_0-mtp",
        "bonsai-2.5:27b:PTQ1_0": "Ternary-Bonsai-2.5-27B-PTQ1_0",
        "bonsai-2.5:27b-q2_0-mtp": "Ternary-Bonsai-2.5-27B-Q2_0-mtp",
    }
    assert {name: found(name).stem for name in expected} == expected


@pytest.mark.parametrize(
    ("names", "selector", "chosen"),
    [
        (["m-PTQ1_0", "m-PQ2_0-mtp"], "", "m-PTQ1_0"),
        (["m-PTQ1_0", "m-PQ2_0-mtp"], ":pq2_0", "m-PQ2_0-mtp"),
        (["m-Q2_0-mtp", "m-PQ2_0-mtp", "m-mmproj-F16", "mtp-m-Q4_0"], "", "m-PQ2_0-mtp"),
    ],
)
def test_a_file_with_a_draft_block_is_the_last_resort(hub, names, selector, chosen):
    offer(hub / "a/b", *(f"{name}.gguf" for name in names))
    assert found(f"a/b{selector}").stem == chosen


@pytest.mark.parametrize("name", ["bonsai", "bonsai-2:8b", "bonsai-3:27b"])
def test_an_unknown_short_name_is_answered_with_the_known_ones(hub, name):
    with pytest.raises(ModelError, match=r"one of bonsai:1\.7b, .* bonsai-2\.5:27b"):
        found(name)
    assert hub.requests == []


def test_a_folder_is_chosen_from_only_if_it_holds_one_model(tmp_path):
    formats = ["", "-PQ2_0", ".Q2_0_g64", "-UD-IQ4_XS", "_BF16", "-PTQ1_0-mtp", "-mmproj-Q8_0"]
    offer(tmp_path, *(f"Bonsai-8B{each}.gguf" for each in formats))
    assert found(tmp_path).name == "Bonsai-8B-PQ2_0.gguf"
    offer(tmp_path, "Bonsai-4B-Q4_0.gguf")
    with pytest.raises(ModelError, match=r"several models; name one of 'Bonsai-4B-Q4_0\.gguf'"):
        found(tmp_path)


def test_naming_other_weights_does_not_load_the_folders(tmp_path):
    offer(tmp_path, "model.safetensors", "tuned.safetensors")
    assert found(tmp_path / "model.safetensors") == tmp_path
    with pytest.raises(ModelError, match=r"tuned\.safetensors: the model in its folder has other weights"):
        found(tmp_path / "tuned.safetensors")


@pytest.mark.parametrize("status", [401, 403])
def test_a_refused_token_is_named(hub, status):
    hub.faults["listing"] = [(status, {})]
    with pytest.raises(ModelError, match="HF_TOKEN"):
        found("a/b")


@pytest.mark.parametrize(
    ("quants", "chosen"),
    [
        (["F16", "Q6_K", "Q5_K_M"], "Q5_K_M"),
        (["BF16", "F16", "Q6_K", "Q2_K"], "Q6_K"),
        (["Q5_K_M", "Q4_K_M"], "Q4_K_M"),
        (["F16", "IQ4_XS", "IQ1_S"], "IQ4_XS"),
    ],
)
def test_a_good_quantization_is_chosen_before_16_bits(tmp_path, quants, chosen):
    offer(tmp_path, *(f"m-{quant}.gguf" for quant in quants))
    assert found(tmp_path).stem == f"m-{chosen}"


@pytest.mark.parametrize(
    ("source", "chosen"),
    [
        ("hf.co/a/b:Q8_0", "m-Q8_0"),
        ("HF.co/a/b:latest", "m-Q4_0"),
        ("huggingface.co/a/b", "m-Q4_0"),
        ("https://huggingface.co/a/b/", "m-Q4_0"),
        ("https://huggingface.co/a/b/tree/main", "m-Q4_0"),
        ("https://huggingface.co/a/b/blob/main/m-Q8_0.gguf", "m-Q8_0"),
        ("https://huggingface.co/a/b/resolve/main/m%2DQ8_0.gguf?download=true", "m-Q8_0"),
    ],
)
def test_the_hubs_host_may_start_a_name(hub, source, chosen):
    offer(hub / "a/b", "m-Q4_0.gguf", "m-Q8_0.gguf")
    assert found(source).stem == chosen


def test_cached_only_never_asks_the_hub(hub):
    offer(hub / "a/b", "m-Q4_0.gguf", "m-Q8_0.gguf")
    path = huggingface_hub.hf_hub_download("a/b", "m-Q4_0.gguf")
    hub.requests.clear()
    with cached_only():
        assert found("a/b").samefile(path)
        with pytest.raises(ModelError, match="not in the cache"):
            found("a/b:Q8_0")
    assert hub.requests == []


def rename_shards(folder, pattern, *, in_index):
    index = folder / "model.safetensors.index.json"
    for number, path in enumerate(sorted(folder.glob("*.safetensors")), 1):
        if in_index:
            index.write_text(index.read_text().replace(path.name, pattern.format(number)))
        path.rename(folder / pattern.format(number))


@pytest.mark.parametrize("is_local", [True, False])
@pytest.mark.parametrize(
    ("pattern", "index"),
    [
        ("model.safetensors-{:05}-of-00002.safetensors", "right"),
        ("part{}.safetensors", "right"),
        ("model-{}-of-2.safetensors", "stale"),
        ("model-{}-of-2.safetensors", "absent"),
    ],
)
def test_shards_are_found_by_their_index_or_else_by_their_names(hub, pattern, index, is_local):
    folder = write_tiny_folder(hub / "a/b", layers=1, shards=2)
    rename_shards(folder, pattern, in_index=index == "right")
    offer(folder, "consolidated.safetensors", "model-00001-of-00009.safetensors")
    if index == "absent":
        (folder / "model.safetensors.index.json").unlink()
    assert len(load_model(folder if is_local else "a/b").checkpoint.tensors) == 14
    assert not hub.sent["consolidated.safetensors"]
    hub.requests.clear()
    assert load_model(folder if is_local else "a/b") and hub.requests == []


@pytest.mark.parametrize("has_index", [True, False])
def test_a_missing_shard_stops_the_download_of_the_others(hub, has_index):
    folder = write_tiny_folder(hub / "a/b", layers=1, shards=2)
    (folder / "model-00002-of-00002.safetensors").unlink()
    if not has_index:
        (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(ModelError, match=r"a/b: .*shard.* missing"):
        load_model("a/b")
    assert not hub.sent["model-00001-of-00002.safetensors"]
