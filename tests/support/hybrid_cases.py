"""The hybrids that tests/golden/make_hybrid_goldens.py gives the oracles and the tests give Shohin."""

from dataclasses import replace

import numpy as np

from shohin.kernels.formats import FORMATS
from shohin.models.gguf.writer import TensorSource
from tests.support.hybrid_files import write_tiny_hybrid

_WHOLE_BLOCKS = {"state_size": 128, "value_heads": 6, "kinds": "DA"}  # so heads can move without loss

# Each is one function, whichever file holds it. All have more value heads than key heads.
MODELS = {
    "rotated": {},
    "rotated tied": {"tied": True, "block": 128, "kinds": "DDDA"},
    "rotated tiled": {"grouped": False, "signed": False, "kinds": "DA"},
    "ternary": {"block": 0, **_WHOLE_BLOCKS},
    "binary tied": {"block": 0, "binary": True, "tied": True, **_WHOLE_BLOCKS},
    "irregular": {"block": 0, "kinds": "ADDAD", "yarn": True, "context_length": 256},
    "faint": {"block": 0, "faint": True, "kinds": "DA"},
}
# mlx-vlm has no smaller rotation, and spaces attention evenly.
WIDE = {"block": 512, "hidden": 512, "inner": 512, "heads": 8, "value_heads": 16, "kinds": "DA"}
PACKS = {"rotated": WIDE, "rotated tied": WIDE | {"tied": True}, "binary tied": MODELS["binary tied"]}

_MERGES = {"attn_qkv": ("attn_gate", "attn_qkv_gate"), "ssm_beta": ("ssm_alpha", "ssm_beta_alpha")}


def merged(tensors):
    """As llama.cpp's converter stacks them."""
    by_name = {tensor.name: tensor for tensor in tensors}
    for first, (second, both) in _MERGES.items():
        for name in [name for name in by_name if name.endswith(f".{first}.weight")]:
            top, bottom = by_name[name], by_name.pop(name.replace(first, second))
            pieces, shape = [*top.pieces(), *bottom.pieces()], (top.shape[0] + bottom.shape[0], top.shape[1])
            by_name[name] = replace(top, name=name.replace(first, both), shape=shape, pieces=pieces.copy)
    return list(by_name.values())


def _with_draft_block(tensors):
    last = [replace(t, name=t.name.replace("blk.3", "blk.4")) for t in tensors if t.name.startswith("blk.3")]
    shapes = {"eh_proj": (128, 256), "enorm": (128,), "hnorm": (128,), "shared_head_norm": (128,)}
    for name, shape in shapes.items():
        form = FORMATS["Q4_0" if len(shape) == 2 else "F32"]
        last.append(TensorSource.from_floats(f"blk.4.nextn.{name}.weight", np.ones(shape, np.float32), form))
    return tensors + last


_DRAFTING = {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
# A model, and how else its file is written.
GGUFS = {
    **{name: (name, {}) for name in MODELS},
    "rotated q2_0": ("rotated", {"format": "Q2_0"}),
    "rotated tied q2_0": ("rotated tied", {"format": "Q2_0"}),
    "binary q1_0": ("binary tied", {"format": "Q1_0"}),
    "merged": ("ternary", {"edit": merged}),
    "mtp": ("rotated", {"edit": _with_draft_block, "metadata": _DRAFTING}),
}


def write_case(path, case):
    model, options = GGUFS[case]
    return write_tiny_hybrid(path, **MODELS[model], **options)
