"""Arguments that each stand between `<parameter=KEY>` and `</parameter>`, with a newline inside either tag.

Nothing is escaped. A string is written as it is and any other value as JSON, so only the schema says what
`42` means. Where it allows both, a value is a string only if it can be nothing else.
"""

import json
import re
from collections.abc import Iterable

from shohin.grammar.expressions import (
    ANYTHING,
    EMPTY,
    NOTHING,
    Expr,
    Rule,
    both,
    complement,
    concat,
    either,
    literal,
    optional,
)
from shohin.grammar.lexemes import Delimited, Redundant
from shohin.grammar.parser import Parser
from shohin.grammar.regex import full_match
from shohin.grammar.schema.shapes import FREE, Claims, Shape, distinct
from shohin.grammar.schema.strings import unescaped
from shohin.grammar.schema.writer import Writer
from shohin.grammar.shortest import shortest, spell

_OPEN, _CLOSE, _END = "<parameter=", "\n</parameter>\n", "</function>"
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as some templates print them
_PYTHON = {word: literal(printed) for printed, word in _FROM_PYTHON.items()}
_NEWLINE = literal("\n")
_KEY = full_match(r"[^>\n]*")
_UNCLOSED = complement(concat(ANYTHING, literal(_CLOSE[:-1]), optional(concat(_NEWLINE, ANYTHING))))
_NEXT = re.compile(f"{_OPEN}(?P<key>.*?)>(?=\n)|{_END}", re.DOTALL)
_TELLING = 256  # characters of a value that may still bear on the types of later ones


class _String(Delimited):
    """An argument whose value is a string, with its tags."""


class XmlWriter(Writer):
    def objects(self, shapes: Iterable[Shape]) -> Expr:
        choices = []
        for shape in shapes:
            choices.append(self._members(shape, self._argument, EMPTY))
            choices.append(NOTHING if shape.required or shape.low else EMPTY)
        return concat(either(*choices), self._token(literal(_END)))

    def _argument(self, key: Expr, claims: Claims) -> Expr:
        """Where it can be, a whole argument is one lexeme. A string would overrun any shorter ones."""
        if key is NOTHING:
            return NOTHING
        opening, opening_line = (_tag(unescaped(key), end) for end in (b">", b">\n"))
        shapes, close = self._reader.shapes(distinct(claims)), literal(_CLOSE)
        strings: list[Expr] = []
        others: list[Expr] = []
        for shape in shapes:
            if shape.kind == "string":
                text = unescaped(self._content(shape))
                line = either(concat(_NEWLINE, text), EMPTY if text.nullable else NOTHING)
                strings.append(_String(concat(opening, both(line, _UNCLOSED), close)).call)
                continue
            value = self._shape(shape) if shape.kind in ("array", "object") else self._scalar(shape)
            if value.regular:
                value = either(value, _PYTHON.get(shape.kind, NOTHING))
                others.append(self._token(concat(opening_line, value, close)))
            else:
                others.append(concat(opening_line, value, self._token(close)))
        other = either(*others)
        return either(*strings, Redundant(other).call if others and FREE["string"] in shapes else other)


def _tag(key: Expr, end: bytes) -> Expr:
    if key.parts:  # any key but those that the schema names
        return concat(literal(_OPEN), both(key, _KEY), literal(end))
    return literal(_OPEN.encode() + spell(shortest(key) or b"") + end)


class XmlReader:
    """Turns the arguments into JSON as they come. A parser of their grammar tells which are strings."""

    def __init__(self, grammar: Rule) -> None:
        self._parser = Parser(grammar)
        self._state = self._parser.start
        self._held = ""
        self._before_key = "{"
        self._value: str | None = None  # what is not yet passed on of the open one
        self._length = 0  # of all of it so far, with the newline before it
        self._is_string: bool | None = None

    def read(self, text: str) -> tuple[str, str | None]:
        """The JSON that `text` adds; and what follows the arguments, if they end there."""
        self._held += text
        written = ""
        while True:
            if self._value is not None:
                written += self._read_value(self._value)
            if self._value is not None or not (found := _NEXT.match(self._held)):
                return written, None
            self._held = self._held[found.end() :]
            if found["key"] is None:
                return written + ("{}" if self._before_key == "{" else "}"), self._held
            self._feed(found[0].encode())
            written += f"{self._before_key}{json.dumps(found['key'], ensure_ascii=False)}: "
            self._before_key, self._value, self._length, self._is_string = ", ", "", 0, None

    def _read_value(self, value: str) -> str:
        text, closed, self._held = self._held.partition(_CLOSE)
        if not closed and (start := text.rfind("\n")) >= 0 and _CLOSE.startswith(text[start:]):
            text, self._held = text[:start], text[start:]
        value += text if self._length else text[1:]
        self._length += len(text)
        is_followed = self._is_string is None or self._length <= _TELLING
        if is_followed:
            self._feed((text + closed[:-1]).encode())
        quote = ""
        if self._is_string is None:
            kinds = {isinstance(rule, _String) for _, rule, _ in self._state.items}
            if not closed and (len(kinds) > 1 or (False in kinds and not value.startswith(("[", "{")))):
                self._value = value
                return ""
            self._is_string = False not in kinds
            quote = '"' * self._is_string
            value = value if self._is_string else _FROM_PYTHON.get(value, value)
        self._value = None if closed else ""
        if closed and is_followed:
            self._feed(b"\n")
        elif closed:  # the parser is spared a long value, and given any end for it
            self._feed(b"".join((self._state.ending or b"").partition(_CLOSE.encode())[:2]))
        if not self._is_string:
            return value
        return quote + json.dumps(value, ensure_ascii=False)[1 : None if closed else -1]

    def _feed(self, data: bytes) -> None:
        self._state = self._parser.feed(self._state, data)
