"""Towers, their files and M-RoPE, through the whole engine, against what transformers computed."""

import json
import math
from functools import cache

import numpy as np
import pytest

from shohin import Engine, ModelError
from shohin.models import load_model
from shohin.models.architectures.qwen35_vision import Qwen35Sight
from shohin.models.architectures.smolvlm import SmolVlmSight
from shohin.models.export import convert_model
from shohin.models.gguf.tower import gguf_tower
from shohin.models.picture import Picture
from shohin.models.selection import projector_of
from shohin.models.validation import find_damage
from tests.support import vision_cases as cases
from tests.support import vision_files as files
from tests.support.backends import BACKENDS, open_for_test
from tests.support.hub import installed_hub
from tests.support.model_cases import GOLDEN, relative_error
from tests.support.model_files import write_tiny_model

WRITERS = {
    "gguf": files.write_seeing_model,
    "folder": files.write_seeing_folder,
    "pack": lambda folder: files.write_seeing_folder(folder, is_pack=True),
    "smolvlm": files.write_smolvlm_folder,
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@cache
def golden(name):
    return np.load(GOLDEN / "vision.npz")[name]


async def likeliest(engine, parts):
    """The prompt, and the ids and log-probabilities of the 20 likeliest tokens at each greedy step."""
    options = {"temperature": 0, "max_tokens": cases.STEPS, "top_logprobs": 20, "ignore_eos": True}
    async with engine.stream_chat(cases.asking(*parts), presence_penalty=0, **options) as stream:
        steps = (await stream.result()).choices[0].logprobs
    assert engine.tokenize_chat(cases.asking(*parts)) == list(stream.prompt_tokens)
    tokens, logprobs = (
        [[getattr(each, name) for each in step.top] for step in steps] for name in ("token", "logprob")
    )
    return list(stream.prompt_tokens), np.array(tokens), np.array(logprobs)


async def check_against_transformers(tmp_path, monkeypatch, kind, backend, tolerance):
    monkeypatch.setattr("shohin.kernels.resources.open_backend", lambda *_: open_for_test(backend))
    name, most = ("smolvlm", None) if kind == "smolvlm" else ("qwen35", cases.QWEN_TOKENS)
    settings = {"kv_memory": "2MiB", "max_sequences": 1, "step_tokens": 64, "speculation": "off"}
    async with Engine(WRITERS[kind](tmp_path), picture_tokens=most, **settings) as engine:
        prompt, tokens, logprobs = await likeliest(engine, cases.PARTS)
    assert prompt == golden(f"{name} prompt").tolist()
    assert np.abs(logprobs - np.take_along_axis(golden(f"{name} logprobs"), tokens, 1)).max() < tolerance


@pytest.mark.anyio
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["gguf", "smolvlm"])
async def test_two_pictures_with_text_between_agree_with_transformers(tmp_path, monkeypatch, kind, backend):
    tolerance = 3e-3 if backend in ("reference", "cpu") else 2e-2  # the GPUs multiply in half precision
    await check_against_transformers(tmp_path, monkeypatch, kind, backend, tolerance)


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["folder", "pack"])
async def test_a_folder_and_an_mlx_pack_hold_their_own_tower(tmp_path, monkeypatch, kind):
    await check_against_transformers(tmp_path, monkeypatch, kind, "reference", 3e-3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_tower_in_8_bits_or_16_is_near_the_one_in_32(tmp_path, backend):
    model, opened = files.write_seeing_model(tmp_path), open_for_test(backend)

    def rows(format):
        tower = load_model(
            model, mmproj=files.write_mmproj(tmp_path / f"{format}.gguf", format=format)
        ).vision.tower
        ops = opened.load_layers(tower.layers)
        try:
            return tower.encode(ops, files.noise(96, 64), lambda: None)
        finally:
            ops.close()

    exact = rows("F32")
    assert 0 < relative_error(rows("BF16"), exact) < 0.01
    assert 0 < relative_error(rows("Q8_0"), exact) < 0.03


@pytest.mark.slow
@pytest.mark.anyio
async def test_smolvlm_agrees_with_transformers_and_names_a_circles_colour():
    """A view takes seconds. The red circle is asked about from the cache, and the blue one is one view."""
    blue, options = (
        (cases.circle("blue", (256, 256)), cases.SMOLVLM_PARTS[1]),
        {"temperature": 0, "max_tokens": 12},
    )
    async with Engine(cases.SMOLVLM, backend="cpu", threads=1) as engine:
        prompt, tokens, logprobs = await likeliest(engine, cases.SMOLVLM_PARTS)
        answers = [await engine.chat(cases.asking(*cases.SMOLVLM_PARTS), **options)]
    async with Engine(cases.SMOLVLM, backend="cpu", threads=1, picture_tokens=64) as engine:
        answers.append(await engine.chat(cases.asking(*blue), **options))
    assert prompt == golden("real prompt").tolist()
    theirs = [
        dict(zip(*step, strict=True))
        for step in zip(golden("real tokens"), golden("real logprobs"), strict=True)
    ]
    expected = [[step[token] for token in own] for step, own in zip(theirs, tokens, strict=True)]
    assert np.abs(logprobs - expected).max() < 0.05
    assert ["red" in each.text.lower() for each in answers] == [True, False]
    assert "blue" in answers[1].text.lower() and not answers[1].text.startswith(" ")


def test_pictures_are_sized_as_transformers_sizes_them():
    qwen, smolvlm = Qwen35Sight(32, 64 * 32**2, 1024), SmolVlmSight(64, 512, 2048)
    for size, resized, (views, rows, columns) in zip(
        cases.SHAPES, golden("shapes qwen35"), golden("shapes smolvlm"), strict=True
    ):
        picture = Picture(size, lambda: files.noise(8, 8))
        assert [view.size for view in qwen.views(picture)] == [tuple(resized)]
        assert qwen.write(picture).count(qwen.placeholder) == math.prod(resized // 32)
        assert smolvlm.write(picture).count(smolvlm.placeholder) == 64 * views
        assert f"<row_{rows}_col_{columns}>{'<image>' * 64}\n\n" in smolvlm.write(picture)


@pytest.mark.parametrize("kind", ["gguf", "smolvlm"])
@pytest.mark.parametrize("most", [4, 19, 20, 100])
def test_no_picture_takes_more_than_picture_tokens(tmp_path, kind, most):
    sight = load_model(WRITERS[kind](tmp_path), picture_tokens=most).vision.tower.sight
    for size in cases.SHAPES:
        picture = Picture(size, lambda: files.noise(8, 8))
        tokens = sum(view.width * view.height // sight.cell**2 for view in sight.views(picture))
        assert 0 < tokens == sight.write(picture).count(sight.placeholder) <= most


@pytest.mark.parametrize(
    ("names", "found"),
    [
        (["m-mmproj-BF16", "m-mmproj-Q8_0", "m-PQ2_0-mtp"], "m-mmproj-Q8_0"),
        (["mmproj-F32", "mmproj-F16", "._mmproj-Q8_0"], "mmproj-F16"),
        (["other-Q8_0", "mmproj-other-Q8_0", "MMPROJ-M-f16"], "MMPROJ-M-f16"),
        (["other-Q8_0", "m.mmproj"], "m.mmproj"),
        (["other-Q8_0", "mmproj-F16"], None),
        (["m-2-Q2_0", "m-2-mmproj-Q8_0"], None),
    ],
)
def test_a_projector_goes_by_its_models_name_unless_that_model_is_alone(names, found):
    assert projector_of("m-Q2_0.gguf", [f"{name}.gguf" for name in ("m-Q2_0", *names)]) == (
        found and f"{found}.gguf"
    )


@pytest.mark.parametrize("place", ["", "F32/"])
def test_a_projector_is_downloaded_with_its_model(tmp_path, place):
    with installed_hub(tmp_path) as hub:
        path = files.write_seeing_model(hub / "owner/repo")
        (path.parent / place).mkdir(exist_ok=True)
        path.rename(path.parent / place / path.name)
        files.write_mmproj(path.with_name("tiny-mmproj-Q8_0.gguf"), format="Q8_0")
        assert load_model("owner/repo", picture_tokens=0).vision is None
        assert not any("mmproj" in name for name in hub.sent)
        assert load_model("owner/repo").vision.path.name == "tiny-mmproj-Q8_0.gguf"
        assert "tiny-mmproj-F32.gguf" not in hub.sent
        assert (
            load_model("owner/repo", mmproj="owner/repo:tiny-mmproj-F32.gguf").vision.path.name
            == "tiny-mmproj-F32.gguf"
        )


def test_a_folders_preprocessor_is_downloaded_with_it(tmp_path):
    with installed_hub(tmp_path) as hub:
        files.write_smolvlm_folder(hub / "owner/repo")
        assert load_model("owner/repo").vision.tower.sight.longest_edge == 252


def test_ollamas_projector_is_a_layer_of_its_manifest(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    model, layers = files.write_seeing_model(tmp_path / "blobs"), []
    for digit, kind, path in (1, "model", model), (2, "projector", model.with_name("tiny-mmproj-F32.gguf")):
        path.rename(path.with_name(f"sha256-{str(digit) * 64}"))
        layers.append(
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{str(digit) * 64}"}
        )
    (manifest := tmp_path / "manifests/registry.ollama.ai/library/tiny/latest").parent.mkdir(parents=True)
    manifest.write_text(json.dumps({"layers": layers}))
    assert load_model("tiny").vision.path.name == f"sha256-{'2' * 64}"


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"width": 64}, r"'mm.2.weight' has shape \(64, 384\)"),
        ({"metadata": {"clip.projector_type": "gemma3"}}, "'gemma3' is not supported"),
        ({"metadata": {"clip.projector_type": "idefics3"}}, "for a llama model"),
        ({"metadata": {"clip.vision.patch_size": 0}}, "patch_size"),
        ({"metadata": {"clip.vision.attention.head_count": 7}}, "7 heads"),
        ({"edit": lambda each: each | {"v.deepstack.0.norm.bias": each["mm.0.bias"]}}, "has no place"),
        (
            {"edit": lambda each: {k: v for k, v in each.items() if k != "mm.0.bias"}},
            "'mm.0.bias' is missing",
        ),
    ],
)
def test_a_wrong_projector_is_refused_if_it_was_named_and_otherwise_left_out(tmp_path, options, problem):
    model, lines = files.write_seeing_model(tmp_path), []
    projector = files.write_mmproj(tmp_path / "tiny-mmproj-F32.gguf", **options)
    with pytest.raises(ModelError, match=problem) as caught:
        load_model(model, mmproj=projector)
    assert load_model(model, notify=lines.append).vision is None
    assert lines == [f"The model will read only text, because of {caught.value}"]
    assert load_model(model, picture_tokens=0, notify=pytest.fail).vision is None


