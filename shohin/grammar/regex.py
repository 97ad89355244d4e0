"""Python's regular expressions, read by Python's own parser so that they mean the same here."""

import importlib
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal

import numpy as np

from shohin.grammar.budget import spend
from shohin.grammar.characters import (
    EVERY_CHARACTER,
    LAST,
    Ranges,
    intersect,
    invert,
    merge,
    ranges_of,
    utf8,
)
from shohin.grammar.expressions import (
    EMPTY,
    NOTHING,
    Expr,
    both,
    complement,
    concat,
    either,
    optional,
    repeat,
)

MAX_PATTERN_CHARACTERS = 50_000

# The two languages disagree on some characters, such as whether `é` is `\w`.
Reading = Literal["python", "javascript", "both", "either"]

_parser: Any = importlib.import_module("re._parser")
_compiler: Any = importlib.import_module("re._compiler")

_Item = tuple[Any, Any]  # an operation of the parser's, and its argument
_Before = frozenset[str]  # what may precede a position: "start", "word" or "other"
_START, _WORD, _OTHER = frozenset(["start"]), frozenset(["word"]), frozenset(["other"])
_NEWLINE = ranges_of("\n")
_CHARACTERS = ("LITERAL", "NOT_LITERAL", "ANY", "IN")
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT")
_ASSERTIONS = ("AT", "ASSERT", "ASSERT_NOT")
_CATEGORY_NAMES = {"Letter": "L", "Mark": "M", "Number": "N", "Punctuation": "P", "Symbol": "S"}
_OPPOSITE: dict[Reading, Reading] = {"both": "either", "either": "both"}
_JAVASCRIPT = re.compile(
    r"""\\[pP]\{(?P<category>\w+)\} | \\u\{(?P<code>[0-9a-fA-F]{1,6})\} | \\c(?P<control>[a-zA-Z])
    | (?P<pair>\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})
    | (?P<plain>(?<=[^\\]\\[dDsSwW])- | -(?=\\[dDsSwWpP]) | [&~|])  # in a set, where Python sees an operator
    | (?P<group>\(\?<(?=\w)) | \\. | \[\^?\] | [\[\]]""",
    re.VERBOSE,
)
_UNSUPPORTED = {
    "GROUPREF": "backreferences",
    "GROUPREF_EXISTS": "conditional groups",
    "ATOMIC_GROUP": "atomic groups",
    "POSSESSIVE_REPEAT": "possessive quantifiers",
}


class PatternError(Exception):
    """A pattern is malformed, or uses something that cannot be enforced."""


def full_match(pattern: str) -> Expr:
    """The texts that `re.fullmatch` accepts."""
    tree = _parse(pattern)
    return _Translator(utf8).sequence(tree, tree.state.flags, _START, EMPTY)


def search(pattern: str, spelling: Callable[[Ranges], Expr], reading: Reading = "both") -> Expr:
    """The texts that hold a match of a JSON Schema pattern."""
    tree = _parse(_from_javascript(pattern, reading))
    translator = _Translator(spelling, reading)
    anything = translator.anything
    at_start = translator.sequence(tree, tree.state.flags, _START, anything)
    later = translator.sequence(tree, tree.state.flags, _WORD | _OTHER, anything)
    if at_start is later:
        return concat(anything, later)
    return either(at_start, concat(spelling(EVERY_CHARACTER), anything, later))


def _from_javascript(pattern: str, reading: Reading) -> str:
    """Respell what Python writes differently or lacks."""
    in_set = False

    def respell(found: re.Match[str]) -> str:
        nonlocal in_set
        spend()
        match found.lastgroup:
            case "category":
                ranges = _general_category(found["category"])
                ranges = invert(ranges) if found[0][1] == "P" else ranges
                spend(len(ranges))
                listed = "".join(f"{re.escape(chr(low))}-{re.escape(chr(high))}" for low, high in ranges)
                return listed if in_set else f"[{listed}]"
            case "code":
                return rf"\U{found['code']:0>8}"
            case "pair":
                return bytes.fromhex(found[0].replace("\\u", "")).decode("utf-16-be")
            case "control":
                return rf"\x{ord(found['control']) % 32:02x}"
            case "plain":
                return re.escape(found[0]) if in_set else found[0]
            case "group":
                return found[0] if in_set else "(?P<"
        if found[0] in ("[]", "[^]") and not in_set:
            in_set = reading != "javascript"  # to Python, this `]` is a member
            return found[0] if in_set else r"[^\s\S]" if found[0] == "[]" else r"[\s\S]"
        text = "\\" + found[0] if in_set and found[0][0] == "[" else found[0]
        in_set = found[0] == "[" or (in_set and found[0] not in ("]", "[]", "[^]"))
        return text

    return _JAVASCRIPT.sub(respell, pattern)


