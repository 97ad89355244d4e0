"""An Earley parser over bytes, which also knows the shortest way to finish.

States are immutable and shared between equal situations, so the parser turns into an automaton as it is
used, and going back costs nothing.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from weakref import WeakValueDictionary

from shohin.grammar.budget import spend
from shohin.grammar.expressions import (
    NOTHING,
    Concat,
    Either,
    Expr,
    Literal,
    OneOf,
    Rule,
    byte_classes,
    forget_derivatives,
    lowest_byte,
)
from shohin.grammar.shortest import least, ranks_of, shortest, spell

# What is left of a rule, that rule, and where it began; None stands for the present position.
_Item = tuple[Expr, Rule, "_Origin | None"]
_STEP_WORK = 40  # beside that for its items


class _Origin:
    """A position at which rules began: who waits for each, and the shortest ending after each."""

    def __init__(self, waiting: dict[Rule, set[_Item]]) -> None:
        self.waiting = waiting
        self.endings: dict[Rule, bytes | None] = dict.fromkeys(waiting)
        changed = True
        while changed:
            changed = False
            for rule, items in waiting.items():
                if (ending := _ending(items, self)) != self.endings[rule]:
                    self.endings[rule], changed = ending, True


class State:
    def __init__(self, items: frozenset[_Item], accepting: bool) -> None:
        self.items = items
        self.accepting = accepting

    @cached_property
    def ending(self) -> bytes | None:
        """The shortest bytes that lead to acceptance; None in the dead state."""
        ranks = b"" if self.accepting else _ending(self.items, None)
        return None if ranks is None else spell(ranks)

    @cached_property
    def byte_classes(self) -> list[int]:
        """Sets of bytes that lead to one state. Bytes in none of them lead to the dead state."""
        return byte_classes(frozenset().union(*(expr.heads for expr, _, _ in self.items)))

    def listed(self) -> Iterator[tuple[bytes, bytes]]:
        """Each way to go on: the fixed text that it begins with, if any, and its ending, as ranks."""
        for expr, rule, origin in self.items:
            if origin and (after := origin.endings[rule]) is not None:
                for text, rest in _alternatives((expr,)):
                    if (text or rest) and None not in (endings := list(map(shortest, rest))):
                        yield text, b"".join([ranks_of(text), *filter(None, endings), after])


class Parser:
    """Not thread-safe. `start` must be settled, and no rule may call it."""

    def __init__(self, start: Rule) -> None:
        self._top = start
        self._origins: WeakValueDictionary[frozenset[tuple[Rule, _Item]], _Origin] = WeakValueDictionary()
        self._states: WeakValueDictionary[tuple[frozenset[_Item], bool], State] = WeakValueDictionary()
        self._steps: dict[tuple[State, int], tuple[State, int]] = {}
        self._outside = _Origin({})
        self._outside.endings[start] = b""
        self.start = self._close([(start.body, start, self._outside)])[0]

    def __len__(self) -> int:
        return len(self._steps)

    def forget(self) -> None:
        """Free memory. States that callers hold stay usable, and stay the only ones of their kind."""
        self._steps.clear()
        forget_derivatives(self._top)

    def feed(self, state: State, data: bytes) -> State:
        for byte in data:
            state = self.step(state, byte)[0]
        return state

    def step(self, state: State, byte: int) -> tuple[State, int]:
        """The next state, and the work that it takes to find when it is not remembered."""
        if (found := self._steps.get((state, byte))) is None:
            moved = [(expr.derive(byte), rule, origin) for expr, rule, origin in state.items]
            found = self._steps[state, byte] = self._close(moved)
        return found

    def next_bytes(self, state: State) -> int:
        return sum(
            each for each in state.byte_classes if self.step(state, lowest_byte(each))[0].ending is not None
        )

    def _close(self, pending: list[_Item]) -> tuple[State, int]:
        """Predict and complete, until only bytes can move the items on."""
        items: set[_Item] = set()
        waiting: dict[Rule, set[_Item]] = {}
        matched_empty: set[Rule] = set()
        accepting, work = False, _STEP_WORK
        while pending:
            spend()
            expr, rule, origin = item = pending.pop()
            if expr is NOTHING or item in items or shortest(expr) is None:
                continue
            items.add(item)
            work += 1 + len(expr.parts) + len(expr.calls)
            for callee in expr.calls:
                if shortest(rest := expr.derive(callee)) is None:
                    continue
                waiting.setdefault(callee, set()).add((rest, rule, origin))
                pending.append((callee.body, callee, None))
                if callee in matched_empty:
                    pending.append((rest, rule, origin))
            if not expr.nullable:
                continue
            if rule is self._top:
                accepting = True
            elif origin is None:
                matched_empty.add(rule)
                pending += waiting[rule]
            else:
                work += len(origin.waiting[rule])
                pending += [(rest, caller, began or origin) for rest, caller, began in origin.waiting[rule]]
        here = self._origin(waiting) if waiting else None
        key = frozenset((expr, rule, origin or here) for expr, rule, origin in items if expr.first), accepting
        return self._states.setdefault(key, State(*key)), work

    def _origin(self, waiting: dict[Rule, set[_Item]]) -> _Origin:
        key = frozenset((rule, item) for rule, items in waiting.items() for item in items)
        if (origin := self._origins.get(key)) is None:
            origin = self._origins[key] = _Origin(waiting)
        return origin


def _ending(items: Iterable[_Item], here: _Origin | None) -> bytes | None:
    endings = []
    for expr, rule, origin in items:
        spend()
        began = origin or here
        if began and (after := began.endings[rule]) is not None and (rest := shortest(expr)) is not None:
            endings.append(rest + after)
    return least(endings)


def _alternatives(parts: tuple[Expr, ...]) -> Iterator[tuple[bytes, tuple[Expr, ...]]]:
    """The ways to match these parts in a row, each as a fixed text and the parts after it."""
    spend()
    text = b""
    for index, part in enumerate(parts):
        if isinstance(part, Literal):
            text += part.data
        elif isinstance(part, OneOf) and part.allowed.bit_count() == 1:
            text += bytes([lowest_byte(part.allowed)])
        elif not text and isinstance(part, Concat | Either):
            for inner in [part.parts] if isinstance(part, Concat) else zip(part.parts):
                yield from _alternatives((*inner, *parts[index + 1 :]))
            return
        else:
            yield text, parts[index:]
            return
    yield text, ()
