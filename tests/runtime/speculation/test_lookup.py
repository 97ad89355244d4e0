from hypothesis import given
from hypothesis import strategies as st

from shohin.runtime.speculation.lookup import Lookup, index_prompt

TEXTS = st.lists(st.integers(0, 3), min_size=1, max_size=30)


def follow(prompt, answer=()):
    tokens = list(prompt)
    lookup = Lookup(tokens, len(prompt), index_prompt(prompt))
    tokens += answer
    return lookup, lookup.catch_up()


def continuation(lookup, count):
    drafted, match = [], lookup.match
    while match[1] and len(drafted) < count:
        drafted.append(lookup.guess(match, drafted)[0])
        match = lookup.follow(match, drafted)
    return bytes(drafted)


def test_the_longest_ngram_wins_over_the_latest():
    assert continuation(follow(b"a cat sat; at dusk", b" a cat")[0], 4) == b" sat"


def test_a_copy_goes_on_past_a_later_twin():
    assert continuation(follow(b"1: abcdef-X 2: abcdef-Y", b"1: a")[0], 7) == b"bcdef-X"


def test_a_copy_may_run_into_its_own_draft():
    assert continuation(follow(b"abab")[0], 7) == b"abababa"


def test_a_new_token_has_no_match():
    lookup, chance = follow(b"abc", b"d")
    assert (continuation(lookup, 1), chance) == (b"", 0)


def test_the_odds_are_learnt_without_drafting():
    text = bytes(range(60))
    misleading = bytes(token for each in text for token in (200, each))
    assert follow(text, text[:50])[1] > 0.95
    assert follow(b"x", misleading + bytes([200]))[1] < 0.05


@given(TEXTS, TEXTS, TEXTS)
def test_a_match_is_real_and_is_found_whenever_there_is_one(prompt, answer, drafted):
    lookup, _ = follow(prompt, answer)
    text = prompt + answer
    source, length = match = lookup.match
    assert bool(length) == (text[-1] in text[:-1])
    assert length >= max((n for n in (1, 2, 4) if bytes(text[-n:]) in bytes(text[:-1])), default=0)
    for count in range(1, len(drafted) + 1):
        assert source < len(text)
        assert text[source - length : source] == text[len(text) - length :]
        text.append(drafted[count - 1])
        source, length = match = lookup.follow(match, drafted[:count])
