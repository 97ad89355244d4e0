"""The form that every constraint is translated to: regular expressions over bytes and calls of rules.

Expressions are interned, so equal ones are identical. They are matched by derivatives: `derive(symbol)`
is what may follow that symbol. A set of bytes is an int with one bit for each.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property, reduce
from operator import and_, attrgetter, or_
from typing import Any, NamedTuple, TypeVar, cast

from shohin.grammar.budget import TooComplex, spend

ALL_BYTES = (1 << 256) - 1
MAX_DEPTH = 150
MAX_COUNT = 1_000_000

_serials = itertools.count()
_IS_REGULAR, _DEPTH, _SERIAL = map(attrgetter, ("regular", "depth", "serial"))


class Rule:
    """A nonterminal. Its body is set afterwards where rules refer to each other."""

    def __init__(self, body: "Expr | None" = None) -> None:
        self.body = NOTHING if body is None else body
        self.shortest: bytes | None = None  # see shortest.settle
        self.call = Call(self)


class Expr:
    nullable = False  # matches no symbols at all; a call counts as a symbol

    def __init__(self, *parts: "Expr") -> None:
        self.parts = parts
        self.serial = next(_serials)
        self.regular: bool = all(map(_IS_REGULAR, parts))
        self.depth: int = 1 + max(map(_DEPTH, parts), default=0)
        self.derivatives: dict[int | Rule, Expr] = {}
        if self.depth > MAX_DEPTH:
            raise TooComplex("it is nested too deeply")

    def derive(self, symbol: int | Rule) -> "Expr":
        if (found := self.derivatives.get(symbol)) is None:
            spend()
            if isinstance(symbol, Rule) and symbol not in self.calls:
                return NOTHING  # not remembered, or a part that grammars share would keep them all alive
            possible = isinstance(symbol, Rule) or self.first >> symbol & 1
            found = self.derivatives[symbol] = self._derive(symbol) if possible else NOTHING
        return found

    def matches(self, data: bytes) -> bool:
        """For regular expressions only."""
        return reduce(Expr.derive, data, self).nullable

    def leading(self) -> Iterable["Expr"]:
        """The parts that the first symbol may belong to."""
        return self.parts

    @cached_property
    def heads(self) -> frozenset[int]:
        """Byte sets such that bytes which are in the same ones have the same derivative."""
        return frozenset().union(*(part.heads for part in self.leading()))

    @cached_property
    def first(self) -> int:
        """Every byte that can come first, and perhaps others."""
        return reduce(or_, self.heads, 0)

    @cached_property
    def calls(self) -> frozenset[Rule]:
        """The rules that can come first."""
        return frozenset().union(*(part.calls for part in self.leading() if not part.regular))

    @cached_property
    def pieces(self) -> list["Expr"]:
        """This and its parts, down to calls and to parts with no calls in them."""
        found, seen = [self], {self}
        for each in found:
            if not each.regular:
                fresh = [part for part in dict.fromkeys(each.parts) if part not in seen]
                seen.update(fresh)
                found += fresh
        spend(3 * len(found))
        return found

    def _derive(self, symbol: int | Rule) -> "Expr":
        return EMPTY


class OneOf(Expr):
    def __init__(self, allowed: int) -> None:
        super().__init__()
        self.allowed = allowed
        self.heads = frozenset([allowed])


class Literal(Expr):
    def __init__(self, data: bytes) -> None:
        super().__init__()
        self.data = data
        self.heads = frozenset([1 << data[0]])

    def _derive(self, symbol: int | Rule) -> Expr:
        return literal(self.data[1:])


class Call(Expr):
    def __init__(self, rule: Rule) -> None:
        super().__init__()
        self.rule = rule
        self.regular = False
        self.calls = frozenset([rule])


class Sealed(Expr):
    """A call of a grammar that was compiled on its own, and so can be part of many at no further cost.

    Nothing looks inside, so whoever uses it sees to it that no lexeme can overrun either of its ends.
    """

    def __init__(self, rule: Rule, name: str, definitions: dict[str, str]) -> None:
        super().__init__()
        self.rule = rule
        self.name, self.definitions = name, definitions  # in Lark
        self.regular = False
        self.calls = frozenset([rule])


class Concat(Expr):
    def __init__(self, *parts: Expr) -> None:
        super().__init__(*parts)
        self.nullable = all(part.nullable for part in parts)

    def leading(self) -> Iterator[Expr]:
        for part in self.parts:
            yield part
            if not part.nullable:
                return

    def _derive(self, symbol: int | Rule) -> Expr:
        rests = ((part.derive(symbol), index + 1) for index, part in enumerate(self.leading()))
        return either(*(concat(rest, *self.parts[index:]) for rest, index in rests if rest is not NOTHING))


class Either(Expr):
    def __init__(self, *parts: Expr) -> None:
        super().__init__(*parts)
        self.nullable = any(part.nullable for part in parts)

    def _derive(self, symbol: int | Rule) -> Expr:
        if isinstance(symbol, Rule):
            return either(*(part.derive(symbol) for part in self.parts if symbol in part.calls))
        spend(len(self.parts) // 16)
        return either(*(part.derive(symbol) for part in self.parts if part.first >> symbol & 1))


class Repeat(Expr):
    def __init__(self, part: Expr, low: int, high: int | None) -> None:
        super().__init__(part)
        self.part, self.low, self.high = part, low, high
        self.nullable = low == 0

    def _derive(self, symbol: int | Rule) -> Expr:
        rest = repeat(self.part, max(self.low - 1, 0), None if self.high is None else self.high - 1)
        return concat(self.part.derive(symbol), rest)


class Roster(NamedTuple):
    """Calls with a separator between them. Each may come once, except that the last may repeat."""

    members: tuple[Expr, ...]
    separator: Expr
    required: int  # so many of the first members must all come
    waits_for: tuple[int, ...]  # so many of the first members must have come before each


class Unordered(Expr):
    """One or more of a roster's members, other than those whose bits are set in `used`.

    Its one part allows any members in any number, which is all that most analyses need to know.
    """

    def __init__(self, roster: Roster, used: int = 0, whole: "Unordered | None" = None) -> None:
        member = NOTHING if whole else either(*roster.members)
        super().__init__(
            whole.parts[0] if whole else concat(member, repeat(concat(roster.separator, member)))
        )
        self.roster, self.used = roster, used
        self._by_used: dict[int, Unordered] = whole._by_used if whole else {0: self}
        self.missing = [
            each for bit, each in enumerate(roster.members[: roster.required]) if ~used >> bit & 1
        ]
        self._bits = {
            each.rule: bit
            for bit, (each, count) in enumerate(zip(roster.members, roster.waits_for, strict=True))
            if isinstance(each, Call) and not ~used & (1 << count) - 1 and ~used >> bit & 1
        }
        self.calls, self.regular = frozenset(self._bits), False
        spend(8 + len(roster.members) // 4)

    def _derive(self, symbol: int | Rule) -> Expr:
        assert isinstance(symbol, Rule)
        bit = self._bits[symbol]
        used = self.used if bit == len(self.roster.members) - 1 else self.used | 1 << bit
        rest = self._by_used.get(used) or self._by_used.setdefault(used, Unordered(self.roster, used, self))
        return either(NOTHING if rest.missing else EMPTY, concat(self.roster.separator, rest))


class Both(Expr):
    """The intersection of regular expressions."""

    def __init__(self, *parts: Expr) -> None:
        super().__init__(*parts)
        self.nullable = all(part.nullable for part in parts)
        self.first = reduce(and_, (part.first for part in parts))
        self.longest_ending: int | None = None  # spares slack.py a search, where the author knows a bound

    def _derive(self, symbol: int | Rule) -> Expr:
        spend(len(self.parts))
        return both(*(part.derive(symbol) for part in self.parts))


class Complement(Expr):
    """All other byte strings, text or not; so it belongs inside a `Both`."""

    def __init__(self, part: Expr) -> None:
        super().__init__(part)
        self.nullable = not part.nullable
        self.heads = part.heads | {ALL_BYTES}

    def _derive(self, symbol: int | Rule) -> Expr:
        return complement(self.parts[0].derive(symbol))


_E = TypeVar("_E", bound=Expr)
_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_interning = threading.RLock()


def intern(kind: type[_E], *arguments: Any) -> _E:
    # Keys hold serials, since a key that held expressions would keep their cycles alive for ever.
    key: tuple[Any, ...] = (kind, *[each.serial if isinstance(each, Expr) else each for each in arguments])
    spend(4 + len(arguments) // 2)
    if (found := _interned.get(key)) is None:
        spend(8 + len(arguments) // 2)
        with _interning:
            found = _interned.setdefault(key, kind(*arguments))
    return cast(_E, found)


NOTHING: Expr = Either()
EMPTY: Expr = Concat()
ANYTHING: Expr = Complement(NOTHING)


def one_of(allowed: int) -> Expr:
    return intern(OneOf, allowed) if allowed else NOTHING


def byte_range(low: int, high: int) -> int:
    return (1 << high + 1) - (1 << low) if low <= high else 0


def literal(text: bytes | str) -> Expr:
    data = text.encode() if isinstance(text, str) else text
    if len(data) < 2:
        return one_of(1 << data[0]) if data else EMPTY
    spend(len(data) // 64)
    return intern(Literal, data)


def concat(*parts: Expr) -> Expr:
    if NOTHING in parts:
        return NOTHING
    kept = [part for part in parts if part is not EMPTY]
    return intern(Concat, *kept) if len(kept) > 1 else kept[0] if kept else EMPTY


def either(*parts: Expr) -> Expr:
    if len(parts) == 1:
        return parts[0]
    kept = _flatten(Either, parts)
    if ANYTHING in kept:
        return ANYTHING
    if len(singles := [part for part in kept if isinstance(part, OneOf)]) > 1:
        kept = kept.difference(singles) | {one_of(reduce(or_, (part.allowed for part in singles)))}
    return _combine(Either, kept) if kept else NOTHING


def both(*parts: Expr) -> Expr:
    kept = _flatten(Both, parts) - {ANYTHING}
    if NOTHING in kept or any(isinstance(part, Complement) and part.parts[0] in kept for part in kept):
        return NOTHING
    if EMPTY in kept:
        return EMPTY if all(part.nullable for part in kept) else NOTHING
    return _combine(Both, kept) if kept else ANYTHING


def complement(part: Expr) -> Expr:
    if isinstance(part, Complement):
        return part.parts[0]
    return ANYTHING if part is NOTHING else intern(Complement, part)


def repeat(part: Expr, low: int = 0, high: int | None = None) -> Expr:
    if max(low, high or 0) > MAX_COUNT:
        raise TooComplex(f"a count is over {MAX_COUNT:,}")
    if high is not None and high < low:
        return NOTHING
    if high == 0 or part is EMPTY or part is NOTHING:
        return NOTHING if low and part is NOTHING else EMPTY
    return part if low == high == 1 else intern(Repeat, part, 0 if part.nullable else low, high)


def optional(part: Expr) -> Expr:
    return repeat(part, 0, 1)


def byte_classes(heads: Iterable[int]) -> list[int]:
    """Split the bytes in `heads` into the fewest sets that none of `heads` cuts through."""
    classes: list[int] = []
    seen = 0
    for head in heads:
        if head & seen:
            spend(len(classes) // 8)
            classes = [piece for each in classes for piece in (each & head, each & ~head) if piece]
        if head & ~seen:
            classes.append(head & ~seen)
        seen |= head
    return classes


def lowest_byte(allowed: int) -> int:
    return (allowed & -allowed).bit_length() - 1


def transitions(expr: Expr) -> Iterator[tuple[int, Expr]]:
    """Sets of first bytes, each with what may follow them."""
    for allowed in byte_classes(expr.heads):
        spend()
        if (rest := expr.derive(lowest_byte(allowed))) is not NOTHING:
            yield allowed, rest


def reachable(expr: Expr) -> list[Expr]:
    """The states of a regular expression's automaton."""
    states, seen = [expr], {expr}
    for state in states:
        for _, rest in transitions(state):
            if rest not in seen:
                seen.add(rest)
                states.append(rest)
    return states


