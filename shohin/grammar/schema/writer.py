"""Shapes as a grammar of JSON text. Each of JSON's own tokens is a rule, and so one lexeme."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from decimal import Decimal
from typing import Any

from msgspec.structs import replace

from shohin.grammar.budget import spend
from shohin.grammar.expressions import (
    EMPTY,
    NOTHING,
    Expr,
    Roster,
    Rule,
    Unordered,
    both,
    concat,
    either,
    literal,
    repeat,
)
from shohin.grammar.lark import MAX_UNORDERED
from shohin.grammar.lexemes import Delimited
from shohin.grammar.regex import full_match
from shohin.grammar.schema import numbers, strings
from shohin.grammar.schema.document import Claim, Document
from shohin.grammar.schema.keywords import Reader
from shohin.grammar.schema.shapes import Claims, Shape, distinct, intersection, only
from shohin.grammar.shortest import shortest

MAX_INDENT = 32
MAX_UNIQUE_VALUES = 10

_SPACE = full_match(rf"(?: |\n[ \t]{{0,{MAX_INDENT}}})?")
_QUOTE = literal('"')
_WORDS = ("null", "true", "false")


def json_value(schema: Any) -> Expr:
    """The JSON texts that satisfy a decoded schema, with no whitespace around them."""
    document = Document(schema)
    writer = Writer(Reader(document))
    return writer.finish(writer.value((Claim(document.root),)))


class Writer:
    def __init__(self, reader: Reader, *, any_order: bool = False) -> None:
        """Without `any_order`, a member comes only after the required ones that are named before it."""
        self._reader = reader
        self._any_order = any_order
        self._rules: dict[Hashable, Rule] = {}
        self._unwritten: list[tuple[Rule, Callable[[], Expr]]] = []
        self._comma = self._token(concat(literal(","), _SPACE))
        self._colon = self._token(concat(literal(":"), _SPACE))

    def finish(self, start: Expr) -> Expr:
        """Write the rules that `start` needs."""
        for rule, body in self._unwritten:
            rule.body = body()
        return start

    def objects(self, shapes: Iterable[Shape]) -> Expr:
        return either(*map(self._shape, shapes))

    def _rule(self, key: Hashable, body: Callable[[], Expr], kind: type[Rule] = Rule) -> Expr:
        if key not in self._rules:
            spend(8)
            self._rules[key] = kind()
            self._unwritten.append((self._rules[key], body))
        return self._rules[key].call

    def _token(self, text: Expr) -> Expr:
        return self._rule(text, lambda: text, Delimited) if text.regular and text is not NOTHING else text

    def _string(self, content: Expr) -> Expr:
        return self._token(concat(_QUOTE, content, _QUOTE))

    def value(self, claims: Claims) -> Expr:
        if not (shapes := self._reader.shapes(distinct(claims))):
            return NOTHING
        if len(shapes) == 1:
            return self._shape(shapes[0])
        return self._rule(frozenset(shapes), lambda: either(*map(self._shape, shapes)))

    def _shape(self, shape: Shape) -> Expr:
        if shape.kind == "string":
            return self._string(self._content(shape))
        if shape.kind == "array":
            return self._rule(shape, lambda: self._array(shape))
        if shape.kind == "object":
            return self._rule(shape, lambda: self._object(shape))
        return self._token(self._scalar(shape))

    def _scalar(self, shape: Shape) -> Expr:
        if shape.kind in _WORDS:
            return literal(shape.kind)
        if shape.values is not None:
            return either(*map(literal, self._spellings(shape)))
        return numbers.number(shape.texts, shape.bounds)

    def _enclosed(self, brackets: str, filled: Expr, may_be_empty: bool) -> Expr:
        opening, closing = map(literal, brackets)
        close = concat(filled, self._token(concat(_SPACE, closing)))
        empty = self._token(closing) if may_be_empty else NOTHING
        return concat(self._token(concat(opening, _SPACE)), either(close, empty))

    def _array(self, shape: Shape) -> Expr:
        self._reader.refuse(*shape.refusals)
        if shape.unique and (shape.high is None or shape.high > 1) and (unique := self._unique_array(shape)):
            return unique
        edges = [edge or 0 for _, *ends in shape.items for edge in ends] + [
            each.start for each in shape.tallies
        ]
        alike_from = max([1, *edges])

        def satisfied(counts: tuple[int, ...]) -> bool:
            return all(count >= tally.low for count, tally in zip(counts, shape.tallies, strict=True))

        def go_on(index: int, counts: tuple[int, ...]) -> Expr:
            """What may follow `index` items, with these counts for the tallies."""
            if shape.high is None:
                index = min(index, max(alike_from, shape.low))
            return self._rule((shape, index, counts), lambda: rest(index, counts))

        def rest(index: int, counts: tuple[int, ...]) -> Expr:
            if index >= alike_from and satisfied(counts) and all(each.high is None for each in shape.tallies):
                item = concat(self._comma, self.value(shape.claims_at(index)))
                return repeat(item, max(shape.low - index, 0), shape.high and shape.high - index)
            ended = EMPTY if index >= shape.low and satisfied(counts) else NOTHING
            return either(ended, concat(self._comma, item_on(index, counts)))

        def item_on(index: int, counts: tuple[int, ...]) -> Expr:
            if index == shape.high:
                return NOTHING
            choices = []
            for outcome in itertools.product(*_tally_outcomes(shape, index, counts)):
                spend(4)
                claims = (*shape.claims_at(index), *(claim for claims, _ in outcome for claim in claims))
                choices.append(concat(self.value(claims), go_on(index + 1, tuple(n for _, n in outcome))))
            return either(*choices)

        zeros = (0,) * len(shape.tallies)
        return self._enclosed("[]", item_on(0, zeros), shape.low == 0 and satisfied(zeros))

    def _unique_array(self, shape: Shape) -> Expr | None:
        kinds = self._reader.shapes(shape.claims_at(0))
        listed = all(each.values is not None or each.kind in _WORDS for each in kinds)
        values = distinct(value for each in kinds for value in self._each_value(each)) if listed else ()
        uniform = all(start == 0 and stop is None for _, start, stop in shape.items) and not shape.tallies
        if not listed or not uniform or len(values) > MAX_UNIQUE_VALUES:
            problem = (
                f"is supported only where all items come from one list of up to {MAX_UNIQUE_VALUES} scalars"
            )
            self._reader.refuse(shape.unique[0].error("uniqueItems", problem))
            return None

        def one_more(used: frozenset[Expr]) -> Expr:
            unused = (value for value in values if value not in used and len(used) != shape.high)
            return either(*(concat(value, go_on(used | {value})) for value in unused))

        def go_on(used: frozenset[Expr]) -> Expr:
            ended = EMPTY if len(used) >= shape.low else NOTHING
            return self._rule((shape, used), lambda: either(ended, concat(self._comma, one_more(used))))

        return self._enclosed("[]", one_more(frozenset()), shape.low == 0)

    def _each_value(self, shape: Shape) -> list[Expr]:
        if shape.kind in _WORDS:
            return [self._shape(shape)]
        return list(
            map(self._string if shape.kind == "string" else self._token, map(literal, self._spellings(shape)))
        )

    def _object(self, shape: Shape) -> Expr:
        members = self._members(shape, self._member, self._comma)
        return self._enclosed("{}", members, not shape.required and shape.low == 0)

    def _member(self, key: Expr, claims: Claims) -> Expr:
        return concat(self._string(key), self._colon, self.value(claims))

    def _members(self, shape: Shape, member: Callable[[Expr, Claims], Expr], separator: Expr) -> Expr:
        """One or more, each of them written by `member`."""
        self._reader.refuse(*shape.refusals)
        claims: dict[str, list[Claim]] = {name: [] for name, _ in shape.properties}
        claims |= {name: [] for name in shape.required}
        for name, claim in shape.properties:
            claims[name].append(claim)
        keys = None
        if shape.names:
            keys = either(
                *map(self._content, intersection([self._reader.shapes(shape.names), only("string")]))
            )
        named = {
            name: member(literal(strings.spelled(name)), (*own, *self._reader.claims_on(shape, name)))
            if keys is None or keys.matches(strings.spelled(name))
            else NOTHING
            for name, own in claims.items()
        }
        other = either(*itertools.starmap(member, self._other_members(shape, list(claims), keys)))
        if other is not NOTHING and shape.low > len(shape.required) + 1:
            # A grammar cannot tell free keys apart, and a repeated key would count only once.
            problem = (
                "is not supported where two or more keys that 'properties' does not name could be needed"
            )
            self._reader.refuse(shape.counted[0].error("minProperties", problem))
            shape = replace(shape, low=0)
        is_counted = shape.low > max(len(shape.required), 1) or shape.high is not None
        if self._any_order:
            fits = len(shape.required) <= MAX_UNORDERED
        else:
            fits = len(shape.required) < len(named) <= MAX_UNORDERED
        return (self._unordered if fits and not is_counted else self._in_order)(
            shape, named, other, separator
        )

    def _unordered(self, shape: Shape, named: dict[str, Expr], other: Expr, separator: Expr) -> Expr:
        required = frozenset(shape.required)
        counts = itertools.accumulate((name in required and not self._any_order for name in named), initial=0)
        waits_for = dict(zip(named, counts, strict=False))
        names = sorted(named, key=lambda name: name not in required)
        once, beyond = names[:MAX_UNORDERED], names[MAX_UNORDERED:]
        members = [*map(named.__getitem__, once), either(other, *map(named.__getitem__, beyond))]
        calls = tuple(NOTHING if each is NOTHING else Rule(each).call for each in members)
        counted = (*map(waits_for.__getitem__, once), len(required))
        return Unordered(Roster(calls, separator, len(required), counted))

    def _in_order(self, shape: Shape, named: dict[str, Expr], other: Expr, separator: Expr) -> Expr:
        members, required = list(named.values()), frozenset(shape.required)
        needed = [name in required for name in named]
        needed_after = [*itertools.accumulate(reversed(needed), initial=0)][::-1]

        def go_on(index: int, count: int) -> Expr:
            """The members from the `index`th named one on, after `count` others. At least one in all."""
            if shape.high is None:
                count = min(count, max(shape.low, 1))
            elif count + needed_after[index] > shape.high:
                return NOTHING
            return self._rule((shape, separator, index, count), lambda: rest(index, count))

        def rest(index: int, count: int) -> Expr:
            comma = separator if count else EMPTY
            if index < len(members):
                skipped = NOTHING if needed[index] else go_on(index + 1, count)
                return either(concat(comma, members[index], go_on(index + 1, count + 1)), skipped)
            room = None if shape.high is None else shape.high - count - 1
            more = concat(comma, other, repeat(concat(separator, other), 0, room))
            ended = EMPTY if count >= max(shape.low, 1) else NOTHING
            return either(ended, more if count + 1 >= shape.low else NOTHING)

        return go_on(0, 0)

    def _other_members(
        self, shape: Shape, named: list[str], keys: Expr | None
    ) -> Iterator[tuple[Expr, Claims]]:
        """Keys and their claims, for each combination of patterns that a key might match."""
        patterns = distinct(
            pattern
            for each in shape.members
            for pattern in (each.pattern, *each.spared_patterns)
            if pattern is not None
        )
        regions: list[tuple[frozenset[str], Expr]] = [(frozenset(), strings.free_key(named))]
        for pattern in patterns:
            inside = [(hit | {pattern}, both(key, self._reader.pattern(pattern))) for hit, key in regions]
            outside = [(hit, both(key, self._reader.pattern(pattern, False))) for hit, key in regions]
            regions = [(hit, key) for hit, key in inside + outside if shortest(key) is not None]
        for hit, key in regions:
            claims = tuple(
                each.claim
                for each in shape.members
                if (each.pattern is None or each.pattern in hit) and hit.isdisjoint(each.spared_patterns)
            )
            if self._reader.shapes(claims):
                yield key if keys is None else both(key, keys), claims

    def _spellings(self, shape: Shape) -> Iterator[bytes]:
        """Those of the shape's listed values that meet its other conditions."""
        self._reader.refuse(*shape.refusals)
        for value in sorted(shape.values or ()):
            spend(4)
            if isinstance(value, Decimal):
                text = f"{value:f}".encode()
            elif shape.low <= len(value) and (shape.high is None or len(value) <= shape.high):
                text = strings.spelled(value)
            else:
                continue
            if all(each.matches(text) for each in shape.texts) and all(
                each.admits(value) for each in shape.bounds
            ):
                yield text

    def _content(self, shape: Shape) -> Expr:
        self._reader.refuse(*shape.refusals)
        if shape.values is not None:
            return either(*map(literal, self._spellings(shape)))
        return strings.content(shape.texts, shape.low, shape.high)


def _tally_outcomes(shape: Shape, index: int, counts: tuple[int, ...]) -> Iterator[list[tuple[Claims, int]]]:
    """For each tally, what the next item may be, and the count after it."""
    for (claim, low, high, start), count in zip(shape.tallies, counts, strict=True):
        if index < start or (high is None and count >= low):
            yield [((), count)]
        elif high is None:
            yield [((claim,), count + 1), ((), count)]  # a match that goes uncounted does no harm
        else:
            yield [((~claim,), count), *([((claim,), count + 1)] if count < high else [])]
