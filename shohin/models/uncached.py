"""A Qwen3 decoder's blocks on the eager operations, for whole sequences and with no KV cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic

from shohin.errors import ModelError
from shohin.kernels.eager import EagerOps, Heads, Indices, Tensor
from shohin.kernels.layers import Attention, DeltaNet, Linear
from shohin.models.decoder import Block


class UncachedBlocks:
    def __init__(self, blocks: Sequence[Block]) -> None:
        attention = blocks[0].mixer
        assert isinstance(attention, Attention)
        self._blocks, self._rope = blocks, attention.rope
        self._heads = Heads(attention.heads, attention.kv_heads, attention.head_size)
        self.layers = [layer for each in blocks for layer in (each.qkv, each.output, each.gate_up, each.down)]

    def run(
        self,
        ops: EagerOps[Tensor],
        x: Tensor,
        positions: Indices,
        visible: Indices,
        lengths: Indices | None = None,
    ) -> Iterator[Tensor]:
        """The residual stream after each block, which the next overwrites."""
        block_ops = _BlockOps(ops, self._heads, ops.upload(self._rope.table(positions)), visible, lengths)
        for block in self._blocks:
            x = block.update(block_ops, x, block.mix(block_ops, x))
            ops.wait(x)
            yield x


@dataclass(frozen=True)
class _BlockOps(Generic[Tensor]):
    ops: EagerOps[Tensor]
    heads: Heads
    table: Tensor
    visible: Indices
    lengths: Indices | None

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        return self.ops.linear(x, layer, residual)

    def attend(self, qkv: Tensor, layer: Attention) -> Tensor:
        assert layer.query_norm and layer.key_norm  # qwen3 has both
        qkv = self.ops.rotate(qkv, self.heads, layer.query_norm, layer.key_norm, self.table)
        return self.ops.attend(qkv, self.heads, self.visible, self.lengths)

    def recur(self, x: Tensor, layer: DeltaNet) -> Tensor:
        raise ModelError("an encoder cannot have recurrent layers")
