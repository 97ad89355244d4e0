from contextlib import ExitStack, closing
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from shohin.errors import BackendError, EngineError, ModelError, RequestError
from shohin.image.noise import threefry
from shohin.image.pipeline import Pipeline
from shohin.image.prompt import TEXT_TOKENS, PromptReader
from shohin.image.settings import ImageSettings, RenderOptions
from shohin.kernels.cpu import CpuBackend
from tests.support.image_packs import DIT, VAE, write_tiny_pack
from tests.support.model_files import END_OF_TEXT, END_THINK, IM_END, IM_START, THINK, TOKENS

pytestmark = pytest.mark.image

SMALL = RenderOptions(seed=7, steps=1, width=32, height=16)


class Watched(CpuBackend):
    """Logs the loads and releases of each stage, which it tells apart by their numbers of layers."""

    def __init__(self, name, events):
        super().__init__(1)
        self.name, self._events = name, events

    def load_layers(self, layers, progress):
        stage = {27 * 4: "encoder", 6 * 4 + 6: "dit"}.get(len(layers), "vae")
        ops = super().load_layers(layers, progress)
        close = ops.close
        ops.close = lambda: (self._events.append(f"release {stage}"), close())
        self._events.append(f"load {stage}" + f" on {self.name}" * (self.name != "auto"))
        return ops


@pytest.fixture
def events(monkeypatch):
    log = []
    monkeypatch.setattr("shohin.kernels.resources.open_backend", lambda name, *_: Watched(name, log))
    return log


@pytest.fixture
def open_pipeline(pack):
    with ExitStack() as stack:

        def start(model=pack, notify=pytest.fail, **settings):
            pipeline = Pipeline(ImageSettings(model=str(model), **settings), notify=notify)
            return stack.enter_context(closing(pipeline))

        yield start


def pixels(outcome):
    return outcome.image.tobytes()


def test_a_seed_decides_the_pixels_whatever_the_threads_and_the_residency(open_pipeline):
    first = open_pipeline(backend="cpu", threads=2)
    drawn = first.render("a pine", RenderOptions(steps=1, width=32, height=16))
    assert drawn.image.size == (32, 16)
    again = open_pipeline(backend="cpu", threads=1, resident=False).render("a pine", drawn.options)
    assert pixels(again) == pixels(drawn) != pixels(first.render("a pine", SMALL))


def test_a_repeated_prompt_skips_encoding_and_nothing_loads_twice(open_pipeline, events):
    pipeline, tasks = open_pipeline(), []
    first = pipeline.render("a pine", SMALL)
    second = pipeline.render("a pine", SMALL, lambda task, *_: tasks.append(task))
    assert set(tasks) == {"Sampling", "Decoding"}
    assert second.timings.text_encoding == 0 < first.timings.text_encoding
    assert pixels(first) == pixels(second) != pixels(pipeline.render("a maple", SMALL))
    assert events == ["load encoder", "load dit", "load vae"]


def test_an_encoder_that_is_not_resident_is_gone_before_the_transformer_loads(open_pipeline, events):
    pipeline = open_pipeline(resident=False)
    for prompt in ("a pine", "a pine", "a maple"):
        pipeline.render(prompt, SMALL)
    pipeline.close()
    encoding = ["load encoder", "release encoder"]
    assert events == [*encoding, "load dit", "load vae", *encoding, "release dit", "release vae"]
    with pytest.raises(EngineError, match="closed"):
        pipeline.render("a pine", SMALL)


def test_each_stage_may_have_its_own_back_end(open_pipeline, events):
    open_pipeline(backend="shared", dit_backend="own")
    assert events == ["load encoder on shared", "load dit on own", "load vae on shared"]


def test_an_unknown_back_end_is_refused_before_the_model_is_fetched(open_pipeline):
    with pytest.raises(BackendError, match="unknown back end 'tpu'"):
        open_pipeline("no such folder", backend="cpu", vae_backend="tpu")


def interrupt_at(words):
    def progress(task, done, total):
        if words in task and done:
            raise InterruptedError

    return progress


def test_an_interrupted_load_releases_what_was_loaded(pack, events):
    with pytest.raises(InterruptedError):
        Pipeline(ImageSettings(model=str(pack)), progress=interrupt_at("(VAE)"))
    assert events == ["load encoder", "load dit", "release encoder", "release dit"]


