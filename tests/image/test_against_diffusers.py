"""Each stage against diffusers' float32 pipeline, and proof that the comparison catches the known traps."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from shohin.image import dit, dit_assembly, text_encoder, vae
from shohin.image.model import read_image_model
from shohin.image.noise import standard_normal, starting_latents
from shohin.image.pipeline import Pipeline
from shohin.image.schedule import noise_levels
from shohin.image.settings import ImageSettings, RenderOptions
from shohin.kernels.backend import no_progress
from shohin.kernels.reference import ReferenceBackend
from tests.support import image_cases as cases
from tests.support.backends import BACKENDS, open_for_test
from tests.support.image_packs import DIT, VAE, write_tiny_pack

pytestmark = pytest.mark.image

GATE = 0.999


def cosine(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = (each.astype(float).ravel() for each in (actual, expected))
    return actual @ expected / np.linalg.norm(actual) / np.linalg.norm(expected)


def read(folder):
    return read_image_model(ImageSettings(model=str(folder)), no_progress, pytest.fail)


def encode(model, backend):
    with closing(backend.load_layers(model.text_encoder.layers)) as ops:
        return model.text_encoder.encode(ops, model.prompts.read(cases.PROMPT), no_progress)


def text_score(text, golden):
    """The worst row's, since the padding's many rows would drown the prompt's."""
    return min(map(cosine, text[cases.TEXT_ROWS], golden["ternary.text"]))


def step_scores(model, backend, text, expected, levels=None):
    """Of what each step adds. The latents themselves are mostly the shared noise, and would flatter."""
    latents = starting_latents(cases.SEED, *expected[0].shape)
    levels = noise_levels(cases.STEPS, latents[..., 0].size) if levels is None else levels
    with closing(backend.load_layers(model.dit.layers)) as ops:
        actual = [latents, *model.dit.denoise(ops, text, latents, levels, no_progress)]
    return list(map(cosine, np.diff(actual, axis=0), np.diff(expected, axis=0)))


def image_score(pixels, golden, variant="ternary"):
    """Without each channel's mean, which would make unlike pictures seem alike."""
    expected = golden[f"{variant}.image"]
    return cosine(pixels - pixels.mean(axis=(0, 1)), expected - expected.mean(axis=(0, 1)))


def decoding_score(model, backend, golden):
    with closing(backend.load_layers(model.vae.layers)) as ops:
        return image_score(
            model.vae.decode(ops, golden["ternary.latents"][-1], no_progress).clip(-1, 1), golden
        )


@pytest.fixture(scope="module")
def packs(pack, tmp_path_factory):
    return {"ternary": pack, "binary": write_tiny_pack(tmp_path_factory.mktemp("binary"), bits=1)}


@pytest.fixture(scope="module")
def text(pack):
    return encode(read(pack), ReferenceBackend())


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return open_for_test(request.param)


def test_the_text_encoder(backend, pack, golden):
    assert text_score(encode(read(pack), backend), golden) >= GATE


@pytest.mark.parametrize("variant", cases.VARIANTS)
def test_each_step_of_the_transformer(backend, packs, variant, text, golden):
    assert min(step_scores(read(packs[variant]), backend, text, golden[f"{variant}.latents"])) >= GATE


def test_the_vae_in_several_bands(backend, pack, golden, monkeypatch):
    monkeypatch.setattr(vae, "BAND_VALUES", 1 << 19)
    assert decoding_score(read(pack), backend, golden) >= GATE


@pytest.mark.parametrize("variant", cases.VARIANTS)
def test_a_whole_render(backend, packs, variant, golden, monkeypatch):
    monkeypatch.setattr("shohin.kernels.resources.open_backend", lambda *_: backend)
    options = RenderOptions(seed=cases.SEED, steps=cases.STEPS, width=cases.WIDTH, height=cases.HEIGHT)
    with closing(Pipeline(ImageSettings(model=str(packs[variant])))) as pipeline:
        pixels = np.asarray(pipeline.render(cases.PROMPT, options).image)
    assert image_score(pixels, golden, variant) >= GATE
    worst = np.abs(pixels.astype(int) - golden[f"{variant}.image"]).max()
    assert worst <= (1 if backend.name == "reference" else 10)


@pytest.mark.parametrize(("steps", "tokens"), cases.SCHEDULES)
def test_the_schedule(golden, steps, tokens):
    np.testing.assert_allclose(noise_levels(steps, tokens), golden[f"levels.{steps}.{tokens}"], atol=1e-6)


@pytest.mark.parametrize("seed", cases.NOISE_SEEDS)
def test_noise_is_that_of_mlx(golden, seed):
    np.testing.assert_allclose(standard_normal(seed, cases.NOISE_COUNT), golden[f"noise.{seed}"], rtol=1e-6)


