"""Text to token ids, and token ids to bytes.

Added tokens are found here and the `tokenizers` package sees only the text between them, so the caller
decides which of them count.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tokenizers

from shohin.errors import ModelError, RequestError
from shohin.models.vocabulary import Vocabulary

# Put after the first character of an added token, this makes it plain text; `encode` takes it out again.
# Digits pass unchanged through whatever a chat template does to a string, and no text holds these by chance.
PLAIN_MARK = f"{secrets.randbits(96):029}"
_MAX_ADDED_LENGTH = 256


class Tokenizer:
    """Safe to use from several threads at once."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        """`vocab_size` is the network's, which is often padded beyond the last token."""
        if any(vocabulary.token_bytes[vocab_size:]):
            raise ModelError(
                f"the tokenizer has {len(vocabulary.token_bytes):,} tokens but the model only {vocab_size:,}"
            )
        if any(len(token.content) > _MAX_ADDED_LENGTH for token in vocabulary.added):
            raise ModelError(f"an added token is longer than {_MAX_ADDED_LENGTH} characters")
        padding = [b""] * (vocab_size - len(vocabulary.token_bytes))
        self.vocab_size = vocab_size
        self.token_bytes: Sequence[bytes] = vocabulary.token_bytes[:vocab_size] + padding
        self.added_tokens = {token.content: token for token in vocabulary.added if token.content}
        self.control_tokens = frozenset(
            [token.id for token in vocabulary.added if token.special]
            + [token for token, data in enumerate(self.token_bytes) if not data]
        )
        self.named_tokens = vocabulary.named_tokens
        self._bos = vocabulary.bos if vocabulary.wants_bos else None
        self._pads_first_word = vocabulary.pads_first_word
        self._any_added = _finder(self.added_tokens)
        self._visible_added = _finder(text for text, token in self.added_tokens.items() if not token.special)
        self._encode_plain = _compile(vocabulary.pipeline)

    def encode(self, text: str, *, add_bos: bool = False, parse_control: bool = False) -> list[int]:
        """`add_bos` adds one only if the model wants it and the text lacks it.

        Without `parse_control`, a control token's text is tokenized like any other.
        """
        ids: list[int] = []
        position, strip_start = 0, False
        for match in (self._any_added if parse_control else self._visible_added).finditer(text):
            token = self.added_tokens[match[0]]
            ids += self._encode_between(text, position, match.start(), strip_start, token.lstrip)
            ids.append(token.id)
            position, strip_start = match.end(), token.rstrip
        ids += self._encode_between(text, position, len(text), strip_start, False)
        if add_bos and self._bos is not None and ids[:1] != [self._bos]:
            ids.insert(0, self._bos)
        return ids

    def _encode_between(
        self, text: str, start: int, end: int, strip_start: bool, strip_end: bool
    ) -> list[int]:
        piece = text[start:end].replace(PLAIN_MARK, "")
        piece = piece.lstrip() if strip_start else piece
        piece = piece.rstrip() if strip_end else piece
        if not piece:
            return []
        if self._pads_first_word and start == 0 and not piece.startswith(" "):
            piece = " " + piece
        try:
            piece.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the text holds a lone surrogate, {piece[error.start]!a}") from error
        return self._encode_plain(piece)


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of `texts` that matches.

    It branches as a trie does, so that trying a thousand texts costs little more than trying ten.
    """
    branches: dict[str, list[str]] = {}
    for text in texts:
        branches.setdefault(text[:1], []).append(text[1:])
    may_end = branches.pop("", None) is not None
    options = [
        re.escape(first) + (any_of(rests) if len(rests) > 1 else re.escape(rests[0]))
        for first, rests in branches.items()
    ]
    return f"(?:{'|'.join(options + [''] * may_end) if options or may_end else '(?!)'})"


def _finder(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"{any_of(texts)}(?!{PLAIN_MARK})")


def _compile(pipeline: str) -> Callable[[str], list[int]]:
    """Bridge `tokenizers` 1, which has a compile step, and 0.x, which transformers still pins."""
    package: Any = tokenizers
    try:
        engine = package.Tokenizer.from_str(pipeline)
        if hasattr(engine, "compile"):
            engine = engine.compile()
    except Exception as error:  # 0.x raises nothing narrower
        raise ModelError(f"the tokenizer is invalid: {str(error)[:200]!r}") from error
    return lambda text: engine.encode(text, add_special_tokens=False).ids
