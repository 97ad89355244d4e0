"""Finding a model's parts, and refusing those that are missing or do not fit."""

import json
import shutil

import numpy as np
import pytest

from shohin.errors import ModelError
from shohin.image.model import read_image_model
from shohin.image.settings import DEFAULT_IMAGE_MODEL, ImageSettings
from shohin.kernels.backend import no_progress
from shohin.kernels.weights import unpack_codes
from tests.support.hub import installed_hub
from tests.support.image_packs import DIT, TEXT_ENCODER, VAE, WEIGHTS, write_tiny_pack
from tests.support.model_files import write_tiny_folder

pytestmark = pytest.mark.image


def read(model=DEFAULT_IMAGE_MODEL, progress=no_progress, **overrides):
    settings = ImageSettings(model=str(model), **{name: str(value) for name, value in overrides.items()})
    return read_image_model(settings, progress, pytest.fail)


def low_bit_layouts(model):
    layouts = {weight.layout for layer in model.dit.layers for weight in layer.weights}
    return {(layout.bits, layout.has_offsets) for layout in layouts if layout.block}


@pytest.fixture
def copy(pack, tmp_path):
    return shutil.copytree(pack, tmp_path / "copy")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_tiny_pack(tmp_path_factory.mktemp("other"), bits=1, vocab_size=320, vae_groups=32, seed=1)


@pytest.fixture
def hub(pack, tmp_path):
    with installed_hub(tmp_path) as hub:
        shutil.copytree(pack, hub / DEFAULT_IMAGE_MODEL)
        yield hub


def fetched(hub):
    snapshots = hub.root.parent.glob("cache/*/snapshots/*")
    return {path.relative_to(each).as_posix() for each in snapshots for path in each.rglob("*.*")}


def test_low_bit_packs_get_the_symmetric_layouts(pack, other):
    assert low_bit_layouts(read(pack)) == {(2, False)}
    assert low_bit_layouts(read(other)) == {(1, False)}


def test_the_default_model_is_fetched_sparingly_and_then_found_offline(hub):
    assert read().name == DEFAULT_IMAGE_MODEL
    assert fetched(hub) == {
        *(f"{DIT}/{name}" for name in ("config.json", "quantization_config.json", WEIGHTS)),
        *(f"{TEXT_ENCODER}/{name}" for name in ("config.json", "tokenizer.json", "model.safetensors")),
        *(f"{VAE}/{name}" for name in ("config.json", WEIGHTS)),
    }
    hub.go_down()
    assert read().name == DEFAULT_IMAGE_MODEL


def test_an_interrupted_download_is_finished_next_time(hub):
    def interrupt(task, done, total):
        if "quantization_config" in task:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        read(progress=interrupt)
    assert low_bit_layouts(read()) == {(2, False)}


def test_an_override_may_be_a_repository_and_spares_the_download_of_its_part(hub, other):
    shutil.copytree(other / VAE, hub / "a/decoder")
    shutil.copytree(other, hub / "a/binary")
    model = read(vae="a/decoder", dit="a/binary")
    assert low_bit_layouts(model) == {(1, False)}
    assert np.array_equal(model.vae.latent_mean, read(other).vae.latent_mean)
    assert not any(name.startswith(f"{VAE}/") for name in fetched(hub))


def test_a_bad_override_is_refused_before_anything_is_fetched(hub):
    with pytest.raises(ModelError, match=r"'nowhere\.safetensors' is not a file"):
        read(vae="nowhere.safetensors")
    assert not fetched(hub)


def test_a_repository_that_is_no_pack_is_refused(hub):
    write_tiny_folder(hub / "a/chat")
    with pytest.raises(ModelError, match="a/chat: the diffusion transformer is missing"):
        read("a/chat")
    with pytest.raises(ModelError, match="without ':q4'"):
        read(f"{DEFAULT_IMAGE_MODEL}:q4")


def test_an_override_may_be_a_pack_a_folder_or_a_file(pack, other, tmp_path):
    lone = shutil.copy(other / VAE / WEIGHTS, tmp_path / "decoder.SafeTensors")
    model = read(pack, dit=other, text_encoder=other / TEXT_ENCODER, vae=lone)
    assert (low_bit_layouts(model), model.text_encoder.vocab_size) == ({(1, False)}, 320)
    assert np.array_equal(model.vae.latent_mean, read(other).vae.latent_mean)


def test_a_named_text_encoder_is_not_swapped_for_its_neighbour(copy, other):
    named = shutil.copy(other / TEXT_ENCODER / "model.safetensors", copy / TEXT_ENCODER / "tuned.safetensors")
    with pytest.raises(ModelError, match=r"tuned\.safetensors: a text encoder needs a folder of its own"):
        read(copy, text_encoder=named)
    (copy / TEXT_ENCODER / "model.safetensors").unlink()
    assert read(copy, text_encoder=named).text_encoder.vocab_size == 320


