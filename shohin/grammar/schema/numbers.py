"""Sets of numbers, as sets of their decimal spellings.

A constrained number's fraction has at most 15 significant digits. So few survive being read as a float,
and `0.99999999999999999` cannot turn into an excluded 1.
"""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import cache, lru_cache
from itertools import groupby
from typing import NamedTuple

from shohin.grammar.budget import TooComplex, spend
from shohin.grammar.expressions import (
    EMPTY,
    NOTHING,
    Both,
    Expr,
    Rule,
    both,
    byte_range,
    complement,
    concat,
    either,
    intern,
    literal,
    one_of,
    optional,
    repeat,
)
from shohin.grammar.lexemes import as_rules
from shohin.grammar.regex import full_match

MAX_STEP_DIGITS = 3
_SIGNIFICANT = 15
_MAX_DIGITS = 400
_NUMERALS = frozenset(1 << byte for byte in b".0123456789")
_ZERO, _POINT, _MINUS = literal("0"), literal("."), literal("-")


def _digit(low: int = 0, high: int = 9) -> Expr:
    return one_of(byte_range(ord("0") + low, ord("0") + high))


_DIGITS = repeat(_digit())
_ANY_FRACTION = optional(concat(_POINT, _DIGITS))
_NO_FRACTION = optional(concat(_POINT, repeat(_ZERO)))

WHOLE = concat(optional(_MINUS), _DIGITS)
FRACTIONAL = concat(WHOLE, _POINT, repeat(_ZERO), _digit(1), _DIGITS)


class Bound(NamedTuple):
    value: Decimal
    lower: bool
    exclusive: bool

    def __invert__(self) -> "Bound":
        return Bound(self.value, not self.lower, not self.exclusive)

    @property
    def text(self) -> Expr:
        beyond = _above(self.value, inclusive=self.lower != self.exclusive)
        return beyond if self.lower else complement(beyond)

    def admits(self, number: Decimal) -> bool:
        return not self.exclusive if number == self.value else (number > self.value) == self.lower


class _Multiple(Expr):
    """Digits that spell a multiple of `modulus` / 10**`places`. `places_left` is -1 before the point."""

    def __init__(self, modulus: int, places: int, remainder: int, places_left: int) -> None:
        super().__init__()
        self._state = modulus, places, remainder, places_left
        self.nullable = remainder * 10 ** (places if places_left < 0 else places_left) % modulus == 0
        self.heads = _NUMERALS

    def _derive(self, symbol: int | Rule) -> Expr:
        assert isinstance(symbol, int)
        modulus, places, remainder, left = self._state
        if symbol == ord("."):
            return intern(_Multiple, modulus, places, remainder, places) if left < 0 else NOTHING
        if left == 0:
            return self if symbol == ord("0") else NOTHING
        remainder = (10 * remainder + symbol - ord("0")) % modulus
        return intern(_Multiple, modulus, places, remainder, max(left - 1, -1))


def exact(value: int | float) -> Decimal:
    number = Decimal(int(value) if value % 1 == 0 else repr(value))
    if number.adjusted() > _MAX_DIGITS:
        raise TooComplex(f"a number has over {_MAX_DIGITS} digits")
    return number


def equal_to(value: Decimal) -> Expr:
    whole, fraction = _split(value)
    ending = concat(literal(f".{fraction}"), repeat(_ZERO)) if fraction else _NO_FRACTION
    return concat(_MINUS if value < 0 else EMPTY, literal(whole), ending)


def _above(bound: Decimal, *, inclusive: bool) -> Expr:
    if bound >= 0:
        return either(_larger(bound), equal_to(bound) if inclusive else NOTHING)
    return complement(concat(_MINUS, _above(bound.copy_abs(), inclusive=not inclusive)))


def multiple_of(step: Decimal) -> Expr | None:
    """None if the step has too many significant digits: each remainder takes a state."""
    whole, fraction = _split(step)
    digits = (whole + fraction).lstrip("0")
    modulus = int(digits.rstrip("0"))
    if modulus >= 10**MAX_STEP_DIGITS:
        return None
    zeros = literal("0" * (len(digits) - len(digits.rstrip("0"))))
    if fraction and modulus == 1:
        found = concat(_DIGITS, optional(concat(_POINT, repeat(_digit(), 0, len(fraction)), repeat(_ZERO))))
    elif fraction:
        found = intern(_Multiple, modulus, len(fraction), 0, -1)
    else:
        leading = _DIGITS if modulus == 1 else both(_DIGITS, intern(_Multiple, modulus, 0, 0, -1))
        found = concat(either(_ZERO, concat(leading, zeros)), _NO_FRACTION)
    return concat(optional(_MINUS), found)


