"""Stores converted models, what the release makes of them, and KV pages. Never remake a stored file.

Usage, from a release's checkout: python -m tests.stored.make_files NEW_FOLDER
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import anyio

from shohin import Engine
from shohin.models.export import convert_model
from tests.support.disk_rig import DiskRig, files_in
from tests.support.model_files import tiny_tokenizer, write_tiny_folder
from tests.support.toy_model import HYBRID_SHAPE

SMALL = {"layers": 1, "inner": 128, "heads": 4, "kv_heads": 1, "tied": True, "context_length": 256}
NARROW = SMALL | {"hidden": 32, "inner": 32, "heads": 2, "head_size": 16}
# The formats that no other program's files or reader would hold us to, and each kind of metadata.
MODELS = {
    "q8_0": NARROW | {"architecture": "llama"},
    "f8_e4m3": NARROW | {"architecture": "qwen2"},
    "f8_e5m2": NARROW,
    "q1_0": SMALL | {"yarn": True},
    "q2_0": SMALL,
    "pq2_0": SMALL,
    "tq2_0_g128": SMALL,
}


async def behaviour_of(path):
    """It rests on the template, the tokenizer, the configuration and every weight."""
    async with Engine(path, backend="reference", kv_memory="1MiB") as engine:
        messages = [{"role": "user", "content": "hello, the café"}]
        async with engine.stream_chat(messages, max_tokens=1) as stream:
            prompt = list(stream.prompt_tokens)
        [choice] = (await engine.complete(prompt, max_tokens=0, echo=True, logprobs=True)).choices
        logprobs = [round(each.logprob, 4) for each in choice.logprobs[1:]]
        return {"context_length": engine.context_length, "prompt": prompt, "logprobs": logprobs}


def store(source, path, quant):
    convert_model(source, path, quant, force=True, notify=print)
    path.with_suffix(".json").write_text(json.dumps(anyio.run(behaviour_of, path)) + "\n")


def with_stripping_tokens(source):
    """GGUF has no key for these, so they go under one of Shohin's own."""
    pipeline = tiny_tokenizer()
    pipeline["added_tokens"] = [token | {"rstrip": True} for token in pipeline["added_tokens"]]
    (source / "tokenizer.json").write_text(json.dumps(pipeline))
    return source


def ask_with_disk(path):
    """The toy hybrid's answer and its cached tokens. Its key, unlike a real model's, outlives a release."""
    return DiskRig(path, shape=HYBRID_SHAPE).ask(range(70), cache_salt="café")


def store_pages(scratch, folder):
    folder.mkdir()
    ask_with_disk(scratch)
    for file in files_in(scratch):
        shutil.copy(file, folder)


def main(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        for quant, shape in MODELS.items():
            store(write_tiny_folder(Path(scratch, quant, "tiny"), **shape), folder / f"{quant}.gguf", quant)
        source = with_stripping_tokens(write_tiny_folder(Path(scratch, "tiny"), **NARROW))
        store(source, folder / "stripping.gguf", "q8_0")
        store_pages(Path(scratch, "kv"), folder / "kv_disk")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
