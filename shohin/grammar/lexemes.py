"""Choosing lexemes so that llguidance's greedy lexer cannot change what a grammar means.

A lexeme is a largest part with no calls in it. The lexer never ends one while another can go on, so with
`x: "a" | "ab"` it would reject `abc` for `x "bc"`. Single bytes are immune but slow. We keep every lexeme
that cannot overrun the end of another, and break up the rest until none can.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, reduce
from operator import and_, or_

from shohin.grammar.budget import TooComplex, budget, spend
from shohin.grammar.expressions import (
    ALL_BYTES,
    ANYTHING,
    EMPTY,
    NOTHING,
    Both,
    Call,
    Complement,
    Concat,
    Either,
    Expr,
    Literal,
    OneOf,
    Repeat,
    Rule,
    byte_classes,
    byte_range,
    concat,
    either,
    lowest_byte,
    one_of,
    order_rules,
    reachable,
    rebuild,
    repeat,
    transitions,
)
from shohin.grammar.shortest import settle, shortest

_ANALYSIS_STEPS = 60_000
_LARGE_COUNT = 40
_LETTERS = byte_range(ord("a"), ord("z"))
_FIRST, _LATER = 1, 2  # where in a text a lexeme may stand


class Delimited(Rule):
    """A rule for one lexeme, such as one of JSON's. These never overrun each other, so none are compared."""


class Redundant(Rule):
    """An alternative that matches nothing new. It tells a parser more, and masks leave it out."""


def as_rules(expr: Expr) -> Expr:
    """A regular expression's automaton, with a rule for each state and lexemes of one byte."""
    rules = {state: Rule() for state in reachable(expr)}
    for state, rule in rules.items():
        steps = (concat(one_of(allowed), rules[rest].call) for allowed, rest in transitions(state))
        rule.body = either(EMPTY if state.nullable else NOTHING, *steps)
    return rules[expr].call


def first_bytes(rules: list[Rule]) -> Callable[[Expr], int]:
    """A function from a part of these settled rules to the bytes that it may begin with."""
    of_rule = dict.fromkeys(rules, 0)

    @cache
    def first(expr: Expr) -> int:
        if expr.regular or isinstance(expr, Call):
            return of_rule[expr.rule] if isinstance(expr, Call) else expr.first
        found = 0
        for part in expr.parts:
            spend()
            found |= of_rule[part.rule] if isinstance(part, Call) else first(part)
            if isinstance(expr, Concat) and shortest(part) != b"":
                break
        return found

    changed = True
    while changed:
        changed = False
        first.cache_clear()
        for rule in rules:
            if (found := first(rule.body)) != of_rule[rule]:
                of_rule[rule], changed = found, True
    return first


