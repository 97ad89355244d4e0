"""Whole models against transformers and llama.cpp."""

import numpy as np
import pytest

from shohin.models import load_model
from tests.support import model_cases as cases
from tests.support.model_cases import HALF_PRECISION_KV, INT8_ACTIVATIONS, logits_of, relative_error
from tests.support.model_files import write_tiny_folder, write_tiny_model

GOLDEN = dict(np.load(cases.GOLDEN / "model_logits.npz"))

pytestmark = pytest.mark.parametrize("backend", ["reference", "cpu"])


@pytest.mark.parametrize("case", cases.FOLDERS)
def test_a_folder_agrees_with_transformers(tmp_path, case, backend):
    model = load_model(write_tiny_folder(tmp_path, **cases.FOLDERS[case]))
    assert relative_error(logits_of(model, backend), GOLDEN[f"transformers {case}"]) < HALF_PRECISION_KV


@pytest.mark.parametrize("case", cases.GGUFS)
def test_a_gguf_agrees_with_llama_cpp(tmp_path, case, backend):
    model = load_model(write_tiny_model(tmp_path / "model.gguf", **cases.GGUFS[case]))
    limit = INT8_ACTIVATIONS if "format" in cases.GGUFS[case] else HALF_PRECISION_KV
    assert relative_error(logits_of(model, backend), GOLDEN[f"llama.cpp {case}"]) < limit


def test_quantizing_at_load_stays_close(tmp_path, backend):
    model = load_model(write_tiny_folder(tmp_path, **cases.FOLDERS["qwen2"]), quantize="Q8_0")
    assert model.describe()["formats"]["Q8_0"] == 15
    assert model.network.head.weights[0] is model.network.embedding
    assert relative_error(logits_of(model, backend), GOLDEN["transformers qwen2"]) < INT8_ACTIVATIONS


@pytest.mark.slow
def test_smollm2_agrees_with_transformers(backend):
    logits = logits_of(load_model(cases.SMOLLM2), backend)[:, :: cases.SMOLLM2_STRIDE]
    assert relative_error(logits, GOLDEN["transformers smollm2"]) < HALF_PRECISION_KV


def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(tmp_path, backend):
    def with_copy(tensors):
        return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}

    tied = load_model(write_tiny_folder(tmp_path / "same", tied=True, edit=with_copy))
    assert tied.describe()["tied_head"]
    options = cases.FOLDERS["qwen3"] | {"config": {"tie_word_embeddings": True}}
    model = load_model(write_tiny_folder(tmp_path / "other", **options))
    assert relative_error(logits_of(model, backend), GOLDEN["transformers qwen3"]) < HALF_PRECISION_KV
