"""Record the logits of transformers' MtpLayer for the heads in tests/support/draft_heads.py.

Needs torch and transformers:

    python -m tests.golden.make_draft_head_goldens
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import Qwen3_5ForCausalLM
from transformers.modeling_layers import MtpLayer
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5DecoderLayer, Qwen3_5RMSNorm

from tests.support.draft_heads import DRAFTED, MODEL, head_tensors
from tests.support.hybrid_files import GGUF_NAMES, write_hybrid_folder
from tests.support.model_cases import GOLDEN, PROMPT

NAMES = {ours: f"mtp_block.{theirs}" for theirs, ours in GGUF_NAMES.items()} | {
    "nextn.eh_proj.weight": "eh_proj.weight",
    "nextn.enorm.weight": "enorm.weight",
    "nextn.hnorm.weight": "hnorm.weight",
    "nextn.shared_head_norm.weight": "post_norm.weight",
}


def unrotated(values):
    indices = np.arange(MODEL.block)
    hadamard = (-1.0) ** np.bitwise_count(indices[:, None] & indices) / np.sqrt(MODEL.block)
    return (values.reshape(-1, MODEL.block) @ hadamard).reshape(values.shape) * MODEL.signs(values.shape[1])


@torch.no_grad()
def head_logits(model, tensors):
    """After the prompt, and after each drafted token. As in llama.cpp, zeros go with the first token."""
    tensors = {name: torch.tensor(values, dtype=torch.float32) for name, values in tensors.items()}
    embedding = tensors.pop("nextn.embed_tokens.weight", model.model.embed_tokens.weight)
    output = tensors.pop("nextn.shared_head_head.weight", model.lm_head.weight)
    layer = MtpLayer(model.config, Qwen3_5DecoderLayer, Qwen3_5RMSNorm, MODEL.kinds.index("A"))
    layer.load_state_dict({NAMES[name]: values - (values.ndim == 1) * 1 for name, values in tensors.items()})

    states = model.model(torch.tensor([PROMPT[:-1]])).last_hidden_state
    states, logits = torch.cat([torch.zeros_like(states[:, :1]), states], dim=1), []
    for count in range(len(DRAFTED) + 1):
        tokens = torch.tensor([PROMPT + DRAFTED[:count]])
        positions = torch.arange(tokens.shape[1])[None]
        mask = torch.full((1, 1, tokens.shape[1], tokens.shape[1]), -torch.inf).triu(1)
        turns = model.model.rotary_emb(states, positions.expand(3, 1, -1))
        last = layer(embedding[tokens], states, turns, mask, positions, None)[:, -1:]
        states = torch.cat([states, last], dim=1)
        logits.append((output @ last[0, 0]).numpy())
    return np.array(logits)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_hybrid_folder(Path(folder), kinds=MODEL.kinds)
        target = Qwen3_5ForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    own = head_tensors(own_tables=True)
    np.savez_compressed(
        GOLDEN / "draft_head_logits.npz",
        plain=head_logits(target, head_tensors()),
        rotated=head_logits(target, {name: unrotated(x) if x.ndim == 2 else x for name, x in own.items()}),
    )
