"""A block that was trained beside a model to guess its tokens: multi-token prediction, or MTP."""

from dataclasses import dataclass, replace
from functools import cache

from shohin.kernels.backend import Ops, Tensor
from shohin.kernels.kv import KvShape
from shohin.kernels.layers import Attention, Linear, Norm
from shohin.kernels.weights import Weight
from shohin.models.decoder import Block, Decoder
from shohin.models.matrices import split_rows

# A tokenizer learns its tokens in order of frequency, so the first are the likeliest.
LIKELY_TOKENS = 1 << 16


@dataclass(frozen=True)
class HeadNetwork:
    """From a token and the normed hidden state that drew it, the logits of the token after it."""

    embedding: Weight
    from_token: Linear
    from_hidden: Linear
    block: Block
    output: Linear

    @property
    def vocab_size(self) -> int:
        return self.embedding.rows

    @property
    def kv_shape(self) -> KvShape:
        attention = self.block.mixer
        assert isinstance(attention, Attention)
        return KvShape(1, attention.kv_heads, attention.head_size)

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        hidden = ops.take_hidden(self.from_hidden.columns)
        x = ops.linear(ops.embed(self.embedding), self.from_token)
        x = ops.linear(hidden, self.from_hidden, residual=x)
        mixed = self.block.mix(ops, x)
        return ops.linear(self.block.update(ops, ops.keep_drawn(x), ops.keep_drawn(mixed)), self.output)

    def likely_part(self) -> "HeadNetwork | None":
        """The same for the likely tokens alone, if they are few enough to save much."""
        if self.vocab_size < 2 * LIKELY_TOKENS:
            return None
        cut = cache(lambda table: split_rows(table, LIKELY_TOKENS)[0])  # tied tables stay one
        output = replace(self.output, weights=tuple(map(cut, self.output.weights)))
        return replace(self, embedding=cut(self.embedding), output=output)


@dataclass(frozen=True)
class DraftHead:
    target: Decoder  # the model's network, made to give the hidden state of every token
    network: HeadNetwork
    likely: HeadNetwork | None
    weight_bytes: int  # without the tables that it shares with the model

    @property
    def norms(self) -> tuple[Norm, Norm]:
        """For the target's hidden states, and for its own."""
        assert self.target.head.norm and self.network.output.norm
        return self.target.head.norm, self.network.output.norm

    @property
    def likely_bytes(self) -> int:
        """The size of its copies of the tables."""
        tables = {self.likely.embedding, *self.likely.output.weights} if self.likely else ()
        return sum(table.nbytes for table in tables)
