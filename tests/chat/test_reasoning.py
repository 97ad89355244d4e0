import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from shohin.chat.reasoning import ReasoningSplitter
from shohin.runtime.language import Language
from shohin.runtime.results import Delta

OPEN, CLOSE = 256, 257
TOKEN_BYTES = [*(bytes([byte]) for byte in range(256)), b"<think>", b"</think>"]
LANGUAGE = Language("toy", SimpleNamespace(token_bytes=TOKEN_BYTES, control_tokens=()), None, (), OPEN, CLOSE)


@pytest.mark.parametrize("hidden", [(), (OPEN, CLOSE)])
@pytest.mark.parametrize(
    ("reasoning", "tokens", "expected"),
    [
        ("optional", [OPEN, *"\né\n\n🦜\n".encode(), CLOSE, *b"\n\nYes\n"], ("é\n\n🦜", "Yes\n")),
        ("optional", [OPEN, *b"\n\n", CLOSE, *b"\n\nYes"], ("", "Yes")),
        ("optional", [*b"\n<think>a</think>"], ("", "\n<think>a</think>")),
        ("open", [*b"a</think>b\xf0", CLOSE, *b"c"], ("a</think>b�", "c")),
        ("open", [*b"cut of"], ("cut of", "")),
        ("off", [*b"\nYes"], ("", "\nYes")),
    ],
)
def test_only_the_tags_tokens_count_however_far_the_text_lags(reasoning, tokens, expected, hidden):
    language = replace(LANGUAGE, tokenizer=SimpleNamespace(token_bytes=TOKEN_BYTES, control_tokens=hidden))

    def text_of(count):
        return b"".join(TOKEN_BYTES[t] for t in tokens[:count] if t not in hidden).decode(errors="replace")

    for chance in map(random.Random, range(20)):
        splitter, sent, parts = ReasoningSplitter(language, reasoning), 0, []
        for count, token in enumerate(tokens, 1):
            text = text_of(count)
            end = (
                len(text) if count == len(tokens) else chance.randint(sent, max(sent, len(text.rstrip("�"))))
            )
            parts.append(splitter.feed(Delta(0, text[sent:end], (token,))))
            sent = end
        assert tuple(map("".join, zip(*parts, strict=True))) == expected


def test_a_constrained_answer_keeps_its_newlines():
    splitter = ReasoningSplitter(LANGUAGE, "open", exact=True)
    assert splitter.feed(Delta(0, "a</think>\nb", (*b"a", CLOSE, *b"\nb"))) == ("a", "\nb")
    assert splitter.reasoning_tokens == 2
