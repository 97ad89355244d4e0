"""Sets of characters, as sorted ranges of code points, and the bytes that spell them."""

from collections.abc import Iterable
from functools import lru_cache

from shohin.grammar.budget import spend
from shohin.grammar.expressions import EMPTY, Expr, byte_range, concat, either, one_of

Ranges = tuple[tuple[int, int], ...]

LAST = 0x10FFFF
EVERY_CHARACTER: Ranges = ((0, 0xD7FF), (0xE000, LAST))  # UTF-8 has no surrogates

# For each length of encoding: its code points, its lead byte's fixed bits, and its continuation bytes.
_ENCODINGS = ((0, 0x7F, 0, 0), (0x80, 0x7FF, 0xC0, 1), (0x800, 0xFFFF, 0xE0, 2), (0x10000, LAST, 0xF0, 3))


def merge(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    spend(len(merged) // 2)
    return tuple(merged)


def invert(ranges: Ranges) -> Ranges:
    edges = [(-1, -1), *ranges, (LAST + 1, LAST + 1)]
    gaps = ((edges[index][1] + 1, edges[index + 1][0] - 1) for index in range(len(ranges) + 1))
    return tuple((low, high) for low, high in gaps if low <= high)


def intersect(first: Ranges, second: Ranges) -> Ranges:
    return invert(merge(invert(first) + invert(second)))


def ranges_of(characters: Iterable[str]) -> Ranges:
    return merge((ord(character), ord(character)) for character in characters)


@lru_cache(maxsize=256)
def utf8(ranges: Ranges) -> Expr:
    """Any one of these characters."""
    if ranges and ranges[-1][1] < 0x80:
        return one_of(sum(byte_range(low, high) for low, high in ranges))
    ranges = intersect(ranges, EVERY_CHARACTER)
    return either(
        *(_encode(intersect(ranges, ((low, high),)), lead, more) for low, high, lead, more in _ENCODINGS)
    )


@lru_cache(maxsize=1024)
def _encode(ranges: Ranges, lead: int, continuations: int) -> Expr:
    size = 64**continuations
    blocks: dict[int, list[tuple[int, int]]] = {}
    for low, high in ranges:
        for block in range(low // size, high // size + 1):
            base = block * size
            blocks.setdefault(block, []).append((max(low - base, 0), min(high - base, size - 1)))
    spend(len(blocks))
    leads: dict[Expr, int] = {}
    for block, inside in blocks.items():
        rest = _encode(tuple(inside), 0x80, continuations - 1) if continuations else EMPTY
        leads[rest] = leads.get(rest, 0) | 1 << (lead | block)
    return either(*(concat(one_of(allowed), rest) for rest, allowed in leads.items()))
