"""Making layers of a checkpoint's tensors. Each tensor must have its place and the shape for it."""

from collections.abc import Iterable
from copy import copy

import numpy as np

from shohin.errors import ModelError
from shohin.kernels.layers import MAX_HEAD_SIZE, Linear, Norm, Rope
from shohin.kernels.weights import Floats, Weight
from shohin.models.checkpoint import Checkpoint
from shohin.models.decoder import Block, Decoder
from shohin.models.inventory import Inventory


class Assembly:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._config = checkpoint.config
        self._tensors = Inventory(checkpoint.tensors)
        self._prefix = ""

    def block(self, layer: int) -> "Assembly":
        """The same tensors, by their names within one block."""
        block = copy(self)
        block._prefix = f"blk.{layer}."
        return block

    def decoder(self, blocks: Iterable[Block]) -> Decoder:
        """An embedding, `blocks` and a head, which between them must use every tensor."""
        hidden, vocab_size = self._config.hidden_size, self._tensors.rows("token_embd.weight")
        embedding, stack = self.matrix("token_embd", vocab_size, hidden), tuple(blocks)
        if "output.weight" in self._tensors:
            head = self.linear(hidden, norm="output_norm", output=vocab_size)
        else:
            head = Linear((embedding,), self.norm("output_norm", hidden))
        self.refuse_leftovers()
        return Decoder(embedding, stack, head)

    def refuse_leftovers(self) -> None:
        self._tensors.refuse_leftovers(f"a {self._config.architecture} model")

    def rope(self) -> Rope:
        head, size = self._config.head_size, self._config.rope_size
        if not 0 < head <= MAX_HEAD_SIZE:
            raise ModelError(f"head size {head} is not between 1 and {MAX_HEAD_SIZE}")
        if not 0 < size <= head or size % 2:
            raise ModelError(f"rope cannot turn {size} of a head's {head} dimensions")
        has_divisors = "rope_freqs.weight" in self._tensors
        divisors = self.floats("rope_freqs.weight", size // 2) if has_divisors else None
        return self._config.rope.build(size, divisors)

    def linear(self, columns: int, norm: str | None = None, **rows: int) -> Linear:
        """The matrices that `rows` names, side by side, with their biases if they have any."""
        weights = tuple(self.matrix(name, count, columns) for name, count in rows.items())
        bias = None
        if any(f"{self._prefix}{name}.bias" in self._tensors for name in rows):
            bias = np.concatenate([self.floats(f"{name}.bias", count) for name, count in rows.items()])
        return Linear(weights, self.norm(norm, columns) if norm else None, bias)

    def swiglu(self, norm: str) -> tuple[Linear, Linear]:
        hidden, inner = self._config.hidden_size, self._tensors.rows(f"{self._prefix}ffn_up.weight")
        gate_up = self.matrix("ffn_gate", inner, hidden), self.matrix("ffn_up", inner, hidden)
        return Linear(gate_up, self.norm(norm, hidden), gated=True), self.linear(inner, ffn_down=hidden)

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.floats(f"{name}.weight", size), self._config.epsilon)

    def floats(self, name: str, *shape: int) -> Floats:
        return self._tensors.vector(self._prefix + name, *shape)

    def matrix_or(self, name: str, default: Weight) -> Weight:
        """One that a file need not have, of the same shape as `default`."""
        is_stored = f"{self._prefix}{name}.weight" in self._tensors
        return self.matrix(name, default.rows, default.columns) if is_stored else default

    def matrix(self, name: str, rows: int, columns: int) -> Weight:
        return self._tensors.take(f"{self._prefix}{name}.weight", rows, columns)
