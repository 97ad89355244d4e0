"""Grammar text: llama.cpp's GBNF, or classic BNF, whose names are in angle brackets."""

import itertools
import re
from typing import NamedTuple

from shohin.errors import RequestError
from shohin.grammar.budget import spend
from shohin.grammar.characters import EVERY_CHARACTER, LAST, invert, merge, utf8
from shohin.grammar.expressions import (
    NOTHING,
    Call,
    Concat,
    Either,
    Expr,
    Repeat,
    Rule,
    concat,
    either,
    literal,
    order_rules,
    rebuild,
    repeat,
)

MAX_GRAMMAR_CHARACTERS = 1_000_000
MAX_GROUP_DEPTH = 40
_MAX_INLINED_DEPTH = 30

_SKIPPED = r"(?:\s|\\\r?\n|#[^\r\n]*)*+"
_COMMON = r'(?P<define>::=)|(?P<bar>\|)|(?P<string>"(?:[^"\\\r\n]|\\[^\r\n])*+")|(?P<end>\Z)'
_BNF = re.compile(rf"{_SKIPPED}(?:{_COMMON}|(?P<name><[^>\r\n]+>)|(?P<stray>.))")
_GBNF = re.compile(
    rf"{_SKIPPED}(?:{_COMMON}|(?P<name>[\w-]+)|(?P<set>\[(?:[^\]\\\r\n]|\\[^\r\n])*+\])|(?P<any>\.)"
    r"|(?P<open>\()|(?P<close>\))|(?P<count>[*+?]|\{ *\d{1,9} *(?:, *\d{0,9} *)?\})|(?P<stray>.))"
)
_BNF_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\.|[^\\]+")
_GBNF_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "0": "\0"}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_STRAYS = {'"': "unterminated string", "<": "empty or unterminated name"}


class _Token(NamedTuple):
    kind: str
    text: str
    offset: int


def parse_grammar(text: str) -> Expr:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(f"grammar: longer than {MAX_GRAMMAR_CHARACTERS:,} characters", param="grammar")
    return _inline_regular_rules(_Parser(text.removeprefix("\ufeff")).parse())


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._classic = re.match(_SKIPPED + "<", text) is not None
        self._tokens = (_BNF if self._classic else _GBNF).finditer(text)
        self._rules: dict[str, Rule] = {}
        self._first_uses: dict[str, _Token] = {}
        self._token, self._next = self._read(), self._read()

    def parse(self) -> Rule:
        bodies: dict[str, list[Expr]] = {}
        while self._token.kind != "end":
            head = self._take("name", "a rule's name")
            self._take("define", f"::= after {head.text[:60]!r}")
            if head.text in bodies and not self._classic:
                raise self._error(head, f"rule {head.text[:60]!r} is defined twice")
            bodies.setdefault(head.text, []).append(self._alternatives(0))
        if not bodies:
            raise self._error(self._token, "there are no rules")
        for name, use in self._first_uses.items():
            if name not in bodies:
                raise self._error(use, f"rule {name[:60]!r} is not defined")
        start = next(iter(bodies)) if self._classic else "root"
        if start not in bodies:
            raise RequestError("grammar: there is no rule named 'root' to start from", param="grammar")
        for name, alternatives in bodies.items():
            self._rule(name).body = either(*alternatives)
        return self._rule(start)

    def _alternatives(self, depth: int) -> Expr:
        if depth > MAX_GROUP_DEPTH:
            raise self._error(self._token, f"groups are nested more than {MAX_GROUP_DEPTH} deep")
        alternatives: list[list[Expr]] = [[]]
        while self._token.kind not in ("end", "close") and not self._at_rule():
            token = self._advance()
            items = alternatives[-1]
            if token.kind == "bar":
                alternatives.append([])
            elif token.kind == "count" and items:
                items[-1] = repeat(items[-1], *self._count(token))
            else:
                items.append(self._item(token, depth))
        return either(*(concat(*items) for items in alternatives))

    def _at_rule(self) -> bool:
        return self._token.kind == "name" and self._next.kind == "define"

    def _item(self, token: _Token, depth: int) -> Expr:
        match token.kind:
            case "name":
                self._first_uses.setdefault(token.text, token)
                return self._rule(token.text).call
            case "string":
                return literal(self._string(token))
            case "set":
                return self._set(token)
            case "any":
                return utf8(EVERY_CHARACTER)
            case "open":
                group = self._alternatives(depth + 1)
                self._take("close", "a closing parenthesis")
                return group
        raise self._error(token, f"unexpected {token.text!r}")

    def _count(self, token: _Token) -> tuple[int, int | None]:
        if token.text in _COUNTS:
            return _COUNTS[token.text]
        low, comma, high = token.text[1:-1].replace(" ", "").partition(",")
        if high and int(high) < int(low):
            raise self._error(token, f"the bounds of {token.text} are reversed")
        return int(low), int(high) if high else None if comma else int(low)

    def _string(self, token: _Token) -> bytes:
        data = bytearray()
        for piece in (_BNF_CHARACTER if self._classic else _GBNF_CHARACTER).findall(token.text[1:-1]):
            if self._classic and len(piece) == 4 and piece.startswith("\\x"):
                data.append(int(piece[2:], 16))
            else:
                data += self._unescape(piece, token).encode()
        if 0xFF in data:
            raise self._error(token, "the byte \\xFF cannot occur in text")
        return bytes(data)

    def _set(self, token: _Token) -> Expr:
        negated = token.text.startswith("[^")
        pieces = _GBNF_CHARACTER.findall(token.text[1 + negated : -1])[::-1]
        ranges = []
        while pieces:
            low = high = ord(self._unescape(pieces.pop(), token))
            if len(pieces) > 1 and pieces[-1] == "-":
                pieces.pop()
                high = ord(self._unescape(pieces.pop(), token))
            if high < low:
                raise self._error(token, "a range of characters is reversed")
            ranges.append((low, high))
        return utf8(invert(merge(ranges)) if negated else merge(ranges))

    def _unescape(self, piece: str, token: _Token) -> str:
        spend()
        if not piece.startswith("\\"):
            return piece
        if len(piece) > 2:
            if (code := int(piece[2:], 16)) > LAST or (token.kind == "string" and 0xD800 <= code < 0xE000):
                raise self._error(token, f"{piece} is not a character")
            return chr(code)
        if piece == "\\x" or (not self._classic and piece[1].isalnum() and piece[1] not in _ESCAPES):
            raise self._error(token, f"bad escape {piece}")
        return _ESCAPES.get(piece[1], piece[1])

    def _rule(self, name: str) -> Rule:
        if name not in self._rules:
            spend(4)
            self._rules[name] = Rule()
        return self._rules[name]

    def _take(self, kind: str, expected: str) -> _Token:
        if self._token.kind != kind:
            raise self._error(self._token, f"expected {expected}")
        return self._advance()

    def _advance(self) -> _Token:
        token, self._token, self._next = self._token, self._next, self._read()
        return token

    def _read(self) -> _Token:
        spend(3)
        if (found := next(self._tokens, None)) is None or (kind := found.lastgroup) is None:
            return _Token("end", "", len(self._text))
        token = _Token(kind, found[kind], found.start(kind))
        if kind == "stray":
            known = token.text in _STRAYS and (self._classic or token.text == '"')
            raise self._error(token, _STRAYS[token.text] if known else f"unexpected character {token.text!r}")
        return token

    def _error(self, token: _Token, problem: str) -> RequestError:
        line = self._text.count("\n", 0, token.offset) + 1
        column = token.offset - self._text.rfind("\n", 0, token.offset)
        return RequestError(f"grammar: line {line}, column {column}: {problem}", param="grammar")


