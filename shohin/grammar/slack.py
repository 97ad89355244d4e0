"""A bound on how long an ending can become, so that a sequence with budget to spare needs no steering.

After any text, the shortest ending is at most `fixed` bytes plus the `weights` of the text's bytes. Only
bytes that open a level of recursion weigh anything: each pays for closing that level.
"""

import itertools
import math
from functools import cache

import msgspec

from shohin.grammar.budget import TooComplex, budget, spend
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
    order_rules,
    reachable,
)
from shohin.grammar.lexemes import first_bytes
from shohin.grammar.shortest import shortest_length

_SEARCH_STEPS = 100_000


class Slack(msgspec.Struct, frozen=True):
    fixed: float  # infinite if no bound was found
    weights: tuple[int, ...]


def find_slack(start: Rule) -> Slack:
    rules, recursive = order_rules(start)
    first = first_bytes(rules) if recursive else lambda expr: 0
    searches = itertools.count(1)  # each gets less, so that their total is bounded

    @cache
    def unfinished(expr: Expr) -> float:
        """The longest that the shortest ending gets inside `expr`, not looking into recursive rules."""
        spend()
        match expr:
            case OneOf() | Literal() | Sealed():  # what is sealed is never steered
                return shortest_length(expr)
            case Call():
                return shortest_length(expr) if expr.rule in recursive else unfinished(expr.rule.body)
            case Concat() | Either() | Repeat() | Unordered():
                return max((unfinished(part) + after for part, after in _parts(expr)), default=0)
            case Both() if expr.longest_ending is not None:
                return expr.longest_ending
        return searched(expr)

    def searched(expr: Expr) -> float:
        try:
            with budget(_SEARCH_STEPS // next(searches) ** 2):
                return max(map(shortest_length, reachable(expr)))
        except TooComplex:
            return _longest(expr, {})

    @cache
    def level(expr: Expr) -> tuple[int, int] | None:
        """If `expr` can recurse: the most it needs after such a call, and the bytes it then begins with."""
        if isinstance(expr, Call):
            return (0, first(expr)) if expr.rule in recursive else level(expr.rule.body)
        if expr.regular:
            return None
        inner = [(found, after) for part, after in _parts(expr) if (found := level(part))]
        if not inner:
            return None
        openers = 0
        for (_, begins), _ in inner:
            openers |= begins if isinstance(expr, Either) else first(expr)
        return max(needs + after for (needs, _), after in inner), openers

    weights = [0] * 256
    fixed = 0.0
    for rule in rules:  # callees first, which keeps the recursion shallow
        fixed = max(fixed, unfinished(rule.body))
        if (found := level(rule.body)) and rule in recursive and found[0]:
            spend(16)
            weights = [weight + found[0] * (found[1] >> byte & 1) for byte, weight in enumerate(weights)]
    # The outermost level is opened by no byte.
    outermost = level(start.body)
    inside = max((unfinished(rule.body) for rule in recursive), default=0)
    return Slack(max(fixed, inside + (outermost[0] if outermost else 0)), tuple(weights))


def _parts(expr: Expr) -> list[tuple[Expr, int]]:
    """Each part, with the fewest bytes that must follow it."""
    if isinstance(expr, Repeat):
        return [(expr.part, max(expr.low - 1, 0) * shortest_length(expr.part))]
    if isinstance(expr, Unordered):
        return [(expr.parts[0], shortest_length(expr) + shortest_length(expr.roster.separator))]
    found, after = [], 0
    for part in reversed(expr.parts):
        found.append((part, after))
        if isinstance(expr, Concat):
            after += shortest_length(part)
    return found


def _longest(expr: Expr, known: dict[Expr, float]) -> float:
    if expr not in known:
        spend()
        parts = [_longest(part, known) for part in expr.parts]
        match expr:
            case OneOf() | Literal():
                known[expr] = shortest_length(expr)
            case Concat():
                known[expr] = sum(parts)
            case Either():
                known[expr] = max(parts, default=0)
            case Both():
                known[expr] = min(parts)
            case Repeat() if expr.high is not None:
                known[expr] = expr.high * parts[0]
            case _:
                known[expr] = math.inf
    return known[expr]