def test_other_rope_sections_leave_only_text_even_after_converting(tmp_path):
    sections, lines = {"qwen35.rope.dimension_sections": np.int32([4, 2, 2, 0])}, []
    model, folder = (
        files.write_seeing_model(tmp_path, metadata=sections),
        files.write_seeing_folder(tmp_path / "folder"),
    )
    (config := folder / "config.json").write_text(config.read_text().replace("[3, 3, 2]", "[4, 2, 2]"))
    convert_model(folder, converted := tmp_path / "tiny-F16.gguf", "f16", notify=lambda _: None)
    assert not any(load_model(each, notify=lines.append).vision for each in (model, folder, converted))
    assert sum("sections are [4, 2, 2]; only [3, 3, 2]" in line for line in lines) == 3


def test_a_model_is_no_projector(tmp_path):
    with pytest.raises(ModelError, match="not an mmproj file"):
        load_model(files.write_seeing_model(tmp_path), mmproj=write_tiny_model(tmp_path / "other.gguf"))


def test_an_older_projector_has_up_and_down_the_wrong_way_round(tmp_path):
    def swapped(tensors):
        return {
            name.replace(*("_up", "_down")[:: 1 if "_up" in name else -1]): each
            for name, each in tensors.items()
        }

    _, tensors = gguf_tower(files.write_mmproj(tmp_path / "old.gguf", edit=swapped))
    assert [tensors[f"v.blk.1.ffn_up.{part}"].shape for part in ("weight", "bias")] == [(80, 96), (80,)]


def test_validating_covers_the_tower_and_converting_says_that_it_does_not(tmp_path):
    damage = {"mm.2.weight": np.full((128, 384), np.nan, np.float32)}
    projector = files.write_mmproj(tmp_path / "mmproj.gguf", edit=lambda tensors: tensors | damage)
    lines, folder = [], files.write_seeing_folder(tmp_path / "folder")
    convert_model(folder, tmp_path / "model.gguf", "f16", notify=lines.append)
    assert "The vision tower is left out" in lines[0]
    (problem,) = find_damage(load_model(tmp_path / "model.gguf", mmproj=projector).tensors)
    assert "'mm.2.weight'" in problem
