"""Fuzz the model readers. Any file must load or raise ShohinError, in little time and memory.

    pip install atheris
    python -m tests.fuzz.fuzz_readers TARGET [libFuzzer's flags]

The targets are gguf, gguf-values, hybrid-values, safetensors, folder-values and pack-values.
A run lasts a minute unless -max_total_time=SECONDS says otherwise. A failing input is saved as crash-*,
timeout-* or oom-*; give that file as the last argument to run it again.
"""

import copy
import json
import math
import struct
import sys
import tempfile
from functools import partial
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["shohin.models"]):
    from shohin.models import load_model
    from shohin.models.gguf.header import read_header
    from shohin.models.validation import find_damage

from shohin.errors import ShohinError
from shohin.kernels.layers import Attention
from shohin.models.files import DataFile
from tests.support.hybrid_files import TinyHybrid, write_hybrid_pack, write_tiny_hybrid
from tests.support.model_files import TinyModel, write_tiny_folder, write_tiny_model

LIMITS = ["-max_total_time=60", "-timeout=10", "-rss_limit_mb=1024", "-max_len=16384"]
SIZES = {"layers": 1, "hidden": 128, "inner": 128, "heads": 2, "kv_heads": 1, "head_size": 64, "yarn": True}
HYBRID = {"kinds": "DA", "heads": 2, "kv_heads": 1, "value_heads": 4}
ODD_NUMBERS = [0, 1, -1, 2, 3, 64, 300, 2**22 - 1, 2**31 - 1, 2**63, 0.5, 1e-320, 1e29, True]
ODD_TEXTS = ["", "a", "a b", "llama", "llama3", "yarn", "linear", "U32", "F16", "<|im_end|>", "{{", "\0"]
ODD_JSON = [*ODD_NUMBERS, *ODD_TEXTS, 10**400, None, [], [1], ["a"], [[]], {}, {"a": 1}]
ODD_METADATA = [*ODD_NUMBERS, *ODD_TEXTS, math.nan, math.inf, None, [], ["a", "a"], np.arange(3), np.zeros(0)]
OPTIONAL_KEYS = [
    *(f"general.{key}" for key in ("quantization_version", "name")),
    *(f"split.{key}" for key in ("no", "count")),
    *(f"llama.rope.{key}" for key in ("dimension_count", "scaling.yarn_beta_fast", "scaling.attn_factor")),
    *(f"llama.{key}" for key in ("expert_count", "attention.sliding_window")),
    *(f"tokenizer.ggml.{key}" for key in ("scores", "add_bos_token", "eot_token_id")),
    "tokenizer.chat_template.tool_use",
    "llm.block_count",
]
HYBRID_KEYS = [
    *(key for key in TinyHybrid(**HYBRID).metadata() if key.startswith(("qwen35.", "prism."))),
    "qwen35.nextn_predict_layers",
]
ODD_HYBRID_METADATA = [
    *ODD_METADATA,
    *(
        False,
        "identity",
        ["token_embd.weight"],
        ["output.weight"] * 2,
        ["blk.0.ssm_alpha.weight"],
        ["blk.0.ssm_a"],
    ),
    *(
        np.array(values)
        for values in ([True, False], [False, True], [128, 256], [256, 128], [-128, 512], [0.5])
    ),
    *(np.full(384, value) for value in (1, 0, True, math.nan, 1e300)),
]
OPTIONAL_BPE_FIELDS = ["unk_token", "dropout", "continuing_subword_prefix", "end_of_word_suffix"]
OPTIONAL_FIELDS = {
    "quantization": {"bits": 4, "group_size": 64},
    "rope_parameters": {"beta_fast": 32, "mscale": 1, "mscale_all_dim": 1, "attention_factor": None},
    "sliding_window": None,
    "eos_token_id": 1,
}


def exercise(path):
    try:
        model = load_model(path, notify=lambda line: None)
        model.describe()
        find_damage(model.tensors)
        tokens = model.tokenizer.encode("hello é<|im_end|>", add_bos=True, parse_control=True)
        if model.template:
            tokens += model.template.encode([{"role": "user", "content": "hello"}])
        assert all(0 <= token < model.network.vocab_size for token in tokens)
        for block in model.network.blocks:
            if isinstance(block.mixer, Attention):
                assert np.isfinite(block.mixer.rope.table(np.arange(4))).all()
        assert model.network.kv_shape.sequence_bytes(1) < 1 << 24
    except ShohinError as error:
        assert "\n" not in str(error)


