"""BERT, and RoBERTa, XLM-RoBERTa and DistilBERT with it: learned positions and post-norm blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shohin.errors import ModelError
from shohin.kernels.eager import EagerOps, Gelu, Heads, Tensor
from shohin.kernels.layers import Linear
from shohin.kernels.weights import Floats
from shohin.models.architectures.encoding import Pack, Table
from shohin.models.inventory import Inventory


@dataclass(frozen=True)
class BertConfig:
    architecture: str
    layers: int
    hidden_size: int
    heads: int
    context_length: int
    epsilon: float
    gelu: Gelu = Gelu.EXACT
    first_position: int = 0  # RoBERTa counts on from its padding token's id


class _LayerNorm(NamedTuple):
    gain: Floats
    bias: Floats
    epsilon: float


class _Block(NamedTuple):
    qkv: Linear
    output: Linear
    attention_norm: _LayerNorm
    up: Linear
    down: Linear
    output_norm: _LayerNorm


class Bert:
    def __init__(self, config: BertConfig, tensors: Inventory) -> None:
        hidden = config.hidden_size
        if hidden % config.heads:
            raise ModelError(f"a hidden size of {hidden} does not divide into {config.heads} heads")

        def table(name: str) -> Table:
            return Table(tensors.take(f"{name}.weight", tensors.rows(f"{name}.weight"), hidden))

        def norm(name: str) -> _LayerNorm:
            gain, bias = (tensors.vector(f"{name}.{part}", hidden) for part in ("weight", "bias"))
            return _LayerNorm(gain, bias, config.epsilon)

        def linear(rows: int, columns: int, *names: str) -> Linear:
            weights = tuple(tensors.take(f"{name}.weight", rows, columns) for name in names)
            bias = np.hstack([tensors.vector(f"{name}.bias", rows) for name in names])
            return Linear(weights, bias=bias, may_round=True)

        def block(name: str) -> _Block:
            inner = tensors.rows(f"{name}.ffn_up.weight")
            return _Block(
                linear(hidden, hidden, f"{name}.attn_q", f"{name}.attn_k", f"{name}.attn_v"),
                linear(hidden, hidden, f"{name}.attn_output"),
                norm(f"{name}.attn_output_norm"),
                linear(inner, hidden, f"{name}.ffn_up"),
                linear(hidden, inner, f"{name}.ffn_down"),
                norm(f"{name}.layer_output_norm"),
            )

        self._config, self._heads = config, Heads(config.heads, config.heads, hidden // config.heads)
        self.words, self._positions = table("token_embd"), table("position_embd")
        self._types = table("token_types") if "token_types.weight" in tensors else None
        self._norm = norm("token_embd_norm")
        self._blocks = [block(f"blk.{layer}") for layer in range(config.layers)]
        self.layers = [part for block in self._blocks for part in block if isinstance(part, Linear)]
        if not 0 < config.context_length <= self._positions.rows - config.first_position:
            raise ModelError(f"its {self._positions.rows} positions do not fit its context length")
        tensors.refuse_leftovers(f"a {config.architecture} encoder")

    def encode(self, ops: EagerOps[Tensor], pack: Pack, pause: Callable[[], None]) -> Floats:
        rows = self.words[pack.ids] + self._positions[pack.positions + self._config.first_position]
        if self._types:
            rows += self._types[np.minimum(pack.types, self._types.rows - 1)]
        x = ops.modulate(ops.upload(rows), *self._norm)
        for block in self._blocks:
            mixed = ops.attend(ops.linear(x, block.qkv), self._heads, lengths=pack.lengths)
            x = ops.modulate(ops.linear(mixed, block.output, residual=x), *block.attention_norm)
            inner = ops.gelu(ops.linear(x, block.up), self._config.gelu)
            x = ops.modulate(ops.linear(inner, block.down, residual=x), *block.output_norm)
            ops.wait(x)
            pause()
        return ops.download(x)
