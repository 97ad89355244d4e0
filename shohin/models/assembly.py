"""Assembling a checkpoint's tensors into a decoder. Each must have its place and the shape for it."""

import numpy as np

from shohin.errors import ModelError
from shohin.kernels.layers import MAX_HEAD_SIZE, Attention, Linear, Norm, Rope
from shohin.models.checkpoint import Checkpoint
from shohin.models.decoder import Block, Decoder
from shohin.models.inventory import Inventory


def assemble(checkpoint: Checkpoint) -> Decoder:
    return _Assembly(checkpoint).decoder()


class _Assembly:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._config = checkpoint.config
        self._tensors = Inventory(checkpoint.tensors)

    def decoder(self) -> Decoder:
        hidden, rope = self._config.hidden_size, self._rope()
        vocab_size = self._tensors.rows("token_embd.weight")
        embedding = self._tensors.take("token_embd.weight", vocab_size, hidden)
        blocks = tuple(self._block(layer, rope) for layer in range(self._config.layers))
        norm = self._norm("output_norm", hidden)
        if "output.weight" in self._tensors:
            head = self._linear({"output": vocab_size}, hidden, norm)
        else:
            head = Linear((embedding,), norm)
        self._tensors.refuse_leftovers(f"a {self._config.architecture} model")
        return Decoder(embedding, blocks, head)

    def _rope(self) -> Rope:
        size = self._config.head_size
        if not 0 < size <= MAX_HEAD_SIZE:
            raise ModelError(f"head size {size} is not between 1 and {MAX_HEAD_SIZE}")
        has_divisors = "rope_freqs.weight" in self._tensors
        divisors = self._tensors.vector("rope_freqs.weight", (size + 1) // 2) if has_divisors else None
        return self._config.rope.build(size, divisors)

    def _block(self, layer: int, rope: Rope) -> Block:
        config, at = self._config, f"blk.{layer}."
        hidden, size = config.hidden_size, config.head_size
        queries, keys = config.heads * size, config.kv_heads * size
        inner = self._tensors.rows(at + "ffn_up.weight")
        head_norms = ("attn_q_norm", "attn_k_norm") if config.architecture == "qwen3" else ()
        norms = [self._norm(at + name, size) for name in head_norms]
        qkv = {at + "attn_q": queries, at + "attn_k": keys, at + "attn_v": keys}
        gate_up = tuple(
            self._tensors.take(f"{at}ffn_{part}.weight", inner, hidden) for part in ("gate", "up")
        )
        return Block(
            qkv=self._linear(qkv, hidden, self._norm(at + "attn_norm", hidden)),
            mixer=Attention(layer, config.heads, config.kv_heads, size, rope, *norms),
            output=self._linear({at + "attn_output": hidden}, queries),
            gate_up=Linear(gate_up, self._norm(at + "ffn_norm", hidden), gated=True),
            down=self._linear({at + "ffn_down": hidden}, inner),
        )

    def _linear(self, rows: dict[str, int], columns: int, norm: Norm | None = None) -> Linear:
        weights = tuple(self._tensors.take(f"{name}.weight", count, columns) for name, count in rows.items())
        if not any(f"{name}.bias" in self._tensors for name in rows):
            return Linear(weights, norm)
        biases = [self._tensors.vector(f"{name}.bias", count) for name, count in rows.items()]
        return Linear(weights, norm, np.concatenate(biases))

    def _norm(self, name: str, size: int) -> Norm:
        return Norm(self._tensors.vector(f"{name}.weight", size), self._config.epsilon)