def gguf(folder, seeds):
    """The input is a header; an odd length leaves out the tensors' data."""
    path = folder / "model.gguf"
    for architecture, name in [("qwen2", "Q8_0"), ("llama", "Q1_0"), ("llama", "F8_E4M3"), ("qwen3", "Q2_0")]:
        whole = write_tiny_model(path, architecture=architecture, format=name, **SIZES).read_bytes()
        start = read_header(DataFile(path)).data_start
        (seeds / name).write_bytes(whole[:start])
    data = whole[start:] * 5  # enough for the widest of the formats
    whole = write_tiny_hybrid(path, format="PTQ1_0", **HYBRID).read_bytes()
    (seeds / "hybrid").write_bytes(whole[: read_header(DataFile(path)).data_start])

    def run(header):
        path.write_bytes(header if len(header) % 2 else header + data)
        exercise(path)

    return run


def with_odd_metadata(write, keys, values):
    def run(data):
        choose = atheris.FuzzedDataProvider(data).PickValueInList
        exercise(write(metadata={choose(keys): choose(values) for _ in range(choose([1, 2, 3]))}))

    return run


def gguf_values(folder, seeds):
    """A well-formed file, with odd values under some of its keys."""
    options = {"architecture": "llama", "format": "Q8_0", **SIZES}
    keys = [*TinyModel(**options).metadata(), *OPTIONAL_KEYS]
    return with_odd_metadata(partial(write_tiny_model, folder / "model.gguf", **options), keys, ODD_METADATA)


def hybrid_values(folder, seeds):
    """The same for a rotated hybrid."""
    write = partial(write_tiny_hybrid, folder / "model.gguf", format="F16", **HYBRID)
    return with_odd_metadata(write, HYBRID_KEYS, ODD_HYBRID_METADATA)


def write_dense_folder(folder):
    """It has one MLX pack in it."""
    factors = np.ones((128, 2), np.float16)
    pack = {"weight": np.ones((128, 16), np.uint32), "scales": factors, "biases": factors}
    packed = {f"model.layers.0.mlp.up_proj.{part}": values for part, values in pack.items()}
    return write_tiny_folder(folder, config=OPTIONAL_FIELDS, edit=lambda tensors: tensors | packed, **SIZES)


def split_safetensors(folder):
    """The header and the data."""
    whole = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    return whole[8:end], whole[end:]


def join_safetensors(folder, header, data):
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + data)


def safetensors(folder, seeds):
    """The input is a header or, if it does not start like one, the whole file."""
    header, data = split_safetensors(write_dense_folder(folder))
    (seeds / "header").write_bytes(header)

    def run(header):
        if header.startswith(b"{"):
            join_safetensors(folder, header, data)
        else:
            (folder / "model.safetensors").write_bytes(header)
        exercise(folder)

    return run


def with_odd_json(folder, names, values):
    """Well-formed JSON in the header and in the named files, with odd values in some places."""
    header, tensors = split_safetensors(folder)
    originals = {name: json.loads((folder / name).read_bytes()) for name in names}
    originals["header"] = json.loads(header)
    if tokenizer := originals.get("tokenizer.json"):
        tokenizer["model"] |= dict.fromkeys(OPTIONAL_BPE_FIELDS)

    def run(data):
        choose, documents = atheris.FuzzedDataProvider(data).PickValueInList, copy.deepcopy(originals)
        for _ in range(choose([1, 2, 3])):
            parent, key = documents, choose(list(documents))
            while isinstance(child := parent[key], dict | list) and child and choose([1, 1, 1, 0]):
                parent, key = child, choose(list(child if isinstance(child, dict) else range(len(child))))
            parent[key] = copy.deepcopy(choose(values))
        join_safetensors(folder, json.dumps(documents.pop("header")).encode(), tensors)
        for name, document in documents.items():
            (folder / name).write_text(json.dumps(document))
        exercise(folder)

    return run


def folder_values(folder, seeds):
    names = sorted(path.name for path in write_dense_folder(folder).glob("*.json"))
    return with_odd_json(folder, names, ODD_JSON)


def pack_values(folder, seeds):
    """A rotated hybrid's MLX pack."""
    text = TinyHybrid(**HYBRID).text_config() | {"layer_types": ["linear_attention", "full_attention"]}
    write_hybrid_pack(folder, config={"text_config": text}, **HYBRID)
    return with_odd_json(
        folder, ["config.json"], [*ODD_JSON, "qwen3_5", "qwen3_5_text", "lm_head", "model.norm"]
    )


def main():
    kinds = gguf, gguf_values, hybrid_values, safetensors, folder_values, pack_values
    targets = {each.__name__.replace("_", "-"): each for each in kinds}
    program, name, *flags = sys.argv if len(sys.argv) > 1 else [*sys.argv, None]
    if name not in targets:
        sys.exit(__doc__)
    # libFuzzer ends the process without unwinding, so one folder is used again by every run.
    scratch = Path(tempfile.gettempdir(), f"shohin-fuzz-{name}")
    folder, seeds = scratch / "model", scratch / "corpus"
    for each in (folder, seeds):
        each.mkdir(parents=True, exist_ok=True)
    corpus = [str(seeds)] if all(flag.startswith("-") for flag in flags) else []
    atheris.Setup([program, *LIMITS, *flags, *corpus], targets[name](folder, seeds))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