def _callees(rule: Rule) -> Iterator[Rule]:
    return (each.rule for each in rule.body.pieces if isinstance(each, Call))


def order_rules(start: Rule) -> tuple[list[Rule], set[Rule]]:
    """The rules in use, callees before callers; and some of them, such that every cycle has one."""
    order: list[Rule] = []
    recursive: set[Rule] = set()
    done = {start: False}
    stack = [(start, _callees(start))]
    while stack:
        if (callee := next(stack[-1][1], None)) is None:
            order.append(stack.pop()[0])
            done[order[-1]] = True
        elif callee not in done:
            done[callee] = False
            stack.append((callee, _callees(callee)))
        elif not done[callee]:
            recursive.add(callee)
    return order, recursive


def forget_derivatives(start: Rule) -> None:
    """A pattern can have states without number, and its parts keep all that were ever reached."""
    pending, seen = [start.body], set()
    while pending:
        if (expr := pending.pop()) not in seen:
            spend()
            seen.add(expr)
            pending += expr.derivatives.values()  # their cycles would wait for one long collection
            expr.derivatives.clear()
            pending += [expr.rule.body] if isinstance(expr, Call) else expr.parts


def rebuild(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """An expression like `expr`, with each of its parts changed."""
    match expr:
        case Concat():
            return concat(*map(change, expr.parts))
        case Either():
            return either(*map(change, expr.parts))
        case Both():
            return both(*map(change, expr.parts))
        case Complement():
            return complement(change(expr.parts[0]))
        case Repeat():
            return repeat(change(expr.part), expr.low, expr.high)
        case Unordered(roster=roster):
            members = tuple(map(change, roster.members))
            return Unordered(roster._replace(members=members, separator=change(roster.separator)))
    return expr


def _flatten(kind: type[Expr], parts: Iterable[Expr]) -> set[Expr]:
    return {each for part in parts for each in (part.parts if isinstance(part, kind) else [part])}


def _combine(kind: type[Expr], parts: set[Expr]) -> Expr:
    return intern(kind, *sorted(parts, key=_SERIAL)) if len(parts) > 1 else parts.pop()