def _inline_regular_rules(start: Rule) -> Expr:
    """Turn as much as possible into regular expressions, which are masked far faster than rules."""
    inlined: dict[Rule, Expr] = {}

    def inline(expr: Expr) -> Expr:
        if isinstance(expr, Call):
            return inlined.get(expr.rule, expr)
        return expr if expr.regular else rebuild(expr, inline)

    for rule in order_rules(start)[0]:
        rule.body = _group_regular_parts(_loops_for_recursion(rule, inline(rule.body)))
        if rule.body.regular and rule.body.depth < _MAX_INLINED_DEPTH:
            inlined[rule] = rule.body
    return start.body


def _loops_for_recursion(rule: Rule, body: Expr) -> Expr:
    """`x ::= a x | x b | c` is `a* c b*`, and with `| x x` it is one or more of that."""
    before, middle, after = [NOTHING], [NOTHING], [NOTHING]
    most: int | None = 1
    for alternative in body.parts if isinstance(body, Either) else [body]:
        parts = alternative.parts if isinstance(alternative, Concat) and alternative.parts else [alternative]
        if parts == (rule.call, rule.call):
            most = None
        elif parts[0] is rule.call:
            after.append(concat(*parts[1:]))
        elif parts[-1] is rule.call:
            before.append(concat(*parts[:-1]))
        else:
            middle.append(alternative)
    return repeat(concat(repeat(either(*before)), either(*middle), repeat(either(*after))), 1, most)


def _group_regular_parts(expr: Expr) -> Expr:
    if expr.regular or isinstance(expr, Call):
        return expr
    if isinstance(expr, Repeat):
        return rebuild(expr, _group_regular_parts)
    join = concat if isinstance(expr, Concat) else either
    parts: list[Expr] = []
    for regular, run in itertools.groupby(expr.parts, lambda part: part.regular):
        if regular:
            parts.append(join(*run))
        else:
            parts += map(_group_regular_parts, run)
    return join(*parts)
