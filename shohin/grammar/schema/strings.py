"""What stands between a JSON string's quotes.

Text that is compared with anything (keys, patterns, enums) has one spelling, that of `json.dumps`.
Otherwise `"\\u0061"` could pass for a key other than `"a"`.
"""

import json
from collections.abc import Iterable
from functools import cache, lru_cache

from shohin.grammar.budget import TooComplex, budget
from shohin.grammar.characters import EVERY_CHARACTER, Ranges, intersect, invert, ranges_of, utf8
from shohin.grammar.expressions import (
    Both,
    Complement,
    Expr,
    Literal,
    both,
    complement,
    concat,
    either,
    literal,
    reachable,
    rebuild,
    repeat,
)
from shohin.grammar.regex import full_match, search
from shohin.grammar.shortest import shortest_length

_ESCAPED = ranges_of('"\\' + "".join(map(chr, range(32))))
_LONGEST_CHARACTER = 6  # \u001f
_FEW_CHARACTERS = 24
_SEARCH_STEPS = 30_000

_HEX = "[0-9a-fA-F]"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DATE = f"(?:{_YEAR}-(?:{_DAY})|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_CLOCK})"
_SPAN = "T(?:#H(?:#M(?:#S)?)?|#M(?:#S)?|#S)"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,38}[a-zA-Z0-9])?"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_GROUP = f"{_HEX}{{1,4}}"
_SHORTENED = (
    (f"(?:{_GROUP}:){{{left}}}" if left else ":")
    + (f"(?:(?::{_GROUP}){{1,{7 - left}}}|:)" if left < 7 else ":")
    for left in range(8)
)
_PLAIN = f"(?:[a-zA-Z0-9._~!$&'()*+,;=-]|%{_HEX}{{2}})"
_SEGMENT = f"(?:{_PLAIN}|[:@])"
_AUTHORITY = f"//(?:(?:{_PLAIN}|:)*@)?{_PLAIN}+(?::[0-9]{{1,5}})?(?:/{_SEGMENT}*)*"
_QUERY = rf"(?:\?(?:{_SEGMENT}|[/?])*)?(?:#(?:{_SEGMENT}|[/?])*)?"
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{_AUTHORITY}|/?{_SEGMENT}+(?:/{_SEGMENT}*)*){_QUERY}"
_POINTER = "(?:/(?:[^/~]|~[01])*)*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:(?:#Y(?:#M(?:#D)?)?|#M(?:#D)?|#D)(?:{_SPAN})?|{_SPAN}|#W)".replace("#", "[0-9]+"),
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": "|".join([f"(?:{_GROUP}:){{7}}{_GROUP}", *_SHORTENED]),
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})",
    **dict.fromkeys(["email", "idn-email"], rf"{_ATOM}(?:\.{_ATOM})*@{_LABEL}(?:\.{_LABEL}){{1,5}}"),
    **dict.fromkeys(["hostname", "idn-hostname"], rf"{_LABEL}(?:\.{_LABEL}){{0,5}}"),
    **dict.fromkeys(["uri", "iri"], _URI),
    **dict.fromkeys(["uri-reference", "iri-reference"], f"{_URI}|{_PLAIN}*(?:/{_SEGMENT}+)*/?{_QUERY}"),
}
UNSUPPORTED_FORMATS = ("regex", "uri-template")


def spelled(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="backslashreplace")


@lru_cache(maxsize=256)
def character(ranges: Ranges) -> Expr:
    codes = (code for low, high in intersect(ranges, _ESCAPED) for code in range(low, high + 1))
    return either(utf8(intersect(ranges, invert(_ESCAPED))), *(literal(spelled(chr(code))) for code in codes))


def matching(pattern: str, *, holds: bool, javascript: bool) -> Expr:
    """Unless it is read as `javascript` alone, a text passes only if validators in Python would agree."""
    found = search(pattern, character, "javascript" if javascript else "both" if holds else "either")
    return found if holds else complement(found)


def unescaped(text: Expr) -> Expr:
    """The same characters, each spelt as itself. An escape is never split between two literals."""

    @cache
    def change(part: Expr) -> Expr:
        if part is _any_spelling():
            return utf8(EVERY_CHARACTER)
        if isinstance(part, Literal):
            return literal(json.loads(b'"%b"' % part.data).encode(errors="surrogatepass"))
        return rebuild(part, change)

    return change(text)


def formatted(name: str) -> Expr | None:
    """None for a format that JSON Schema does not define, which is only an annotation."""
    return _format(name) if name in _FORMATS else None


def other_than(texts: Iterable[str]) -> Expr:
    return complement(either(*(literal(spelled(text)) for text in texts)))


def content(texts: Iterable[Expr], low: int = 0, high: int | None = None) -> Expr:
    """From `low` to `high` characters that match all of `texts`."""
    if not (texts := list(texts)):
        return repeat(_any_spelling(), low, high)
    wanted = [text for text in texts if not isinstance(text, Complement)]
    if wanted and not low and high is None:
        return both(*texts)
    found = both(repeat(character(EVERY_CHARACTER), low, high), *texts)
    if isinstance(found, Both) and found.longest_ending is None:
        found.longest_ending = _longest_ending(both(*texts), low, high)
    return found


def free_key(taken: Iterable[str]) -> Expr:
    found = both(repeat(character(EVERY_CHARACTER)), other_than(taken))
    if isinstance(found, Both):
        found.longest_ending = 2 * _LONGEST_CHARACTER  # finish this character, and add one that is not taken
    return found


def _longest_ending(text: Expr, low: int, high: int | None) -> int | None:
    """A bound for lengths that are too many to search through."""
    if max(low, high or 0) <= _FEW_CHARACTERS:
        return None
    try:
        with budget(_SEARCH_STEPS):
            states = reachable(text)
            # Past the least length, a shortest ending visits no state twice.
            characters = low + len(states) if low else max(map(shortest_length, states))
    except TooComplex:
        return None
    return _LONGEST_CHARACTER * (characters + 1)


@cache
def _format(name: str) -> Expr:
    return search(f"^(?:{_FORMATS[name]})$", character)


@cache
def _any_spelling() -> Expr:
    pair = rf"[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
    single = f"[0-9a-cA-CefEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}"
    escape = concat(literal("\\"), full_match(rf'["\\/bfnrt]|u(?:{single}|{pair})'))
    return either(utf8(invert(_ESCAPED)), escape)
