import itertools
import random
import re

import pytest

from shohin.errors import RequestError
from shohin.grammar import Spec
from tests.grammar.sampling import COMPILER, accepts, at_every_budget

TEXTS = ["".join(each) for size in range(4) for each in itertools.product("abé\n", repeat=size)]
ODD_TEXTS = [
    "K",
    "\u212a",
    "ſ",
    "İ",
    "ß",
    "٣",
    "²",
    "_",
    " ",
    "\x1c",
    "\xa0",
    "\r",
    "\u0301",
    "😀",
    "\0",
    "\x7f",
]


def random_pattern(rng, depth=3):
    if depth == 0:
        return rng.choice(["a", "b", "é", "ab", ".", "[^a]", r"\s", r"\n", "[a-é]", ""])
    one, other = random_pattern(rng, depth - 1), random_pattern(rng, rng.randrange(depth))
    count = rng.choice(["*", "+", "?", "{2}", "{1,2}", "*?", "{,2}"])
    return rng.choice(
        [one + other, f"(?:{one}|{other})", f"({one}){count}{other}", f"{other}(?:{one}){count}"]
    )


def random_assertions(rng):
    look = rng.choice(["", "", "^", f"(?={random_pattern(rng, 1)})", f"(?!{random_pattern(rng, 1)}b)"])
    middle = rng.choice(["", "", "$", r"\Z", f"(?!{random_pattern(rng, 0)}a)"])
    return look + random_pattern(rng) + middle + random_pattern(rng, 1)


@pytest.mark.parametrize("seed", range(40))
def test_random_patterns_agree_with_re(seed):
    pattern = random_assertions(random.Random(seed))
    expected = [text for text in TEXTS if re.fullmatch(pattern, text)]
    try:
        assert [text for text in TEXTS if accepts(Spec(regex=pattern), text)] == expected
    except RequestError as error:
        assert error.code == "unsatisfiable" and not expected
        return
    for text in itertools.islice(at_every_budget(Spec(regex=pattern)), 6):
        assert re.fullmatch(pattern, text)


@pytest.mark.parametrize(
    "pattern",
    [
        *[r"\w", r"\W", r"\d", r"\s", r"\S", r"[\s\S]", r"(?a)\w", r"(?a)\s", ".", "(?s).", r"[^\W\d]"],
        *[
            "(?i)k",
            "(?i)[r-t]",
            "(?i)[^k]",
            "(?ai)k",
            "(?i:ß)|i",
            "(?x) k # note",
            r"\b.",
            r"a\b.?",
            "(?m)a$\nb?",
        ],
    ],
)
def test_classes_and_flags_are_pythons(pattern):
    for text in TEXTS[:21] + ODD_TEXTS:
        assert accepts(Spec(regex=pattern), text) == bool(re.fullmatch(pattern, text)), text


@pytest.mark.parametrize(
    "pattern",
    [
        r"[A-Z]{3}-[0-9]{4}",
        r"\w+@\w+\.(com|org)",
        r"(?=.*[A-Z])(?=.*[0-9]).{8,12}",
        r"a|b{30}c",
        r"(.*日本){3}",
    ],
)
def test_output_matches_at_every_budget(pattern):
    for text in at_every_budget(Spec(regex=pattern)):
        assert re.fullmatch(pattern, text)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("ab(c", "line 1, column 3"),
        (r"(a)\1", "backreferences"),
        ("(?<=a)b", "lookbehind"),
        ("a*+", "possessive"),
        ("(a$)+", "inside a repetition"),
        ("a?^b", r"\^ is supported only"),
        ("a{99999999999}", "too large"),
        ("(?!)", "no text satisfies it"),
        ("a^b", "no text satisfies it"),
    ],
)
def test_what_cannot_be_enforced_is_refused(pattern, message):
    with pytest.raises(RequestError, match=message):
        COMPILER.matcher(Spec(regex=pattern), max_tokens=10)


def test_choices_are_plain_text():
    choices = ["a.c", "a", "", "日本 [x]"]
    assert set(at_every_budget(Spec(choice=choices), 40)) <= set(choices)
    assert all(accepts(Spec(choice=choices), text) for text in choices)
    assert not accepts(Spec(choice=choices), "abc")
