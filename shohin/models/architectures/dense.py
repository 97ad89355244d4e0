"""Llama, Qwen2 and Qwen3: grouped-query attention and SwiGLU in every block.

Qwen2 adds biases to the queries, keys and values. Qwen3 normalises each head's query and key instead.
"""

from collections.abc import Iterator

from shohin.kernels.layers import Attention
from shohin.models.assembly import Assembly
from shohin.models.checkpoint import Config
from shohin.models.decoder import Block


def blocks(parts: Assembly, config: Config) -> Iterator[Block]:
    hidden, size, rope = config.hidden_size, config.head_size, parts.rope()
    queries, keys = config.heads * size, config.kv_heads * size
    has_head_norms = config.architecture == "qwen3"
    for layer in range(config.layers):
        block = parts.block(layer)
        query_norm = block.norm("attn_q_norm", size) if has_head_norms else None
        key_norm = block.norm("attn_k_norm", size) if has_head_norms else None
        yield Block(
            block.linear(hidden, norm="attn_norm", attn_q=queries, attn_k=keys, attn_v=keys),
            Attention(layer, config.heads, config.kv_heads, size, rope, query_norm, key_norm),
            block.linear(queries, attn_output=hidden),
            *block.swiglu(norm="ffn_norm"),
        )
