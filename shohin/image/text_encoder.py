"""The first 27 blocks of a Qwen3 decoder, which turn a prompt into what the transformer reads."""

from pathlib import Path
from typing import Generic

import numpy as np

from shohin.errors import ModelError
from shohin.image.prompt import PromptTokens
from shohin.kernels.backend import Progress
from shohin.kernels.eager import EagerOps, Heads, Indices, Tensor
from shohin.kernels.layers import Attention, DeltaNet, Linear
from shohin.kernels.weights import Floats, dequantize
from shohin.models.architectures import assemble
from shohin.models.checkpoint import Notify
from shohin.models.files import reading
from shohin.models.huggingface.checkpoint import folder_checkpoint

TAPS = (9, 18, 27)  # the residual stream is read after this many blocks


class TextEncoder:
    def __init__(self, folder: Path, progress: Progress, notify: Notify) -> None:
        checkpoint = folder_checkpoint(folder, progress, notify)
        config = checkpoint.config
        with reading(folder):
            if config.architecture != "qwen3" or config.layers < TAPS[-1]:
                raise ModelError(
                    f"the text encoder must be a qwen3 model of at least {TAPS[-1]} layers, "
                    f"not a {config.architecture} model of {config.layers}"
                )
            self._heads = Heads(config.heads, config.kv_heads, config.head_size)
            decoder = assemble(checkpoint)
        self._embedding, self._blocks = decoder.embedding, decoder.blocks[: TAPS[-1]]
        attention = self._blocks[0].mixer
        assert isinstance(attention, Attention)
        self._rope = attention.rope
        self.vocab_size = decoder.vocab_size
        self.width = len(TAPS) * config.hidden_size
        self.layers = [
            layer for block in self._blocks for layer in (block.qkv, block.output, block.gate_up, block.down)
        ]

    def encode(self, ops: EagerOps[Tensor], tokens: PromptTokens, progress: Progress) -> Floats:
        """A row for each token, padding included, with the taps side by side."""
        table = self._rope.table(np.arange(len(tokens.ids)))
        uncached = _UncachedOps(ops, self._heads, ops.upload(table), _visible(tokens))
        x, taps = ops.upload(self._embed(tokens.ids)), []
        for done, block in enumerate(self._blocks, 1):
            x = block.update(uncached, x, block.mix(uncached, x))
            ops.wait(x)
            if done in TAPS:
                taps.append(ops.download(x).copy())  # the next block overwrites x
            progress("Encoding the prompt", done, len(self._blocks))
        return np.hstack(taps)

    def _embed(self, ids: tuple[int, ...]) -> Floats:
        """Rows come straight from the file, so the table takes no memory."""
        table = self._embedding
        rows = {token: dequantize(table.layout, table.read(token, token + 1)) for token in set(ids)}
        return np.vstack([rows[token] for token in ids])


def _visible(tokens: PromptTokens) -> Indices:
    """Attention is causal, and nothing attends to padding: not even the padding itself."""
    return np.minimum(np.arange(1, len(tokens.ids) + 1, dtype=np.int32), tokens.length)


class _UncachedOps(Generic[Tensor]):
    """What a decoder's block runs on, for one whole sequence with no KV cache."""

    def __init__(self, ops: EagerOps[Tensor], heads: Heads, table: Tensor, visible: Indices) -> None:
        self._ops, self._heads, self._table, self._visible = ops, heads, table, visible

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        return self._ops.linear(x, layer, residual)

    def attend(self, qkv: Tensor, layer: Attention) -> Tensor:
        assert layer.query_norm and layer.key_norm  # qwen3 has both
        qkv = self._ops.rotate(qkv, self._heads, layer.query_norm, layer.key_norm, self._table)
        return self._ops.attend(qkv, self._heads, self._visible)

    def recur(self, x: Tensor, layer: DeltaNet) -> Tensor:
        raise ModelError("a text encoder cannot have recurrent layers")