def test_other_files_beside_a_part_are_left_alone(pack, copy):
    shutil.copy(copy / VAE / WEIGHTS, copy / VAE / "another_form.safetensors")
    assert len(read(copy).vae.layers) == len(read(pack).vae.layers)


def test_a_ternary_transformer_stored_as_floats_is_packed_again(pack, tmp_path):
    def unpack(part, tensors):
        for name in [name for name in tensors if part == DIT and name.endswith(".scales")]:
            scales, weight = tensors.pop(name), name.replace(".scales", ".weight")
            del tensors[name.replace(".scales", ".biases")]
            levels = unpack_codes((tensors[weight].view(np.uint8),), (2,)) - 1.0
            tensors[weight] = levels.astype(scales.dtype) * scales.repeat(128, axis=1)

    (write_tiny_pack(tmp_path, edit=unpack) / DIT).rename(tmp_path / "transformer")
    unpacked, packed = read(tmp_path), read(pack)
    assert low_bit_layouts(unpacked) == {(2, False)}
    for ours, theirs in zip(unpacked.dit.layers, packed.dit.layers, strict=True):
        assert np.array_equal(ours.weights[0].to_floats(), theirs.weights[0].to_floats())


def test_the_tokenizer_may_be_in_a_folder_of_its_own(pack, copy):
    (copy / TEXT_ENCODER / "tokenizer.json").unlink()
    assert read(copy).prompts.read("hello") == read(pack).prompts.read("hello")
    shutil.rmtree(copy / "tokenizer")
    with pytest.raises(ModelError, match="the tokenizer is missing"):
        read(copy)


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        (f"{DIT}/{WEIGHTS}", f"the diffusion transformer is missing.*{DIT}/"),
        (f"{TEXT_ENCODER}/model.safetensors", "the text encoder is missing"),
        (f"{VAE}/{WEIGHTS}", "the VAE is missing"),
        (f"{DIT}/config.json", r"config\.json: No such file"),
        (f"{DIT}/quantization_config.json", r"quantization_config\.json: No such file"),
    ],
)
def test_a_missing_part_is_named(copy, missing, message):
    (copy / missing).unlink()
    with pytest.raises(ModelError, match=message):
        read(copy)


@pytest.mark.parametrize(
    ("part", "name", "change", "message"),
    [
        (DIT, "proj_out.weight", lambda values: values[:64], r"\(64, 128\) where the model needs \(128, 128"),
        (DIT, "transformer_blocks.1.attn.norm_k.weight", None, "is missing"),
        (DIT, "x_embedder.bias", lambda _: np.zeros(128, np.float32), "has no place"),
        (TEXT_ENCODER, "model.layers.3.self_attn.q_norm.weight", lambda values: values[:8], "has shape"),
        (VAE, "decoder.conv_in.weight", lambda values: values[..., :2], r"has shape \(64, 32, 3, 2\)"),
        (VAE, "decoder.up_blocks.2.resnets.0.conv_shortcut.bias", None, "is missing"),
        (VAE, "bn.running_var", lambda values: -values, "negative"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, part, name, change, message):
    def edit(which, tensors):
        if which == part:
            values = tensors.pop(name, None)
            tensors.update({name: change(values)} if change else {})

    with pytest.raises(ModelError, match=f"{part}.*: tensor '{name}' .*{message}"):
        read(write_tiny_pack(tmp_path, edit=edit))


@pytest.mark.parametrize(
    ("file", "fields", "message"),
    [
        (f"{DIT}/config.json", {"_class_name": "FluxTransformer2DModel"}, "FluxTransformer2DModel"),
        (f"{DIT}/config.json", {"axes_dims_rope": [8, 8, 8, 8]}, "does not add up"),
        (f"{DIT}/config.json", {"num_single_layers": 2**30}, r"single_transformer_blocks\.2\..* is missing"),
        (f"{DIT}/quantization_config.json", {"bits": 1}, "do not hold"),
        (f"{VAE}/config.json", {"norm_num_groups": 7}, "do not divide into 7 groups"),
    ],
)
def test_a_wrong_config_is_named(copy, file, fields, message):
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | fields))
    with pytest.raises(ModelError, match=message):
        read(copy)


def test_parts_that_do_not_fit_are_refused(pack, tmp_path):
    with pytest.raises(ModelError, match="gives 96 values a token, but the diffusion transformer takes 192"):
        read(pack, text_encoder=write_tiny_folder(tmp_path / "narrow", layers=27, hidden=32, inner=32))
    with pytest.raises(ModelError, match="at least 27 layers, not a qwen3 model of 2"):
        read(pack, text_encoder=write_tiny_folder(tmp_path / "shallow"))
    with pytest.raises(ModelError, match="not a pack's folder"):
        read(pack / VAE / WEIGHTS)