def _parse(pattern: str) -> Any:
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise PatternError(f"it is longer than {MAX_PATTERN_CHARACTERS:,} characters")
    spend(len(pattern))
    try:
        return _parser.parse(pattern)
    except re.error as error:
        place = f" at line {error.lineno}, column {error.colno}" if error.pos is not None else ""
        raise PatternError(f"{error.msg}{place}") from None
    except (OverflowError, ValueError) as error:
        raise PatternError(str(error)) from None


class _Translator:
    """Works from right to left, so that an assertion can constrain all that follows it."""

    def __init__(self, spelling: Callable[[Ranges], Expr], reading: Reading = "python") -> None:
        self._spelling = spelling
        self._reading = reading
        self._sets: dict[tuple[str, Any, int], Expr] = {}
        self.anything = repeat(spelling(EVERY_CHARACTER))

    def sequence(self, items: Sequence[_Item], flags: int, before: _Before, rest: Expr) -> Expr:
        items = list(items)
        plain: list[Expr] = []
        for index in reversed(range(len(items))):
            if _asserts(items[index]):
                rest = concat(*reversed(plain), rest)
                plain = []
                rest = self._asserting(items[index], flags, self._after(items[:index], flags, before), rest)
            else:
                plain.append(self._plain(items[index], flags))
        return concat(*reversed(plain), rest)

    def _plain(self, item: _Item, flags: int) -> Expr:
        operation, argument = item[0].name, item[1]
        if operation in _CHARACTERS:
            key = operation, tuple(argument) if operation == "IN" else argument, flags
            if key not in self._sets:
                self._sets[key] = self._spelling(self._characters(item, flags))
            return self._sets[key]
        if operation in _UNSUPPORTED:
            raise PatternError(f"{_UNSUPPORTED[operation]} are not supported")
        inner = either(*(self.sequence(*each, _START, EMPTY) for each in _branches(item, flags)))
        if operation in _REPEATS:
            return repeat(inner, argument[0], None if argument[1] == _parser.MAXREPEAT else argument[1])
        return inner

    def _asserting(self, item: _Item, flags: int, before: _Before, rest: Expr) -> Expr:
        operation, argument = item[0].name, item[1]
        if operation == "AT":
            return self._anchor(argument.name, flags, before, rest)
        if operation in _ASSERTIONS:
            if argument[0] < 0:
                raise PatternError("lookbehind is not supported")
            negated = operation == "ASSERT_NOT"
            flipped = _OPPOSITE.get(self._reading, self._reading) if negated else self._reading
            ahead = _Translator(self._spelling, flipped).sequence(argument[1], flags, before, self.anything)
            return both(rest, complement(ahead) if negated else ahead)
        if operation in _REPEATS and argument[1] != 1:
            raise PatternError("anchors and lookahead are not supported inside a repetition")
        taken = either(*(self.sequence(*each, before, rest) for each in _branches(item, flags)))
        return either(taken, rest) if operation in _REPEATS and argument[0] == 0 else taken

    def _anchor(self, name: str, flags: int, before: _Before, rest: Expr) -> Expr:
        newline = self._spelling(_NEWLINE)
        if name == "AT_END" and flags & re.MULTILINE:
            return both(rest, optional(concat(newline, self.anything)))
        if name == "AT_END" and self._reading in ("python", "either"):
            return both(rest, optional(newline))
        if name in ("AT_END", "AT_END_STRING"):
            return EMPTY if rest.nullable else NOTHING
        if name in ("AT_BEGINNING", "AT_BEGINNING_STRING"):
            if before == _START:
                return rest
            if not before & _START and not (name == "AT_BEGINNING" and flags & re.MULTILINE):
                return NOTHING
            raise PatternError("^ is supported only where nothing can come before it")
        if name == "AT_NON_BOUNDARY":
            raise PatternError("\\B is not supported")
        if before > _WORD or self._reading != "python":
            raise PatternError("\\b is not supported at this place")
        word = concat(self._spelling(_category("w", bool(flags & re.ASCII))), self.anything)
        return both(rest, complement(word) if before == _WORD else word)

    def _after(self, items: Sequence[_Item], flags: int, before: _Before) -> _Before:
        """What may precede the position after `items`; it errs towards more."""
        if not items:
            return before
        spend(len(items))
        *earlier, item = items
        if item[0].name in _ASSERTIONS:
            return self._after(earlier, flags, before)
        if item[0].name in _CHARACTERS:
            if self._reading != "python":
                return _WORD | _OTHER  # only \b needs to know
            ranges = self._characters(item, flags)
            words = intersect(ranges, _category("w", bool(flags & re.ASCII)))
            return _WORD if words == ranges else _WORD | _OTHER if words else _OTHER
        found = _START if item[0].name in _REPEATS and item[1][0] == 0 else _Before()
        for branch, inner_flags in _branches(item, flags):
            found |= self._after(list(branch), inner_flags, _START)
            if (inner_flags ^ flags) & re.ASCII:
                found |= _WORD | _OTHER
        return found - _START | self._after(earlier, flags, before) if found & _START else found

    def _characters(self, item: _Item, flags: int) -> Ranges:
        python = _characters(item, flags, lambda letter: _category(letter, bool(flags & re.ASCII)), "\n")
        if self._reading == "python" or item[0].name == "LITERAL":
            return python
        javascript = _characters(item, flags, _javascript_category, "\n\r\u2028\u2029")
        if self._reading == "javascript":
            return javascript
        return merge(python + javascript) if self._reading == "either" else intersect(python, javascript)


