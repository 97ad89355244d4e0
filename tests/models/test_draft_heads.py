"""A draft head as the engine runs it, against transformers."""

from contextlib import closing
from time import perf_counter

import numpy as np
import pytest

from shohin import EngineSettings
from shohin.actors.crew import Crew
from shohin.actors.post import Post
from shohin.kernels.backend import no_progress
from shohin.kernels.batch import Span
from shohin.models import load_model
from shohin.models.export import convert_model
from shohin.models.files import names_under
from shohin.models.huggingface.checkpoint import HEAD_FILE
from shohin.models.selection import model_files
from shohin.models.validation import find_damage
from shohin.runtime.sizing import choose_capacity
from shohin.runtime.speculation.guesser import DraftKv, Question, Reading
from tests.support.backends import BACKENDS, open_for_test
from tests.support.conformance import GREEDY, error
from tests.support.draft_heads import (
    BLOCK,
    DRAFTED,
    head_tensors,
    write_folder_with_head,
    write_pack_with_head,
    write_with_head,
)
from tests.support.model_cases import GOLDEN, PROMPT

LOGITS = dict(np.load(GOLDEN / "draft_head_logits.npz"))
TOLERANCES = {"reference": 2e-3, "cpu": 6e-2, "cuda": 6e-3, "mlx": 2e-3, "metal": 2e-2}
SETTINGS = EngineSettings(context_length=128, max_sequences=2, step_tokens=64, kv_memory="2MiB")
ON_EACH_BACKEND = pytest.mark.parametrize(
    "backend", [*BACKENDS, pytest.param("metal", marks=pytest.mark.mlx)]
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def tolerance(name):
    return TOLERANCES["metal" if name == "mlx" and open_for_test(name).device.is_metal else name]


def open_crew(model, name):
    backend = open_for_test(name)
    capacity = choose_capacity(SETTINGS, model, backend)
    return closing(Crew(Post(), model, None, backend, capacity, SETTINGS, no_progress, perf_counter))


def head_logits(model, backend, monkeypatch):
    """On its way through the prompt, the head makes a draft that is then rejected."""
    logits, kv = [], DraftKv("")
    monkeypatch.setattr("shohin.runtime.speculation.head.confidence", lambda row, *_: logits.append(row))
    with open_crew(model, backend) as crew:
        for start, end in (0, 64), (64, len(PROMPT) - 2), (len(PROMPT) - 2, len(PROMPT) - 1):
            crew.executor.run([Span.alone(model.network.kv_shape, PROMPT[start:end], start)])
            crew.guesser.follow([Reading(kv, PROMPT, start, crew.executor.hidden())])
            logits.clear()
            for count in range(len(DRAFTED) + 1) if start else ():
                crew.guesser.answer([Question(kv, PROMPT[: end + 1], DRAFTED[:count], GREEDY)])
    return logits


@ON_EACH_BACKEND
def test_its_logits_agree_over_the_likely_tokens_and_over_all(path, monkeypatch, backend):
    """Of the tokens in reach, only the first drafted one is not among the likely."""
    monkeypatch.setattr("shohin.models.draft_head.LIKELY_TOKENS", 128)
    monkeypatch.setattr("shohin.runtime.speculation.head._RECENT_TOKENS", 1)
    logits = head_logits(load_model(write_with_head(path, format="Q2_0")), backend, monkeypatch)
    assert [len(row) for row in logits] == [128, *[LOGITS["plain"].shape[1]] * 2]
    for row, expected in zip(logits, LOGITS["plain"], strict=True):
        assert error(row, expected[: len(row)]) < tolerance(backend)


@pytest.mark.parametrize("backend", ["reference", *BACKENDS[2:], pytest.param("cpu", marks=pytest.mark.slow)])
def test_it_may_be_rotated_and_have_tables_of_its_own(path, monkeypatch, backend):
    model = load_model(write_with_head(path, head_tensors(own_tables=True), rotated=True, format="Q2_0"))
    assert error(np.array(head_logits(model, backend, monkeypatch)), LOGITS["rotated"]) < tolerance(backend)


@pytest.mark.parametrize("backend", ["reference", BACKENDS[-1]])
def test_an_mlx_pack_has_it_in_a_file_of_its_own(tmp_path, monkeypatch, backend):
    model = load_model(write_pack_with_head(tmp_path))
    assert error(np.array(head_logits(model, backend, monkeypatch)), LOGITS["plain"]) < tolerance(backend)
    assert HEAD_FILE in model_files(names_under(tmp_path), tmp_path.joinpath, None)


def test_a_folder_has_it_among_its_weights(tmp_path, monkeypatch):
    model = load_model(write_folder_with_head(tmp_path), notify=pytest.fail)
    assert error(np.array(head_logits(model, "reference", monkeypatch)), LOGITS["plain"]) < tolerance(
        "reference"
    )


def test_a_pack_does_without_a_head_that_was_never_fetched(tmp_path):
    lines = []
    (write_pack_with_head(tmp_path) / HEAD_FILE).write_text("version https://git-lfs.github.com/spec/v1")
    assert load_model(tmp_path, notify=lines.append).draft_head is None
    assert lines[0].startswith("Not using the draft head, because") and "mtp-v2-head" in lines[0]


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_the_target_has_the_same_bits_and_gives_each_spans_states_in_order(path, backend):
    model = load_model(write_with_head(path, format="Q2_0"))
    kv = model.network.kv_shape
    long, short = Span.alone(kv, PROMPT[:40], 0, [GREEDY]), Span.alone(kv, PROMPT[:3], 0, [GREEDY] * 2)
    apart = kv.sequence_bytes(40)
    short.pages = [page + apart for page in short.pages]
    short.slot = type(short.slot)([page + apart for page in short.slot.pages], 0, 3)
    with open_crew(model, backend) as crew:
        crew.executor.run([long, short])
        logits, hidden = [crew.executor.logits(row) for row in range(3)], crew.executor.hidden()
    device = open_for_test(backend)
    with closing(device.load(model.network, choose_capacity(SETTINGS, model, device).limits)) as plain:
        plain.run([long, short])
        limit = tolerance(backend) if backend == "mlx" else 0  # whose products depend on their number of rows
        assert error(np.array(logits), np.array([plain.logits(row) for row in range(3)])) <= limit
        assert len(hidden) == 43 and error(hidden[[39, 41, 42]], plain.hidden()) <= limit


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"nextn.hnorm.weight": None}, f"'{BLOCK}nextn.hnorm.weight' is missing"),
        ({"nextn.eh_proj.weight": np.ones((128, 128), np.float32)}, "where the model needs (128, 256)"),
        ({"ffn_gate_inp.weight": np.ones(128, np.float32)}, "has no place"),
    ],
)
def test_a_model_does_without_a_faulty_head(path, change, cause):
    head, lines = {name: each for name, each in (head_tensors() | change).items() if each is not None}, []
    assert load_model(write_with_head(path, head), notify=lines.append).draft_head is None
    assert len(lines) == 1 and cause in lines[0]


def test_validating_reads_the_head_and_converting_says_that_it_drops_it(path):
    head, lines = head_tensors(), []
    head["attn_k.weight"][:] = 0
    model = load_model(write_with_head(path, head), notify=pytest.fail)
    assert [BLOCK + "attn_k" in line for line in find_damage(model.tensors)] == [True]
    convert_model(path, converted := path.with_name("converted.gguf"), "f32", notify=lines.append)
    assert lines == ["The draft head is left out"] and load_model(converted).draft_head is None
