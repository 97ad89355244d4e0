import itertools
import json
import random

import pytest

from shohin.errors import RequestError
from shohin.grammar import A_N_B_N, ARITHMETIC, CSV_ROW, JSON, Recognizer, Spec, lexemes
from tests.grammar.sampling import COMPILER, accepts, allowed, at_every_budget

LONGEST = 5
TEXTS = ["".join(each) for size in range(LONGEST + 1) for each in itertools.product("abc", repeat=size)]


def random_rules(rng):
    symbols = ["X", "Y", "Z", "X", "Y", "a", "b", "c", "ab", "bc", "aab", "ba"]
    return {
        name: [rng.choices(symbols, k=rng.choice([0, 1, 1, 2, 2, 3, 3])) for _ in range(rng.randint(1, 3))]
        for name in "XYZ"
    }


def as_bnf(rules):
    def symbol(text):
        return f"<{text}>" if text.isupper() else f'"{text}"'

    lines = (
        f"<{name}> ::= " + " | ".join(" ".join(map(symbol, each)) for each in rules[name]) for name in rules
    )
    return "\n".join(lines)


def sentences(rules, fits):
    """By brute force: every derivable text that `fits`, which must hold for its substrings too."""
    known = {name: set() for name in rules}
    size = -1
    while size < (size := sum(map(len, known.values()))):
        for name, alternatives in rules.items():
            for symbols in alternatives:
                texts = {""}
                for symbol in symbols:
                    texts = {a + b for a in texts for b in known.get(symbol, [symbol]) if fits(a + b)}
                known[name] |= texts
    return known["X"]


def masked_sentences(matcher, text=""):
    found = {text} if matcher.is_satisfied else set()
    for token in allowed(matcher) if len(text) < LONGEST else ():
        if token < 256:
            assert matcher.consume(token)
            found |= masked_sentences(matcher, text + chr(token))
            matcher.rollback(1)
    return found


@pytest.mark.parametrize("seed", range(100))
def test_random_grammars_agree_with_brute_force(seed, monkeypatch):
    if seed % 5 == 0:
        monkeypatch.setattr(lexemes, "_ANALYSIS_STEPS", 0)
    rules = random_rules(random.Random(seed))
    expected = sentences(rules, lambda text: len(text) <= LONGEST)
    spec = Spec(grammar=as_bnf(rules))
    try:
        recognizer = Recognizer(spec.grammar)
    except RequestError as error:
        assert error.code == "unsatisfiable" and not expected
        return
    for text in TEXTS:
        recognizer.reset()
        assert (recognizer.feed(text) and recognizer.is_accepting()) == (text in expected)
    assert masked_sentences(COMPILER.matcher(spec, max_tokens=10**6)) == expected
    assert all(accepts(spec, text) for text in sorted(expected)[:10])
    for text in itertools.islice(at_every_budget(spec), 5):
        assert text in sentences(rules, text.__contains__)


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= x "bc" | "(" root ")"\nx ::= "a" | "ab" | "[" root "]"', ["abc", "(abbc)"], ["ab", "ac"]),
        ('root ::= [a-c]+ x | "(" root ")" x\nx ::= "c" | "(" root ")"', ["acc", "(cc)c"], ["c", "ab"]),
        ('root ::= ("(" root ")"){2,3} | [^()] .?', ["(é)(日本)", "a("], ["(a)", "(a)(a)(a)(a)"]),
        (
            '\ufeff# note\r\nroot ::= "\\x41\\u00e9" (\r\n  [-\\]x] | "\\"" # more\r\n)\r\n',
            ["Aé]", 'Aé"'],
            ["Aé"],
        ),
        (
            '\ufeff<a b> ::= "x" \\\r\n <n> # note\r\n<n> ::= | "\\xC3\\xA9"\n<n> ::= "\\q#"',
            ["x", "xé", "xq#"],
            [""],
        ),
        (ARITHMETIC, ["1+2*(3.5-0)", "((10))"], ["1+", "01", "(1"]),
        (A_N_B_N, ["ab", "aaabbb"], ["", "aab", "abab"]),
        (CSV_ROW, ['a,"b,""c""",', ""], ['a"b', "a\n"]),
        (JSON, ['{"a": [1, -2.5e3, "\\u00e9"], "b": {}}', "null"], ["{a: 1}", "[1,]", '"\n"']),
    ],
)
def test_grammars_mean_what_they_say(grammar, good, bad):
    assert [accepts(Spec(grammar=grammar), text) for text in good + bad] == [t in good for t in good + bad]


def test_ready_grammars_close_in_time():
    for text in at_every_budget(Spec(grammar=JSON), 30):
        json.loads(text)
    for text in at_every_budget(Spec(grammar=ARITHMETIC), 30):
        compile(text, "sum", "eval")
    for text in at_every_budget(Spec(grammar=A_N_B_N), 30):
        assert text == "a" * (len(text) // 2) + "b" * (len(text) // 2)


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('<a> ::= "x"\r\n  | "y', "line 2, column 5: unterminated string"),
        ('<a> "x"', "line 1, column 5: expected ::="),
        ("<a> ::= <>", "line 1, column 9: empty or unterminated name"),
        ("<a> ::= 'x'", "line 1, column 9: unexpected character"),
        ('root ::= "a"\n  missing', "line 2, column 3: rule 'missing' is not defined"),
        ('root ::= ("a"', "expected a closing parenthesis"),
        ('root ::= "a")', "line 1, column 13"),
        ('root ::= "a"{3,2}', "reversed"),
        ("root ::= [\\d]", r"bad escape \\d"),
        ('root ::= "a"\nroot ::= "b"', "defined twice"),
        ('start ::= "a"', "no rule named 'root'"),
        (" # nothing", "no rules"),
        ('root ::= "a" root', "no text satisfies it"),
        ('root ::= "\ud800"', "lone surrogate"),
    ],
)
def test_errors_say_where(grammar, message):
    with pytest.raises(RequestError, match=message) as caught:
        COMPILER.matcher(Spec(grammar=grammar), max_tokens=10)
    assert caught.value.param == "grammar"


def test_recognizer_steps_through_bytes():
    recognizer = Recognizer(A_N_B_N)
    assert recognizer.next_byte_set() == set(b"a")
    assert recognizer.feed("aa") and recognizer.next_byte_set() == set(b"ab")
    assert not recognizer.feed(b"bbb")
    assert recognizer.feed(ord("b")) and not recognizer.is_accepting()
    assert recognizer.feed(b"b") and recognizer.is_accepting() and not recognizer.next_byte_set()
    assert not recognizer.feed("b")
    assert Recognizer.from_regex("é").next_byte_set() == {0xC3}
    assert Recognizer.from_json_schema({"type": "boolean"}).next_byte_set() == set(b"tf")
