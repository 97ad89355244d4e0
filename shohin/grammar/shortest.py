"""The shortest text that an expression matches.

Ties go to the first in a fixed order of bytes, so that what remains of a shortest text is itself the
shortest ending. Texts here are spelled in ranks of that order; `spell` turns them into bytes.
"""

import heapq
import string
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from shohin.grammar.budget import TooComplex, spend
from shohin.grammar.expressions import (
    Both,
    Call,
    Concat,
    Either,
    Expr,
    Literal,
    OneOf,
    Repeat,
    Rule,
    Sealed,
    Unordered,
    transitions,
)

MAX_SHORTEST_BYTES = 65_536

# Letters and digits lead, as runs of them take few tokens and every vocabulary has them.
_ORDER = bytes(dict.fromkeys((string.ascii_letters + string.digits + " ").encode() + bytes(range(33, 256))))
_ORDER += b"\n\t" + bytes(byte for byte in range(32) if byte not in b"\n\t")
_RANKS = bytes(_ORDER.index(byte) for byte in range(256))
_PLAIN = (OneOf, Literal, Concat, Either, Repeat)
_SIGNPOSTS = 256  # how far along a found text the answer is left behind, for later searches to run into
_MEMO = "_shortest"  # kept on the expression, so that it lives exactly as long


def spell(ranks: bytes) -> bytes:
    return ranks.translate(_ORDER)


def ranks_of(text: bytes) -> bytes:
    return text.translate(_RANKS)


def least(texts: Iterable[bytes | None]) -> bytes | None:
    return min((text for text in texts if text is not None), key=lambda text: (len(text), text), default=None)


def shortest(expr: Expr) -> bytes | None:
    """None if nothing matches. Any rules that `expr` calls must have been settled."""
    memo: dict[str, bytes | None] = vars(expr)
    if _MEMO not in memo:
        memo[_MEMO] = _from_parts(expr, shortest)
    return memo[_MEMO]


def shortest_length(expr: Expr) -> int:
    return len(shortest(expr) or b"")


def settle(rules: Sequence[Rule]) -> None:
    """Find each rule's shortest text. It is quickest with callees first."""
    known: dict[Expr, bytes | None] = {}

    def so_far(expr: Expr) -> bytes | None:
        if expr.regular:
            return shortest(expr)
        if isinstance(expr, Call):
            return expr.rule.shortest
        if expr not in known:
            known[expr] = _from_parts(expr, so_far)
        return known[expr]

    changed = True
    while changed:
        changed = False
        known.clear()
        for rule in rules:
            if (text := least([rule.shortest, so_far(rule.body)])) != rule.shortest:
                rule.shortest, changed = text, True


def _from_parts(expr: Expr, of: Callable[[Expr], bytes | None]) -> bytes | None:
    spend(1 + len(expr.parts) // 4)
    if expr.nullable:
        return b""
    match expr:
        case OneOf():
            return _best_rank(expr.allowed)
        case Literal():
            return ranks_of(expr.data)
        case Call() | Sealed():
            return expr.rule.shortest
        case Unordered(missing=[]):
            return least(of(rule.call) for rule in expr.calls)
        case Unordered(roster=roster):
            texts = [text for member in expr.missing if (text := of(member)) is not None]
            if len(texts) < len(expr.missing) or (separator := of(roster.separator)) is None:
                return None
            return _checked(
                separator.join(texts if any(roster.waits_for[: roster.required]) else sorted(texts))
            )
        case Either():
            return least(map(of, expr.parts))
        case Concat() | Repeat():
            texts = [text for part in expr.parts if (text := of(part)) is not None]
            if len(texts) < len(expr.parts):
                return None
            count = expr.low if isinstance(expr, Repeat) else 1
            return _checked(b"".join(texts), count)
    return _search(expr)


def _checked(text: bytes, count: int = 1) -> bytes:
    if count * len(text) > MAX_SHORTEST_BYTES:
        raise TooComplex(f"a part of it needs over {MAX_SHORTEST_BYTES:,} bytes of output")
    spend(count * len(text) // 256)
    return text * count


@lru_cache(maxsize=4096)
def _best_rank(allowed: int) -> bytes:
    return bytes([next(rank for rank, byte in enumerate(_ORDER) if allowed >> byte & 1)])


def _search(start: Expr) -> bytes | None:
    """A* over derivatives, for expressions whose parts do not tell."""
    queue: list[tuple[int, bytes, int, Expr | None]] = [(0, b"", 0, start)]
    visited: set[Expr] = set()
    while queue:
        _, path, _, expr = heapq.heappop(queue)
        if expr is None or expr.nullable:
            for done, byte in enumerate(spell(path[:_SIGNPOSTS]), 1):
                start = start.derive(byte)
                vars(start)[_MEMO] = path[done:]
            return path
        if expr in visited:
            continue
        visited.add(expr)
        for allowed, rest in transitions(expr):
            spend(2 + len(path) // 256)
            longer = path + _best_rank(allowed)
            if _MEMO in vars(rest) or isinstance(rest, _PLAIN):
                if (ending := shortest(rest)) is not None:
                    heapq.heappush(queue, (len(longer) + len(ending), longer + ending, -rest.serial, None))
            elif rest not in visited and (needed := _at_least(rest)) is not None:
                heapq.heappush(queue, (len(longer) + needed, longer, rest.serial, rest))
    for expr in visited:
        vars(expr)[_MEMO] = None
    return None


def _at_least(expr: Expr) -> int | None:
    if not isinstance(expr, Both):
        return 0
    spend(len(expr.parts))
    parts = [part for part in expr.parts if isinstance(part, _PLAIN)]
    return None if None in map(shortest, parts) else max(map(shortest_length, parts), default=0)
