"""Qwen3.5, and so Bonsai 27B and Bonsai 2: most blocks mix tokens by a gated DeltaNet, and the rest attend.

Attention has a sigmoid gate on each head's result, and a rope that turns only the start of a head.
"""

from collections.abc import Iterator

from shohin.kernels.layers import Attention, DeltaNet, Linear, Rope
from shohin.models.assembly import Assembly
from shohin.models.checkpoint import Config, Recurrence
from shohin.models.decoder import Block, Decoder
from shohin.models.draft_head import HeadNetwork
from shohin.models.matrices import split_columns

_Mixing = tuple[Linear, Attention | DeltaNet, Linear]


def blocks(parts: Assembly, config: Config) -> Iterator[Block]:
    assert config.recurrence is not None
    recurrence, rope = config.recurrence, parts.rope()
    for layer in range(config.layers):
        block, recurrent_before = parts.block(layer), sum(other < layer for other in recurrence.layers)
        if layer in recurrence.layers:
            mixing = _delta_net(block, config, recurrence, recurrent_before, layer in recurrence.tiled)
        else:
            mixing = _attention(block, config, rope, layer - recurrent_before)
        yield Block(*mixing, *block.swiglu(norm="post_attention_norm"))


def draft_head(parts: Assembly, config: Config, target: Decoder) -> HeadNetwork:
    """One more attention block. `eh_proj` takes the embedding and the hidden state side by side."""
    block, hidden = parts.block(config.layers), config.hidden_size
    rope = next(each.mixer.rope for each in target.blocks if isinstance(each.mixer, Attention))
    from_token, from_hidden = split_columns(block.matrix("nextn.eh_proj", hidden, 2 * hidden), hidden, hidden)
    output = block.matrix_or("nextn.shared_head_head", target.head.weights[0])
    return HeadNetwork(
        block.matrix_or("nextn.embed_tokens", target.embedding),
        Linear((from_token,), block.norm("nextn.enorm", hidden)),
        Linear((from_hidden,), block.norm("nextn.hnorm", hidden)),
        Block(*_attention(block, config, rope, 0), *block.swiglu(norm="post_attention_norm")),
        Linear((output,), block.norm("nextn.shared_head_norm", hidden)),
    )


def _attention(block: Assembly, config: Config, rope: Rope, place: int) -> _Mixing:
    hidden, size = config.hidden_size, config.head_size
    queries, keys = config.heads * size, config.kv_heads * size
    norms = block.norm("attn_q_norm", size), block.norm("attn_k_norm", size)
    return (
        block.linear(hidden, norm="attn_norm", attn_q=2 * queries, attn_k=keys, attn_v=keys),
        Attention(place, config.heads, config.kv_heads, size, rope, *norms, gated=True),
        block.linear(queries, attn_output=hidden),
    )


def _delta_net(block: Assembly, config: Config, sizes: Recurrence, place: int, tiled: bool) -> _Mixing:
    hidden, heads, values = config.hidden_size, sizes.value_heads, sizes.values
    inputs = {"attn_qkv": sizes.channels, "attn_gate": values, "ssm_alpha": heads, "ssm_beta": heads}
    return (
        block.linear(hidden, norm="attn_norm", **inputs),
        DeltaNet(
            place,
            sizes.key_heads,
            heads,
            sizes.key_size,
            sizes.value_size,
            taps=block.floats("ssm_conv1d.weight", sizes.channels, sizes.taps),
            decay_rates=block.floats("ssm_a", heads),
            decay_biases=block.floats("ssm_dt.bias", heads),
            norm=block.norm("ssm_norm", sizes.value_size),
            tiled=tiled,
        ),
        block.linear(values, ssm_out=hidden),
    )
