"""Qwen3's embedding and reranking models: the causal decoder, with its final norm and without its head."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from shohin.kernels.eager import EagerOps, Tensor
from shohin.kernels.weights import Floats
from shohin.models.architectures.encoding import Pack, Table
from shohin.models.decoder import Block, Decoder
from shohin.models.uncached import UncachedBlocks


class Qwen3Encoder:
    def __init__(self, decoder: Decoder) -> None:
        assert decoder.head.norm
        self._blocks, self._norm = UncachedBlocks(list(map(_rounding, decoder.blocks))), decoder.head.norm
        self.words, self.layers = Table(decoder.embedding), self._blocks.layers

    def encode(self, ops: EagerOps[Tensor], pack: Pack, pause: Callable[[], None]) -> Floats:
        embedded = ops.upload(self.words[pack.ids])
        for x in self._blocks.run(ops, embedded, pack.positions, pack.positions + 1, pack.lengths):  # noqa: B007
            pause()
        rows = ops.download(x)
        roots = np.sqrt(np.mean(rows * rows, axis=1, keepdims=True) + self._norm.epsilon)
        return np.asarray(rows / roots * self._norm.gain, np.float32)


def _rounding(block: Block) -> Block:
    qkv, *rest = (
        replace(each, may_round=True) for each in (block.qkv, block.output, block.gate_up, block.down)
    )
    return Block(qkv, block.mixer, *rest)