def number(texts: Iterable[Expr], bounds: Sequence[Bound]) -> Expr:
    """The numbers that are in all of `texts`, and within the bounds."""
    only_bounded = not (texts := list(texts))
    if not (texts := [*texts, *(bound.text for bound in bounds)]):
        return _unbounded()
    base = _whole() if WHOLE in texts else _decimal()
    found = both(base, *(text for text in texts if text is not WHOLE))
    if any(map(_counts_remainders, texts)):
        return as_rules(found)  # llguidance's regular expressions cannot divide
    if isinstance(found, Both):
        fraction = 0 if WHOLE in texts else 2 * _SIGNIFICANT
        found.longest_ending = 2 * max(map(_digits_named, texts)) + fraction
    return either(found, *(_scientific(sign, bounds) for sign in ("", "-"))) if only_bounded else found


def _scientific(sign: str, bounds: Sequence[Bound]) -> Expr:
    """Without these, a model that means 6.02e23 would be stopped at 6.02.

    What stands before the exponent is in bounds itself, or one that means 7 would be led on to 7e-1.
    """
    leading, decades = _decades(sign)
    for bound in bounds:
        spend(len(decades) // 4)
        decades = [
            (power, near, far) for power, near, far in decades if bound.admits(near) and bound.admits(far)
        ]
    if not decades:
        return NOTHING
    return concat(both(leading, *(bound.text for bound in bounds)), _exponent(decades[0][0], decades[-1][0]))


@cache
def _decades(sign: str) -> tuple[Expr, list[tuple[int, Decimal, Decimal]]]:
    """What stands before an exponent; and each exponent, with the two ends of its numbers."""
    places = _SIGNIFICANT - 1
    return full_match(rf"{sign}[1-9](?:\.[0-9]{{1,{places}}})?"), [
        (power, Decimal(f"{sign}1e{power}"), Decimal(f"{sign}9.{'9' * places}e{power}"))
        for power in range(-99, 100)
    ]


@lru_cache(maxsize=256)
def _exponent(least: int, most: int) -> Expr:
    choices = []
    for mark, low, high in ((r"\+?", least, most), ("-", -most, -least)):
        for tens, sizes in groupby(range(max(low, 0), high + 1), lambda size: size // 10):
            choices.append(f"{mark}{tens or '0?'}[{''.join(str(size % 10) for size in sizes)}]")
    return full_match(f"[eE](?:{'|'.join(choices)})")


def _split(value: Decimal) -> tuple[str, str]:
    whole, _, fraction = f"{value.copy_abs():f}".partition(".")
    return whole, fraction.rstrip("0")


def _larger(bound: Decimal) -> Expr:
    whole, fraction = _split(bound)
    larger_whole = [concat(_digit(1), repeat(_digit(), len(whole)))]
    for index, digit in enumerate(whole):
        left = len(whole) - index - 1
        larger_whole.append(
            concat(literal(whole[:index]), _digit(int(digit) + 1), repeat(_digit(), left, left))
        )
    larger_fraction = [concat(literal(fraction), repeat(_ZERO), _digit(1))]
    larger_fraction += [
        concat(literal(fraction[:at]), _digit(int(each) + 1)) for at, each in enumerate(fraction)
    ]
    return either(
        concat(either(*larger_whole), _ANY_FRACTION),
        concat(literal(f"{whole}."), either(*larger_fraction), _DIGITS),
    )


@cache
def _unbounded() -> Expr:
    return full_match(r"-?(?:0|[1-9][0-9]{0,99})(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,2})?")


@cache
def _whole() -> Expr:
    return full_match("0|-?[1-9][0-9]*")


@cache
def _decimal() -> Expr:
    large = (
        rf"[1-9][0-9]{{{whole - 1}}}\.[0-9]{{1,{_SIGNIFICANT - whole}}}" for whole in range(1, _SIGNIFICANT)
    )
    small = rf"0\.0{{0,{_SIGNIFICANT}}}[1-9][0-9]{{0,{_SIGNIFICANT - 1}}}"
    return either(_whole(), full_match(rf"0\.0{{1,{_SIGNIFICANT}}}|-?(?:{small}|{'|'.join(large)})"))


def _counts_remainders(expr: Expr) -> bool:
    return isinstance(expr, _Multiple) or any(map(_counts_remainders, expr.parts))


def _digits_named(expr: Expr) -> int:
    """At least the digits in the longest number that `expr` was made from."""
    return max([len(getattr(expr, "data", b"")) + 1, *map(_digits_named, expr.parts)]) + 1
