"""The geometry and number formats of the paged KV cache, which the scheduler and every back end agree on.

An executor owns one pool of bytes. A page holds the keys and values of `PAGE_TOKENS` consecutive
positions in every layer, and is named by a reference: its byte offset in the pool, a multiple of
`PAGE_ALIGNMENT`, with its precision in the low bits. How the bytes inside a page are ordered is each
back end's own business, and F16 may be any 16 bits that are at least as exact as halves.

Recurrent layers keep a fixed amount for each sequence, its slot. That is cut into pieces, and lies in F16
pages of the same pool: first those with the committed state, then those with the pending tokens' inputs.

Tokens are written at F16. A full page can then be compressed, each head of each layer on its own, into
unsigned codes of `bits` bits with half-precision scales and offsets. For token t and channel c:

    key[t, c]   = key_offset[c] + key_scale[c // key_group] * key_code[t, c]
    value[t, c] = value_scale[t] * (value_code[t, c] - zero)                   zero = 2 ** (bits - 1)

So attention needs only the codes in its inner loops: key scales fold into the query, key offsets add
one number to all of a page's scores, and value scales fold into the softmax's shares.

Compressing starts from the page's numbers as float32, be it F16 or Q8, and computes in float32. Both
`half` and `round` go to the nearest, ties to even. With top = 2 ** bits - 1:

    key_offset[c]    = half(the least key[t, c] over t)
    key_scale[g]     = half(the greatest key[t, c] - key_offset[c] over t and the c of group g, / top)
    key_code[t, c]   = clamp(round((key[t, c] - key_offset[c]) / key_scale[g]), 0, top)
    peak[t]          = the value[t, c] of greatest magnitude over c; of two, the positive one
    value_scale[t]   = half(peak[t] / -zero)
    value_code[t, c] = clamp(round(value[t, c] / value_scale[t]) + zero, 0, top)

where a quotient by a zero scale counts as zero. Keys have a few huge channels that change little from
token to token. Offsets by channel absorb those, and a Hadamard rotation then gains nothing.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

PAGE_TOKENS = 32
PENDING_TOKENS = 16  # that a slot holds beyond its committed state
PAGE_ALIGNMENT = 64
PRECISION_MASK = PAGE_ALIGNMENT - 1


class KvPrecision(IntEnum):
    """A greater number is a smaller page."""

    F16 = 0
    Q8 = 1
    Q4 = 2

    @property
    def bits(self) -> int:
        return 16 >> self

    @property
    def key_group(self) -> int:
        """Neighbouring channels that share a key scale. Q8 has precision to spare, and no bytes."""
        return 16 if self is KvPrecision.Q8 else 1


@dataclass(frozen=True)
class SlotShape:
    pieces: int = 0
    committed_bytes: int = 1  # of a piece, which never straddles two pages
    pending_bytes: int = 1


@dataclass(frozen=True)
class KvShape:
    """The state that a network declares: keys and values in `layers` of its layers, and a slot."""

    layers: int
    heads: int
    head_size: int
    slot: SlotShape = SlotShape()

    @cached_property
    def page_bytes(self) -> int:
        """The size of an F16 page."""
        return self.bytes_at(KvPrecision.F16)

    def bytes_at(self, precision: KvPrecision) -> int:
        """The size of a page, padded at its end to a multiple of `PAGE_ALIGNMENT`."""
        head = 2 * PAGE_TOKENS * self.head_size * precision.bits // 8
        if precision is not KvPrecision.F16:
            head += 2 * (self.head_size + self.head_size // precision.key_group + PAGE_TOKENS)
        size = self.layers * self.heads * head
        if precision is KvPrecision.F16:  # only in a tiny network is a piece the larger
            size = max(size, self.slot.committed_bytes, self.slot.pending_bytes)
        return -(-size // PAGE_ALIGNMENT) * PAGE_ALIGNMENT

    @cached_property
    def committed_pages(self) -> int:
        """The first pages of a slot, which are all that a checkpoint needs."""
        return -(-self.slot.pieces // (self.page_bytes // self.slot.committed_bytes))

    @cached_property
    def slot_pages(self) -> int:
        return self.committed_pages - (-self.slot.pieces // (self.page_bytes // self.slot.pending_bytes))

    def sequence_bytes(self, tokens: int) -> int:
        """What one sequence of this length holds at F16."""
        return (pages_for(tokens) + self.slot_pages) * self.page_bytes

    def place(self, piece: int, *, pending: bool) -> tuple[int, int]:
        """Which of a slot's pages holds that part of a piece, and at what offset."""
        size = self.slot.pending_bytes if pending else self.slot.committed_bytes
        page, index = divmod(piece, self.page_bytes // size)
        return page + pending * self.committed_pages, index * size


def page_reference(offset: int, precision: KvPrecision) -> int:
    return offset | precision


def page_offset(page: int) -> int:
    return page & ~PRECISION_MASK


def page_precision(page: int) -> KvPrecision:
    return KvPrecision(page & PRECISION_MASK)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