def test_noise_is_drawn_a_channel_at_a_time(golden):
    expected = golden["ternary.latents"][0]
    np.testing.assert_allclose(starting_latents(cases.SEED, *expected.shape), expected, rtol=1e-6)


# A trap is put back either by patching the code, or by changing the pack as a wrong reading of it would.


def patched(module, name, wrong):
    def install(monkeypatch):
        right = getattr(module, name)
        monkeypatch.setattr(module, name, (lambda *given: wrong(right, *given)) if callable(wrong) else wrong)

    return install


def misread(part, ending, change):
    def edit(name, tensors):
        for key in [key for key in tensors if name == part and key.rpartition(".")[0].endswith(ending)]:
            tensors[key] = change(key, tensors[key])

    return lambda monkeypatch: edit


def chunks(*order, axis=0):
    return lambda _, values: np.concatenate([np.split(values, len(order), axis)[n] for n in order], axis)


def unpermuted(monkeypatch):
    for name in ("pairs_to_halves", "vector_pairs_to_halves"):
        monkeypatch.setattr(dit_assembly, name, lambda values, size: values)


def patches_before_channels(unfold, latents):
    return unfold(latents.reshape(*latents.shape[:2], 4, -1).swapaxes(2, 3).reshape(latents.shape))


TEXT_TRAPS = {
    "padding attends to padding": patched(text_encoder, "_visible", lambda f, t: f(replace(t, length=512))),
    "attention is not causal": patched(text_encoder, "_visible", lambda f, t: np.full_like(f(t), t.length)),
    "the taps are a layer late": patched(text_encoder, "TAPS", (10, 19, 28)),
    "the empty thought is left out": lambda monkeypatch: monkeypatch.setattr(
        "shohin.image.prompt._TEMPLATE",
        r"{{ '<|im_start|>user\n' + messages[0].content + '<|im_end|>\n<|im_start|>assistant\n' }}",
    ),
}
DIT_TRAPS = {
    "the head takes shift before scale": misread(DIT, "norm_out.linear", chunks(1, 0)),
    "blocks take scale before shift": misread(DIT, "single_stream_modulation.linear", chunks(1, 0, 2)),
    "sines come before cosines": misread(DIT, "linear_1", chunks(1, 0, axis=1)),
    "the second half is the gate": misread(DIT, "linear_in", chunks(1, 0)),
    "the MLP comes before attention": misread(DIT, "attn.to_out", chunks(3, 0, 1, 2, axis=1)),
    "rope turns halves, as Qwen3's does": unpermuted,
    "columns come before rows": patched(dit, "_positions", lambda f, *size: f(*size)[:, [0, 2, 1, 3]]),
    "text has no positions": patched(dit, "_positions", lambda f, *size: f(*size) * [1, 1, 1, 0]),
}
VAE_TRAPS = {
    "the batch norm is skipped": misread(VAE, "bn", lambda key, values: np.full_like(values, "var" in key)),
    "a patch's pixels come before its channels": patched(vae, "_unfold_patches", patches_before_channels),
    "kernels are transposed": misread(VAE, "conv2", lambda _, v: v.swapaxes(2, 3) if v.ndim == 4 else v),
    "the padding is not zeros": patched(vae.Canvas, "_neighbours", lambda f, *given: f(*given).clip(0)),
}


@pytest.fixture
def trapped(request, pack, tmp_path, monkeypatch):
    edit = (TEXT_TRAPS | DIT_TRAPS | VAE_TRAPS)[request.param](monkeypatch)
    return read(write_tiny_pack(tmp_path, edit=edit) if edit else pack)


@pytest.mark.parametrize("trapped", TEXT_TRAPS, indirect=True)
def test_a_trap_in_the_text_encoder_is_caught(trapped, golden):
    assert text_score(encode(trapped, ReferenceBackend()), golden) < GATE


@pytest.mark.parametrize("trapped", DIT_TRAPS, indirect=True)
def test_a_trap_in_the_transformer_is_caught(trapped, text, golden):
    first_step = noise_levels(cases.STEPS, golden["ternary.latents"][0, ..., 0].size)[:2]
    assert step_scores(trapped, ReferenceBackend(), text, golden["ternary.latents"], first_step)[0] < GATE


@pytest.mark.parametrize("trapped", VAE_TRAPS, indirect=True)
def test_a_trap_in_the_vae_is_caught(trapped, golden):
    assert decoding_score(trapped, ReferenceBackend(), golden) < GATE


def test_dropping_the_padding_is_caught(pack, text, golden):
    assert min(step_scores(read(pack), ReferenceBackend(), text[:64], golden["ternary.latents"])) < GATE


def test_the_shift_of_the_scheduler_config_is_caught(pack, text, golden):
    even = np.linspace(1, 0, cases.STEPS + 1)
    levels = 3 * even / (1 + 2 * even)
    assert min(step_scores(read(pack), ReferenceBackend(), text, golden["ternary.latents"], levels)) < GATE
