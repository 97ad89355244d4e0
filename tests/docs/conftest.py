"""A new user's folder and Hugging Face cache, in which every model that the docs name is a tiny one."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from shohin.models import DEFAULT_MODEL
from tests.docs.pages import ROOT
from tests.support.encoders import REAL_EMBEDDERS, REAL_RERANKER, write_encoder
from tests.support.image_packs import write_tiny_pack
from tests.support.model_files import END_THINK, IM_END, THINK, write_tiny_folder, write_tiny_model
from tests.support.vision_files import noise, write_smolvlm_folder

HUB_MODELS = [DEFAULT_MODEL, *(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))]
SHORT_NAMED = {"prism-ml/Bonsai-1.7B-gguf": "Bonsai-1.7B-Q1_0.gguf"}
IMAGE_MODEL = "prism-ml/bonsai-image-ternary-4B-mlx-2bit"
SEEING_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MODEL_FILES = ["model.gguf", "Bonsai-1.7B-Q1_0.gguf"]
PERSON = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 9}}, "required": ["name"]}
PERSON |= {"additionalProperties": False}  # or a random model may invent keys until its context ends


def terse(tensors):
    """Make a random model end its strings, lists and answers soon, and never think."""
    tensors["model.embed_tokens.weight"][:, 0] = 100  # so one channel of the last layer is all but constant
    head = tensors["lm_head.weight"]
    head[:, 0] = 0
    head[[*b'",]}', IM_END], 0] = 0.7
    head[[THINK, END_THINK], 0] = -2
    return tensors


def cache_folder(cache, repo):
    root = cache / f"models--{repo.replace('/', '--')}"
    (root / "refs").mkdir(parents=True)
    (root / "refs" / "main").write_text("0" * 40)
    return root / "snapshots" / ("0" * 40)


@pytest.fixture(scope="session")
def hub_cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("hub")
    for repo in HUB_MODELS:
        write_tiny_folder(cache_folder(cache, repo), edit=terse)
    for repo, name in SHORT_NAMED.items():
        (folder := cache_folder(cache, repo)).mkdir(parents=True)
        write_tiny_model(folder / name, format="Q1_0")
    write_smolvlm_folder(cache_folder(cache, SEEING_MODEL))
    write_tiny_pack(cache_folder(cache, IMAGE_MODEL), double_blocks=1, single_blocks=1, vae_widths=(32,) * 4)
    for repo, name in (REAL_EMBEDDERS[0], "bert"), (REAL_RERANKER, "bert-reranker"):
        shutil.copytree(write_encoder(name, tmp_path_factory.mktemp("encoder")), cache_folder(cache, repo))
    return cache


@pytest.fixture
def new_user(hub_cache, tmp_path, monkeypatch):
    for name in MODEL_FILES:
        write_tiny_model(tmp_path / name, format="Q1_0")
    noise(64, 48).save(tmp_path / "photo.jpg")
    (tmp_path / "person.json").write_text(json.dumps(PERSON))
    shutil.copy(ROOT / "LICENSE", tmp_path / "book.txt")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for name, value in {"HF_HUB_CACHE": str(hub_cache), "HF_HUB_OFFLINE": True}.items():
        monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
