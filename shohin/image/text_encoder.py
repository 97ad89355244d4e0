"""The first 27 blocks of a Qwen3 decoder, which turn a prompt into what the transformer reads."""

from pathlib import Path

import numpy as np

from shohin.errors import ModelError
from shohin.image.prompt import PromptTokens
from shohin.kernels.backend import Progress
from shohin.kernels.eager import EagerOps, Indices, Tensor
from shohin.kernels.weights import Floats, dequantize
from shohin.models.architectures import assemble
from shohin.models.checkpoint import Notify
from shohin.models.files import reading
from shohin.models.huggingface.checkpoint import folder_checkpoint
from shohin.models.uncached import UncachedBlocks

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
            decoder = assemble(checkpoint)
            self._embedding, self._blocks = decoder.embedding, UncachedBlocks(decoder.blocks[: TAPS[-1]])
        self.vocab_size = decoder.vocab_size
        self.width = len(TAPS) * config.hidden_size
        self.layers = self._blocks.layers

    def encode(self, ops: EagerOps[Tensor], tokens: PromptTokens, progress: Progress) -> Floats:
        """A row for each token, padding included, with the taps side by side."""
        embedded, taps = ops.upload(self._embed(tokens.ids)), []
        positions = np.arange(len(tokens.ids), dtype=np.int32)
        for done, x in enumerate(self._blocks.run(ops, embedded, positions, _visible(tokens)), 1):
            if done in TAPS:
                taps.append(ops.download(x).copy())  # the next block overwrites x
            progress("Encoding the prompt", done, TAPS[-1])
        return np.hstack(taps)

    def _embed(self, ids: tuple[int, ...]) -> Floats:
        """Rows come straight from the file, so the table takes no memory."""
        table = self._embedding
        rows = {token: dequantize(table.layout, table.read(token, token + 1)) for token in set(ids)}
        return np.vstack([rows[token] for token in ids])


def _visible(tokens: PromptTokens) -> Indices:
    """Attention is causal, and nothing attends to padding: not even the padding itself."""
    return np.minimum(np.arange(1, len(tokens.ids) + 1, dtype=np.int32), tokens.length)
