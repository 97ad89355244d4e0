import random
from itertools import pairwise

import pytest

from shohin.runtime.thinking import CLOSING, OPENING, Thinking

OPEN, CLOSE = 256, 257
TOKEN_BYTES = [*(bytes([byte]) for byte in range(256)), b"<think>", b"</think>"]


def split(thinking, fed):
    """`fed` pairs tokens with their bytes. An end-of-turn token follows them."""
    parts = [*(thinking.feed(*each) for each in fed), thinking.feed(None, b"", last=True)]
    return "".join(thought for thought, _ in parts), b"".join(answer for _, answer in parts).decode()


@pytest.mark.parametrize("hidden", [(), (OPEN, CLOSE)])
@pytest.mark.parametrize(
    ("is_open", "tokens", "expected", "count"),
    [
        (False, [OPEN, *"\né\n\n🦜\n".encode(), CLOSE, *b"\n\nYes\n"], ("é\n\n🦜", "Yes\n"), 12),
        (False, [OPEN, *b"\n\n", CLOSE, *b"\n\nYes"], ("", "Yes"), 4),
        (False, [*b"<think>a</think>"], ("", "<think>a</think>"), 0),
        (False, [*b"a", OPEN, *b"b"], ("", "a{open}b"), 0),
        (True, [*b"a</think>b\xf0", CLOSE, *b"c"], ("a</think>b�", "c"), 12),
        (True, [*b"cut of\xf0"], ("cut of�", ""), 7),
    ],
)
def test_where_the_tags_have_tokens_only_those_count(is_open, tokens, expected, count, hidden):
    thinking = Thinking(OPEN, CLOSE, is_open=is_open, exact=False)
    thought, answer = split(thinking, [(t, b"" if t in hidden else TOKEN_BYTES[t]) for t in tokens])
    assert (thought, answer) == (expected[0], expected[1].format(open="" if hidden else OPENING))
    assert thinking.tokens == count


@pytest.mark.parametrize(
    ("is_open", "text", "expected"),
    [
        (False, "<think>\n1 < 2 </thin🦜\n</think>\n\nYes </think>", ("1 < 2 </thin🦜", "Yes </think>")),
        (False, "<thing>a</think>", ("", "<thing>a</think>")),
        (False, "<thi", ("", "<thi")),
        (True, "a<</think>b", ("a<", "b")),
        (True, "a</thi", ("a</thi", "")),
    ],
)
def test_spelt_tags_count_however_they_are_cut_into_tokens(is_open, text, expected):
    data = text.encode()
    for chance in map(random.Random, range(30)):
        cuts = [0, *(at for at in range(1, len(data)) if chance.random() < 0.4), len(data)]
        fed = [(0, data[start:end]) for start, end in pairwise(cuts)]
        assert split(Thinking(OPENING, CLOSING, is_open=is_open, exact=False), fed) == expected


def test_a_constrained_answer_keeps_its_own_newlines():
    fed = [(0, b"a"), (CLOSE, b"</think>"), (0, b"\nb")]
    assert split(Thinking(OPEN, CLOSE, is_open=True, exact=True), fed) == ("a", "\nb")
    fed = [(0, b"a</think"), (0, b">\n\n"), (0, b"\nb")]
    assert split(Thinking(OPENING, CLOSING, is_open=True, exact=True), fed) == ("a", "\nb")