def separate_lexemes(start: Rule) -> Rule:
    """An equivalent grammar, with no dead ends, that is safe to lex greedily."""
    rules = order_rules(start)[0]
    if any(_is_useless(part) for rule in rules for part in rule.body.pieces):
        start = _rewrite(start, lambda lexeme: lexeme)
        rules = order_rules(start)[0]
    try:
        with budget(_ANALYSIS_STEPS * (2 + len(rules) // 1000)):
            safe = start
            while overrunning := _overrunning(rules):
                safe = _rewrite(safe, lambda each: _split(each, _wrap) if each in overrunning else each)
                rules = order_rules(safe)[0]
            return safe
    except TooComplex:
        shatter: Callable[[Expr], Expr] = cache(lambda each: _wrap(_split(each, shatter)))
        return _rewrite(start, shatter)


def ends_inside_words(start: Rule) -> bool:
    """Whether lexemes can part a word at many letters, so that a mask parses most of the vocabulary."""
    return any(
        min((lexeme.first & _LETTERS).bit_count(), (after & _LETTERS).bit_count()) > 4
        for lexeme, after in _follows(order_rules(start)[0]).items()
    )


def has_unclear_loops(start: Rule) -> bool:
    """Whether a byte can both go on with a repetition and follow it, which is how states multiply."""

    @cache
    def is_unclear(expr: Expr, after: int) -> bool:
        spend()
        if isinstance(expr, Repeat):
            if expr.low != expr.high and expr.first & after:
                return True
            after |= 0 if expr.high == 1 else expr.first
        for part in reversed(expr.parts):
            if part.parts and is_unclear(part, after):
                return True
            if isinstance(expr, Concat):
                after = part.first | (after if part.nullable else 0)
        return False

    return any(is_unclear(rule.body, 0) for rule in order_rules(start)[0])


def _is_useless(expr: Expr) -> bool:
    return shortest(expr) is None or (isinstance(expr, Call) and isinstance(expr.rule, Redundant))


def _wrap(expr: Expr) -> Expr:
    return expr if expr is EMPTY or isinstance(expr, OneOf) else Rule(expr).call


def _split(lexeme: Expr, piece: Callable[[Expr], Expr]) -> Expr:
    if lexeme is EMPTY or isinstance(lexeme, OneOf):
        return lexeme
    if isinstance(lexeme, Literal):
        return concat(*(one_of(1 << byte) for byte in lexeme.data), Rule(EMPTY).call)
    if isinstance(lexeme, Concat | Either | Repeat):
        return rebuild(lexeme, lambda part: Rule(piece(part)).call)
    return as_rules(lexeme)


def _rewrite(start: Rule, replace: Callable[[Expr], Expr]) -> Rule:
    """A settled copy with each lexeme replaced, and without the parts that match nothing."""
    copies = {rule: type(rule)() for rule in order_rules(start)[0]}
    replaced = False

    @cache
    def copy(expr: Expr) -> Expr:
        nonlocal replaced
        if _is_useless(expr):
            return NOTHING
        if expr.regular:
            replaced |= (replacement := replace(expr)) is not expr
            return replacement
        return copies[expr.rule].call if isinstance(expr, Call) else rebuild(expr, copy)

    for rule, duplicate in copies.items():
        spend(4)
        duplicate.body, duplicate.shortest = copy(rule.body), rule.shortest
    if not replaced:
        return copies[start]
    settle(order_rules(copies[start])[0])
    return _rewrite(copies[start], lambda lexeme: lexeme)


def _overrunning(rules: list[Rule]) -> set[Expr]:
    """The lexemes that can go on with a byte before which some lexeme might have to end."""
    parts = (part for rule in rules if not isinstance(rule, Delimited) for part in rule.body.pieces)
    if not (others := {part for part in parts if part.regular and part.first}):
        return set()
    follows, places = _follows(rules), _places(rules[-1])
    relax: Callable[[Expr], Expr] = cache(lambda expr: _relax(expr, relax))
    alphabet: Callable[[Expr], int] = cache(lambda expr: _alphabet(expr, alphabet))
    found = set()
    for longer in follows:
        if isinstance(longer, OneOf):
            continue
        rivals = follows if longer in others else others
        spend(len(rivals) // 8)
        if any(
            _overruns(relax(longer), relax(rival), follows[rival])
            for rival in rivals
            if rival.first & longer.first
            and places[rival] & places[longer]
            and follows[rival]
            and follows[rival] & alphabet(longer)
        ):
            found.add(longer)
    return found


def _follows(rules: list[Rule]) -> dict[Expr, int]:
    """For each lexeme, the bytes that may come right after it."""
    first = first_bytes(rules)
    follows: dict[Expr, int] = defaultdict(int)
    pending = [(rule.body, 0) for rule in rules]
    while pending:
        spend()
        expr, after = pending.pop()
        if expr in follows and not after & ~follows[expr]:
            continue
        follows[expr] = after = follows[expr] | after
        if isinstance(expr, Call):
            pending.append((expr.rule.body, after))
        elif not expr.regular:
            if isinstance(expr, Repeat) and expr.high != 1:
                after |= first(expr)
            for part in reversed(expr.parts):
                pending.append((part, after))
                if isinstance(expr, Concat):
                    after = first(part) | (after if shortest(part) == b"" else 0)
    return {expr: after for expr, after in follows.items() if expr.regular}


def _places(start: Rule) -> dict[Expr, int]:
    """A lexeme that can only open the text, such as free prose, never meets one that cannot open it."""
    places: dict[Expr, int] = defaultdict(int)
    pending = [(start.body, _FIRST)]
    while pending:
        expr, place = pending.pop()
        if not place & ~places[expr]:
            continue
        places[expr] |= place
        if isinstance(expr, Call):
            pending.append((expr.rule.body, place))
        elif not expr.regular:
            if isinstance(expr, Repeat) and expr.high != 1:
                place |= _LATER
            for part in expr.parts:
                pending.append((part, place))
                if isinstance(expr, Concat):
                    place = _LATER | (place if shortest(part) == b"" else 0)
    return places


def _overruns(longer: Expr, rival: Expr, after_rival: int) -> bool:
    ours, theirs = _prefix(longer), _prefix(rival)
    if not (ours.startswith(theirs) or theirs.startswith(ours)) or (
        isinstance(longer, Literal) and ours == theirs
    ):
        return False
    pairs, seen = [(longer, rival)], set()
    for longer, rival in pairs:
        for allowed in byte_classes(longer.heads | rival.heads):
            spend()
            if not allowed & longer.first & rival.first:
                continue
            pair = longer.derive(lowest_byte(allowed)), rival.derive(lowest_byte(allowed))
            if pair[1].nullable and _may_go_on(pair[0], after_rival):
                return True
            if pair not in seen:
                seen.add(pair)
                pairs.append(pair)
    return False


def _prefix(expr: Expr) -> bytes:
    """Bytes that all its texts begin with."""
    if isinstance(expr, Concat) and expr.parts:
        return _prefix(expr.parts[0])
    return expr.data if isinstance(expr, Literal) else b""


def _may_go_on(expr: Expr, with_bytes: int) -> bool:
    return bool(expr.first & with_bytes) and any(allowed & with_bytes for allowed, _ in transitions(expr))


def _relax(expr: Expr, relax: Callable[[Expr], Expr]) -> Expr:
    """A superset with few states."""
    if isinstance(expr, Repeat) and max(expr.low, expr.high or 0) > _LARGE_COUNT:
        return repeat(relax(expr.part), min(expr.low, 1))
    if isinstance(expr, Concat | Either | Repeat):
        return rebuild(expr, relax)
    if isinstance(expr, Both) and expr.longest_ending is not None:
        return next((relax(part) for part in expr.parts if not isinstance(part, Complement)), ANYTHING)
    return expr


def _alphabet(expr: Expr, alphabet: Callable[[Expr], int]) -> int:
    spend()
    if isinstance(expr, Literal):
        return sum(1 << byte for byte in set(expr.data))
    if isinstance(expr, Both):
        return reduce(and_, map(alphabet, expr.parts))
    if isinstance(expr, Complement):
        return ALL_BYTES
    return reduce(or_, map(alphabet, expr.parts), expr.first)
