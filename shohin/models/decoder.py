"""The decoder that llama, qwen2 and qwen3 share. They differ only in which optional parts they have."""

from dataclasses import dataclass

from shohin.kernels.backend import BlockOps, Ops, Tensor
from shohin.kernels.kv import KvShape
from shohin.kernels.layers import Attention, Linear
from shohin.kernels.weights import Weight


@dataclass(frozen=True)
class Block:
    qkv: Linear
    attention: Attention
    output: Linear
    gate_up: Linear
    down: Linear

    def attend(self, ops: BlockOps[Tensor], x: Tensor) -> Tensor:
        return ops.attend(ops.linear(x, self.qkv), self.attention)

    def update(self, ops: BlockOps[Tensor], x: Tensor, attended: Tensor) -> Tensor:
        x = ops.linear(attended, self.output, residual=x)
        return ops.linear(ops.linear(x, self.gate_up), self.down, residual=x)


@dataclass(frozen=True)
class Decoder:
    embedding: Weight
    blocks: tuple[Block, ...]
    head: Linear  # in a tied model, its weight is `embedding` itself

    @property
    def vocab_size(self) -> int:
        return self.embedding.rows

    @property
    def kv_shape(self) -> KvShape:
        attention = self.blocks[0].attention
        return KvShape(len(self.blocks), attention.kv_heads, attention.head_size)

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        x = ops.embed(self.embedding)
        for block in self.blocks:
            attended = block.attend(ops, x)
            if block is self.blocks[-1]:  # every key and value is stored; the rest serves only the logits
                x, attended = ops.keep_drawn(x), ops.keep_drawn(attended)
            x = block.update(ops, x, attended)
        return ops.linear(x, self.head)
