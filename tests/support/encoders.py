"""Tiny encoders as sentence-transformers and llama.cpp's converter wrote them, and their outputs."""

import json
import zipfile
from functools import cache
from pathlib import Path

ARCHIVE = Path(__file__).parents[1] / "golden" / "encoders.zip"
TEXTS = [
    "The Licensor grants You a perpetual license.",
    "",
    "  Déjà vu, ÉCOLE;\tｆｕｌｌ width\n盆栽 🌳 ",
    "any",
    "Derivative Works shall not include works that remain separable from the Work. " * 30,
]
QUERY = "Who may copy the Work?"
EMBEDDERS = ["bert", "bert-cased", "xlm-roberta", "roberta", "distilbert", "qwen3"]
RERANKERS = ["bert-reranker", "xlm-roberta-reranker", "qwen3-reranker", "qwen3-classifier"]
IN_GGUF = [
    "bert-cased",
    "xlm-roberta",
    "roberta",
    "qwen3",
    "bert-reranker",
    "xlm-roberta-reranker",
    "qwen3-reranker",
]

REAL_EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
REAL_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def write_encoder(name, folder):
    """The folder of that name, or the GGUF file, within `folder`."""
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(folder, [each for each in archive.namelist() if each.split("/")[0] == name])
    return folder / name


@cache
def expected():
    """By name, the vectors of TEXTS, or their scores for QUERY."""
    with zipfile.ZipFile(ARCHIVE) as archive:
        return json.loads(archive.read("expected.json"))
