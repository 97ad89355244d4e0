"""A stack of pre-norm blocks, each of which mixes the tokens and then applies SwiGLU to each."""

from dataclasses import dataclass

from shohin.kernels.backend import BlockOps, Ops, Tensor
from shohin.kernels.kv import KvShape, SlotShape
from shohin.kernels.layers import Attention, DeltaNet, Linear
from shohin.kernels.weights import Weight


@dataclass(frozen=True)
class Block:
    qkv: Linear
    mixer: Attention | DeltaNet
    output: Linear
    gate_up: Linear
    down: Linear

    def mix(self, ops: BlockOps[Tensor], x: Tensor) -> Tensor:
        qkv = ops.linear(x, self.qkv)
        return (
            ops.attend(qkv, self.mixer) if isinstance(self.mixer, Attention) else ops.recur(qkv, self.mixer)
        )

    def update(self, ops: BlockOps[Tensor], x: Tensor, mixed: Tensor) -> Tensor:
        x = ops.linear(mixed, self.output, residual=x)
        return ops.linear(ops.linear(x, self.gate_up), self.down, residual=x)


@dataclass(frozen=True)
class Decoder:
    embedding: Weight
    blocks: tuple[Block, ...]
    head: Linear  # in a tied model, its weight is `embedding` itself
    gives_hidden: bool = False  # for every token, as a draft head needs, and not only for those with a draw

    @property
    def vocab_size(self) -> int:
        return self.embedding.rows

    @property
    def kv_shape(self) -> KvShape:
        attending = [block.mixer for block in self.blocks if isinstance(block.mixer, Attention)]
        recurrent = [block.mixer for block in self.blocks if isinstance(block.mixer, DeltaNet)]
        slot = recurrent[0].slot_shape(len(recurrent)) if recurrent else SlotShape()
        return KvShape(len(attending), attending[0].kv_heads, attending[0].head_size, slot)

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        x = ops.embed(self.embedding)
        for block in self.blocks:
            mixed = block.mix(ops, x)
            # Once all state is stored, the rest serves only the logits.
            if block is self.blocks[-1] and not self.gives_hidden:
                x, mixed = ops.keep_drawn(x), ops.keep_drawn(mixed)
            x = block.update(ops, x, mixed)
        return ops.linear(ops.keep_drawn(x) if self.gives_hidden else x, self.head)