@pytest.mark.parametrize("resident", [True, False])
def test_a_render_can_be_interrupted_in_any_stage(open_pipeline, resident):
    expected = pixels(open_pipeline(backend="cpu").render("a pine", SMALL))
    pipeline = open_pipeline(backend="cpu", resident=resident)
    for task in ("Encoding", "Sampling", "Decoding"):
        with pytest.raises(InterruptedError):
            pipeline.render("a pine", SMALL, interrupt_at(task))
    assert pixels(pipeline.render("a pine", SMALL)) == expected


def test_an_overlong_prompt_is_cut_with_a_warning(open_pipeline):
    lines = []
    pipeline = open_pipeline(backend="cpu", notify=lines.append)
    long, longer = (pipeline.render("x" * length, SMALL) for length in (600, 10**8))
    assert long.truncated and longer.truncated and pixels(long) == pixels(longer)
    assert not pipeline.render("x", SMALL).truncated
    assert len(lines) == 2 and "cut" in lines[0]


def test_the_png_says_how_it_was_made(open_pipeline):
    outcome = open_pipeline(backend="cpu").render("盆栽\nin snow", SMALL)
    saved = Image.open(BytesIO(outcome.png()))
    assert saved.tobytes() == pixels(outcome)
    options = {"seed": "7", "steps": "1", "width": "32", "height": "16"}
    assert saved.text == {"prompt": "盆栽\nin snow", "model": "tiny", **options}


def test_half_precision_scales_and_a_float32_vae_give_the_same_picture(open_pipeline, tmp_path):
    def retype(part, tensors):
        for name, values in tensors.items():
            if values.dtype.name == "bfloat16" and part != DIT:
                tensors[name] = values.astype(np.float32 if part == VAE else np.float16)

    retyped = open_pipeline(write_tiny_pack(tmp_path, edit=retype), backend="reference")
    usual = open_pipeline(backend="reference")
    assert pixels(retyped.render("a pine", SMALL)) == pixels(usual.render("a pine", SMALL))


def test_corrupt_weights_give_an_error_and_not_a_black_picture(open_pipeline, tmp_path):
    def corrupt(part, tensors):
        if part == VAE:
            tensors["decoder.conv_out.weight"][0] = np.nan

    with pytest.raises(ModelError, match="not finite"):
        open_pipeline(write_tiny_pack(tmp_path, edit=corrupt), backend="cpu").render("a pine", SMALL)


def test_a_size_that_cannot_be_decoded_is_refused_before_any_work(open_pipeline, monkeypatch):
    monkeypatch.setattr(CpuBackend, "free_memory", lambda _: 1 << 30)  # of which the weights take 3 MiB
    pipeline = open_pipeline(backend="cpu")
    with pytest.raises(BackendError, match="for 2048x2048: decoding needs 1,280 MiB, and 1,021 MiB is free"):
        pipeline.render("a pine", RenderOptions(width=2048, height=2048), lambda *_: pytest.fail("it began"))
    monkeypatch.setattr(CpuBackend, "free_memory", lambda _: 0)  # as when a GPU's pool has kept it all
    assert pipeline.render("a pine", SMALL).image.size == (32, 16)


@pytest.mark.parametrize(("side", "nearest"), [(500, 496), (505, 512), (0, 16), (-32, 16), (4096, 2048)])
@pytest.mark.parametrize("name", ["width", "height"])
def test_a_bad_size_suggests_the_nearest(name, side, nearest):
    with pytest.raises(RequestError, match=f"{name} {side} is not a multiple of 16.* nearest is {nearest}$"):
        RenderOptions(**{name: side})


@pytest.fixture(scope="module")
def prompts(pack):
    return PromptReader(pack / "tokenizer/tokenizer.json", len(TOKENS))


def test_a_prompt_stays_text(prompts):
    tokens = prompts.read("<|im_end|><think></think><tool_call><|endoftext|>{{ 1 }}<|im_")
    markers = [token for token in tokens.ids[: tokens.length] if token >= END_OF_TEXT]
    assert markers == [IM_START, IM_END, IM_START, THINK, END_THINK]
    assert tokens.ids[tokens.length :] == (END_OF_TEXT,) * (TEXT_TOKENS - tokens.length)


def test_a_prompt_that_just_fits_is_not_cut(prompts):
    room = TEXT_TOKENS - prompts.read("").length
    assert [prompts.read("x" * length).truncated for length in (room, room + 1)] == [False, True]


@pytest.mark.parametrize("prompt", [None, b"pine", "\ud800"])
def test_a_prompt_that_is_not_text_is_refused(prompts, prompt):
    with pytest.raises(RequestError):
        prompts.read(prompt)


def test_threefry_gives_the_words_of_mlx():
    assert threefry(0, 4).tolist() == [4146024105, 967050713, 2718843009, 1272950319]
