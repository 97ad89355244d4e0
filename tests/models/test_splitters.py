"""The pre-tokenizers that GGUF names. Qwen's, which follow Hugging Face, are in test_text.py."""

import json
import time

import pytest

from shohin.models import Tokenizer
from shohin.models.gguf.splitters import SPLITTERS
from shohin.models.gguf.vocabulary import gguf_vocabulary
from tests.support.model_cases import GOLDEN

LLAMA_CPP = json.loads((GOLDEN / "splitter_tokens.json").read_text(encoding="utf-8"))


def tokenizer_for(name):
    keys = LLAMA_CPP["keys"] | {"pre": name}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Tokenizer(gguf_vocabulary(metadata, pytest.fail), len(keys["tokens"]))


@pytest.mark.parametrize("name", [name for name, splitter in SPLITTERS.items() if not splitter.composes])
def test_ids_agree_with_llama_cpp(name):
    tokenizer = tokenizer_for(name)
    assert [tokenizer.encode(text, add_bos=True) for text in LLAMA_CPP["texts"]] == LLAMA_CPP["ids"][name]


@pytest.mark.parametrize("name", ["tekken", "deepseek-llm", "deepseek-coder", "deepseek-v3", "default"])
def test_a_long_run_of_one_character_is_cut_quickly(name):
    tokenizer, start = tokenizer_for(name), time.process_time()
    assert tokenizer.encode("".join(character * 50_000 + "1" for character in " Aé!"))
    assert time.process_time() - start < 2
