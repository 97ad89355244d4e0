"""Writing a grammar in llguidance's dialect of Lark."""

import re
from collections.abc import Callable
from functools import lru_cache

from shohin.grammar.budget import spend
from shohin.grammar.expressions import (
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
    Roster,
    Rule,
    Sealed,
    Unordered,
    order_rules,
)

MAX_UNORDERED = 64  # the bits in a rule's parameter

# Our expressions are over bytes. Without no_forcing, masks would allow only one way to tokenize forced text.
_OPTIONS = '%llguidance {"allow_invalid_utf8": true, "no_forcing": true}'
# It reserves the byte 0xFF, so ANYTHING belongs under a complement. There it must have every byte, or the
# lexer searches through each count of a repetition before it sees that nothing can match.
_CONSTANTS = {EMPTY: '""', NOTHING: "/a/ & /b/", ANYTHING: r"/[\x00-\xff]*/"}


def to_lark(start: Rule) -> str:
    lines = (f"{name}: {text}" for name, text in definitions(start).items())
    return "\n".join([_OPTIONS, f"start: {name_of(start.call)}", *lines])


def name_of(expr: Expr) -> str:
    """The same in every grammar, so that those which were written apart can be joined."""
    if isinstance(expr, Sealed):
        return expr.name
    return f"{'T' if expr.regular else 'r'}{expr.serial}{'::0x0' if isinstance(expr, Unordered) else ''}"


def definitions(start: Rule) -> dict[str, str]:
    found: dict[str, str] = {}
    for rule in order_rules(start)[0]:
        inline = not rule.body.regular and isinstance(rule.body, Concat | Either | Repeat)
        found[name_of(rule.call)] = _text(rule.body, found) if inline else _in_rule(rule.body, found)
    return found


def _in_rule(expr: Expr, found: dict[str, str]) -> str:
    return '""' if expr is EMPTY else _define(expr, found)


def _define(expr: Expr, found: dict[str, str]) -> str:
    """Its name, with all that this needs added to `found`."""
    name = name_of(expr)
    if isinstance(expr, Sealed):
        found.update(expr.definitions)
    elif isinstance(expr, Unordered):
        found.update(_unordered(f"r{expr.serial}", expr.roster, lambda part: _in_rule(part, found)))
    elif name not in found and not isinstance(expr, Call):
        found[name] = _text(expr, found)
    return name


def _text(expr: Expr, found: dict[str, str]) -> str:
    spend(2 + len(expr.parts))
    if expr in _CONSTANTS:
        return _CONSTANTS[expr]
    parts = [(_define if expr.regular else _in_rule)(part, found) for part in expr.parts]
    match expr:
        case OneOf():
            return _byte_set(expr.allowed)
        case Literal():
            return "/\\x" + expr.data.hex(" ").replace(" ", "\\x") + "/"
        case Repeat():
            return f"{parts[0]}{{{expr.low},{'' if expr.high is None else expr.high}}}"
        case Complement():
            return f"~{parts[0]}"
    return (" | " if isinstance(expr, Either) else " & " if isinstance(expr, Both) else " ").join(parts)


def _unordered(name: str, roster: Roster, name_of: Callable[[Expr], str]) -> dict[str, str]:
    """Two rules with a parameter, which has a bit for each member that has come."""
    members = [each for each in zip(roster.members, roster.waits_for, strict=True) if each[0] is not NOTHING]
    once = len(members) - (roster.members[-1] is not NOTHING)

    def all_of_first(count: int) -> str:
        return f"is_ones([0:{count}])" if count else "true"

    choices = [
        f"{name_of(member)} {name}_rest::set_bit({bit}) %if and(bit_clear({bit}), {all_of_first(count)})"
        if bit < once
        else f"{name_of(member)} {name}_rest::_ %if {all_of_first(count)}"
        for bit, (member, count) in enumerate(members)
    ]
    any_left = "true" if once < len(members) else f"not({all_of_first(once)})"
    more = f"{name_of(roster.separator)} {name}::_ %if {any_left}"
    return {
        f"{name}::_": " | ".join(choices),
        f"{name}_rest::_": f'"" %if {all_of_first(roster.required)} | {more}',
    }


@lru_cache(maxsize=1024)
def _byte_set(allowed: int) -> str:
    runs = re.finditer("1+", f"{allowed:b}"[::-1])
    return "/[" + "".join(f"\\x{run.start():02x}-\\x{run.end() - 1:02x}" for run in runs) + "]/"
