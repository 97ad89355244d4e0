"""An encoder's files: older forms of them, and those that must be refused."""

import json

import pytest

from shohin.errors import ModelError
from shohin.models.encoder import load_encoder
from shohin.models.encoders.detection import is_encoder
from tests.support.encoders import write_encoder
from tests.support.model_files import write_tiny_folder, write_tiny_model

POOLING = "1_Pooling/config.json"


def edited(folder, file, change):
    """`change` is None to delete the file, a dict of fields, or its new content. It gets a BOM."""
    path = folder / file
    if change is None:
        path.unlink()
    else:
        content = (
            json.loads(path.read_text(encoding="utf-8")) | change if isinstance(change, dict) else change
        )
        path.write_text(json.dumps(content), encoding="utf-8-sig")
    return folder


def test_a_qwen3_is_an_encoder_only_if_its_files_say_so(tmp_path):
    assert all(is_encoder(write_encoder(name, tmp_path)) for name in ("qwen3", "qwen3.gguf", "distilbert"))
    plain = write_tiny_model(tmp_path / "chat.gguf"), write_tiny_folder(tmp_path / "chat")
    assert not any(map(is_encoder, plain))
    assert [load_encoder(path, pooling="last").dimensions for path in plain] == [128, 128]


def test_the_older_files_of_sentence_transformers_are_read(tmp_path):
    folder = write_encoder("bert", tmp_path)
    edited(
        folder,
        POOLING,
        {"pooling_mode": None, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
    )
    edited(folder, "sentence_bert_config.json", {"max_seq_length": 50, "do_lower_case": True})
    recipe = load_encoder(folder).recipe
    assert (recipe.pooling, recipe.normalises, recipe.context_length, recipe.lowercases) == (
        "first",
        True,
        50,
        True,
    )
    recipe = load_encoder(edited(folder, "modules.json", None)).recipe
    assert (recipe.pooling, recipe.normalises) == ("mean", False)


@pytest.mark.parametrize(
    ("name", "file", "change", "message"),
    [
        ("bert", POOLING, None, "No such file"),
        ("bert", POOLING, {"pooling_mode": ["mean", "max"]}, "pooling by 'mean and max'"),
        ("bert", "modules.json", [{"type": "models.SpladePooling"}], "stage 'SpladePooling'"),
        ("bert", "modules.json", [{"type": "Pooling", "path": "../other"}], "outside its folder"),
        ("bert", "modules.json", [{"type": "Transformer"}, {"type": "Normalize"}], "no Pooling stage"),
        ("bert", "config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", "config.json", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("bert", "config.json", {"model_type": "mpnet"}, "'mpnet' is not supported"),
        ("bert", "config.json", {"num_hidden_layers": 1}, "has no place"),
        ("bert", "config.json", {"num_attention_heads": 4}, "head size 16"),
        ("bert", "config.json", {"max_position_embeddings": 500}, "128 positions"),
        ("bert", "tokenizer.json", {"model": {"vocab": 7}}, "tokenizer.json"),
        ("distilbert", POOLING, {"include_prompt": False}, "leaves out the prompt"),
        ("distilbert", "2_Dense/config.json", {"activation_function": "ReLU"}, "activation 'ReLU'"),
        ("qwen3", "config.json", {"is_causal": False}, "not causal"),
        ("qwen3-reranker", "tokenizer_config.json", {"chat_template": "Rate it"}, "not Qwen3-Reranker's"),
        ("qwen3-reranker", "1_LogitScore/config.json", {"true_token_id": 9999}, "no rows for the answers"),
    ],
)
def test_what_would_give_other_results_is_refused(tmp_path, name, file, change, message):
    with pytest.raises(ModelError, match=message):
        load_encoder(edited(write_encoder(name, tmp_path), file, change))


def test_a_reranker_needs_its_whole_head(tmp_path):
    with pytest.raises(ModelError, match="pooler is missing"):
        load_encoder(write_encoder("bert-reranker.gguf", tmp_path))
    with pytest.raises(ModelError, match="no classifier"):
        load_encoder(write_encoder("bert", tmp_path), pooling="rank")