def _branches(item: _Item, flags: int) -> list[tuple[Sequence[_Item], int]]:
    operation, argument = item[0].name, item[1]
    if operation == "BRANCH":
        return [(branch, flags) for branch in argument[1]]
    if operation == "SUBPATTERN":
        return [(argument[3], _compiler._combine_flags(flags, argument[1], argument[2]))]
    return [(argument[2], flags)] if operation in _REPEATS else []


def _asserts(item: _Item) -> bool:
    spend()
    inner = (each for branch, _ in _branches(item, 0) for each in branch)
    return item[0].name in _ASSERTIONS or any(map(_asserts, inner))


def _characters(item: _Item, flags: int, category: Callable[[str], Ranges], line_ends: str) -> Ranges:
    if item[0].name == "ANY":
        return EVERY_CHARACTER if flags & re.DOTALL else invert(ranges_of(line_ends))
    listed: list[tuple[int, int]] = []
    negated = False
    for operation, argument in item[1] if item[0].name == "IN" else [item]:
        negated |= operation.name in ("NEGATE", "NOT_LITERAL")
        if operation.name == "CATEGORY":
            ranges = category(argument.name.rpartition("_")[2][0].lower())
            listed += invert(ranges) if "NOT" in argument.name else ranges
        elif operation.name != "NEGATE":
            listed.append(argument if operation.name == "RANGE" else (argument, argument))
    ranges = invert(merge(listed)) if negated else merge(listed)
    if not flags & re.IGNORECASE:
        return ranges
    # Case folding has many exceptions, so `re` itself is asked about every character that has a case.
    cased, uncased = _cased()
    spend(1000 + sum(min(high, 0xFFFF) - low for low, high in listed if low < 0xFFFF) // 4)
    matcher = _compiler.compile(_parser.SubPattern(_parser.State(), [item]), flags)
    return merge(intersect(ranges, uncased) + ranges_of(matcher.findall(cased)))


def _code_points(stop: int) -> str:
    return np.arange(stop, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@cache
def _category(letter: str, ascii_only: bool) -> Ranges:
    runs = re.finditer(rf"\{letter}+", _code_points(128 if ascii_only else LAST + 1))
    found = tuple((run.start(), run.end() - 1) for run in runs)
    return intersect(found, invert(((0x1C, 0x1F),))) if ascii_only else found


@cache
def _general_category(name: str) -> Ranges:
    prefix = _CATEGORY_NAMES.get(name, name)
    if not re.fullmatch("[LMNPSZ][a-z]?", prefix):
        raise PatternError(f"the Unicode property {name[:40]!r} is not supported")
    assigned = _code_points(0x32400) + "".join(map(chr, range(0xE0000, 0xE0200)))
    return ranges_of(each for each in assigned if unicodedata.category(each).startswith(prefix))


def _javascript_category(letter: str) -> Ranges:
    if letter != "s":
        return _category(letter, True)
    return merge(intersect(_category("s", False), invert(((0x1C, 0x1F), (0x85, 0x85)))) + ranges_of("\ufeff"))


@cache
def _cased() -> tuple[str, Ranges]:
    cased = "".join(each for each in _code_points(0x20000) if each.lower() != each or each.upper() != each)
    return cased, invert(ranges_of(cased))
