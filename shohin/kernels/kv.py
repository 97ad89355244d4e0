"""The geometry of the paged KV cache, which the scheduler and every back end agree on.

An executor owns one pool of bytes. A page holds the keys and values of `PAGE_TOKENS` consecutive
positions in every layer, and is named by its byte offset in the pool. How the bytes inside a page are
ordered is each back end's own business.
"""

from dataclasses import dataclass

PAGE_TOKENS = 32


@dataclass(frozen=True)
class KvShape:
    layers: int
    heads: int
    head_size: int

    @property
    def page_bytes(self) -> int:
        return 2 * self.layers * self.heads * self.head_size * PAGE_TOKENS * 2


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
