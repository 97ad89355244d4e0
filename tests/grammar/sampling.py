"""A small vocabulary, and a model that picks at random among the allowed tokens."""

import numpy as np

from shohin.errors import RequestError
from shohin.grammar import Compiler, GrammarVocabulary

WORDS = [
    *[
        "ab",
        "abc",
        "ba",
        "bb",
        "aab",
        "cc",
        "aaaa",
        "10",
        "00",
        "123",
        "0.",
        ".5",
        "-1",
        "é",
        "日本",
        "((",
        "))",
    ],
    *[
        '{"',
        '":',
        '",',
        '"}',
        '":"',
        '","',
        "[[",
        "]]",
        "[{",
        "}]",
        '[[[{"',
        "true",
        "null",
        "name",
        "\\n",
        "\\u",
    ],
    *["  ", "\n  ", ", ", '": ', "hello", " world", "<b>"],
]
TEXTS = [bytes([byte]) for byte in range(256)] + [word.encode() for word in WORDS] + [b"a\xe6", b"\x97\xa5a"]
STOP, OTHER_STOP, CONTROL, THINK, END_THINK = range(len(TEXTS), len(TEXTS) + 5)
TEXTS += [b"<|end|>", b"<|eot|>", b"<b>", b"<think>", b"</think>"]
_IDS = {text: token for token, text in enumerate(TEXTS[:STOP])}
_PREFERENCE = np.array([30.0 if len(text) > 1 or text in b'"{}[],:' else 1.0 for text in TEXTS])


def encode(text):
    data, tokens = text.encode(), []
    while data:
        piece = next(data[:end] for end in range(8, 0, -1) if data[:end] in _IDS)
        tokens.append(_IDS[piece])
        data = data[len(piece) :]
    return tokens


def decode(tokens):
    return b"".join(TEXTS[token] for token in tokens if token < STOP).decode()


VOCABULARY = GrammarVocabulary(
    TEXTS, [STOP, OTHER_STOP, CONTROL], [STOP, OTHER_STOP], encode, THINK, END_THINK
)
COMPILER = Compiler(VOCABULARY)


def allowed(matcher):
    mask = matcher.mask()
    return list(range(len(TEXTS))) if mask is None else VOCABULARY.tokens_in(mask).tolist()


def pick(matcher, rng):
    tokens = allowed(matcher)
    return tokens[np.argmax(np.log(_PREFERENCE[tokens]) / 1.5 + rng.gumbel(size=len(tokens)))]


def generate(spec, max_tokens, seed=0, **options):
    matcher = COMPILER.matcher(spec, max_tokens=max_tokens, **options)
    rng, tokens = np.random.default_rng([seed, max_tokens]), []
    while len(tokens) < max_tokens and not matcher.is_complete:
        tokens.append(pick(matcher, rng))
        assert matcher.consume(tokens[-1])
    return tokens, matcher


def smallest_budget(spec, **options):
    for budget in range(1, 500):
        try:
            COMPILER.matcher(spec, max_tokens=budget, **options)
        except RequestError as error:
            if error.code != "max_tokens_too_small":
                raise
        else:
            return budget
    raise AssertionError("no budget is enough")


def at_every_budget(spec, extra=12):
    smallest = smallest_budget(spec)
    for budget in [*range(smallest, smallest + extra), smallest + 40]:
        yield decode(generate(spec, budget)[0])


_latest = {}  # a matcher for the spec last asked about, since each new one loads its grammar


def accepts(spec, text):
    """Whether the masks let `text` through, which must not depend on how it is tokenized."""
    if _latest.get("spec") is not spec:
        _latest.update(spec=spec, matcher=COMPILER.matcher(spec, max_tokens=10**6, close_on_length=False))
    verdicts = set()
    for tokens in (text.encode(), encode(text)):
        matcher = _latest["matcher"].twin()
        verdicts.add(all(map(matcher.consume, tokens)) and STOP in allowed(matcher))
    [verdict] = verdicts
    return verdict
