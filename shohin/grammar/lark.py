"""Writing a grammar in llguidance's dialect of Lark."""

import re
from functools import lru_cache

from shohin.grammar.budget import spend
from shohin.grammar.expressions import (
    ANYTHING,
    EMPTY,
    NOTHING,
    Both,
    Call,
    Complement,
    Either,
    Expr,
    Literal,
    OneOf,
    Repeat,
    Rule,
    order_rules,
)

# Our expressions are over bytes. Without no_forcing, masks would allow only one way to tokenize forced text.
_OPTIONS = '%llguidance {"allow_invalid_utf8": true, "no_forcing": true}'
_CONSTANTS = {EMPTY: '""', NOTHING: "/a/ & /b/", ANYTHING: r"/[\x00-\xfe]*/"}


def to_lark(start: Rule) -> str:
    rules = {rule: f"r{index}" for index, rule in enumerate(order_rules(start)[0])}
    names: dict[Expr, str] = {rule.call: name for rule, name in rules.items()}
    lines = [_OPTIONS, f"start: {rules[start]}"]

    def name(expr: Expr) -> str:
        if expr not in names:
            text = define(expr)
            names[expr] = f"{'T' if expr.regular else 'e'}{len(names)}"
            lines.append(f"{names[expr]}: {text}")
        return names[expr]

    def define(expr: Expr) -> str:
        spend(2 + len(expr.parts))
        if expr in _CONSTANTS:
            return _CONSTANTS[expr]
        parts = [name(part) if expr.regular else in_rule(part) for part in expr.parts]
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

    def in_rule(expr: Expr) -> str:
        return '""' if expr is EMPTY else name(expr)

    for rule, rule_name in rules.items():
        inline = not rule.body.regular and not isinstance(rule.body, Call)
        text = define(rule.body) if inline else in_rule(rule.body)
        lines.append(f"{rule_name}: {text}")
    return "\n".join(lines)


@lru_cache(maxsize=1024)
def _byte_set(allowed: int) -> str:
    runs = re.finditer("1+", f"{allowed:b}"[::-1])
    return "/[" + "".join(f"\\x{run.start():02x}-\\x{run.end() - 1:02x}" for run in runs) + "]/"
