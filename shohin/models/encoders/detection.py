"""Telling an encoder from a model that generates. A Qwen3 may be either."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shohin.errors import ModelError
from shohin.models.architectures import BERT_FAMILY
from shohin.models.files import read_json
from shohin.models.gguf.reader import read_metadata, split_names
from shohin.models.huggingface.checkpoint import CONFIG_FILE

MODULES_FILE = "modules.json"  # of sentence-transformers


def is_encoder(path: Path) -> bool:
    """`path` is a GGUF file or a folder. No weights are read."""
    if not path.is_dir():
        return is_gguf_encoder(read_metadata(path.with_name(split_names(path.name)[0])))
    config = read_json(path / CONFIG_FILE, dict[str, Any])
    if config.get("model_type") == "qwen3":
        return (path / MODULES_FILE).exists() or is_classifier(config)
    return config.get("model_type") in BERT_FAMILY


def is_gguf_encoder(metadata: Mapping[str, Any]) -> bool:
    architecture, pooling = str(metadata.get("general.architecture")), metadata.get("qwen3.pooling_type")
    return architecture in BERT_FAMILY or (isinstance(pooling, int) and pooling > 0)


def is_classifier(config: Mapping[str, Any]) -> bool:
    return "ForSequenceClassification" in str(config.get("architectures"))


def cannot_generate(path: Path) -> ModelError:
    return ModelError(f"{path}: it embeds or reranks, and cannot generate; open it with shohin.Encoder")
