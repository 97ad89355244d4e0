"""A model's tokens, in the forms that masking needs."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from types import SimpleNamespace

import llguidance
import numpy as np
from numpy.typing import NDArray

from shohin.grammar.budget import spend
from shohin.kernels.batch import mask_words

Mask = NDArray[np.uint32]
_FEW = 4


class GrammarVocabulary:
    """Control, stop and thinking tokens are never part of constrained text.

    `encode` turns plain text into tokens, adding none of its own. It only shapes the tokens proposed for
    drafting, never a mask. A think tag is its token, or its spelling if the model has no token for it.
    """

    def __init__(
        self,
        token_bytes: Sequence[bytes],
        control_tokens: Collection[int],
        stop_tokens: Collection[int],
        encode: Callable[[str], Sequence[int]],
        think_open: int | str | None = None,
        think_close: int | str | None = None,
    ) -> None:
        self.size = len(token_bytes)
        self.stop_tokens = frozenset(stop_tokens)
        self.encode = encode
        self.think_open = think_open
        self.think_close = think_close
        self._token_bytes = token_bytes
        self._hidden = {*control_tokens, *stop_tokens, think_open, think_close}

    @cached_property
    def texts(self) -> list[bytes]:
        """What each token adds to constrained text; empty if it may not occur there."""
        # No text has the byte 0xFF, which llguidance reserves.
        return [
            b"" if token in self._hidden or b"\xff" in text else text
            for token, text in enumerate(self._token_bytes)
        ]

    @cached_property
    def tokens(self) -> dict[bytes, int]:
        return {text: token for token, text in enumerate(self.texts) if text}

    @cached_property
    def _longest(self) -> dict[bytes, int]:
        """The length of the longest token that begins with these few bytes."""
        return {text[:_FEW]: len(text) for text in sorted(self.tokens, key=len)}

    @cached_property
    def flat(self) -> tuple[NDArray[np.uint8], NDArray[np.intp]]:
        """All texts end to end, and the offset of each and of the end."""
        offsets = np.cumsum([0, *map(len, self.texts)], dtype=np.intp)
        return np.frombuffer(b"".join(self.texts), np.uint8), offsets

    @cached_property
    def engine(self) -> llguidance.LLTokenizer:
        # llguidance gets an end token of its own, one past ours: matchers decide about stop tokens.
        source = _Source(
            tokens=[*(text or b"\xff<>" for text in self.texts), b"\xff<end>"],
            eos_token_id=self.size,
            bos_token_id=None,
            special_token_ids=[],
        )
        # Slices let it allow plain text wholesale. Our grammars are over bytes, so these must say Unicode.
        slices = [f"(?u:{each})" for each in llguidance.LLTokenizer.json_slices()]
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(source), slices=slices)

    def token_ends(self, text: bytes, start: int) -> list[int]:
        """Where in `text` a token that begins at `start` may end."""
        tokens, longest = self.tokens, self._longest.get(text[start : start + _FEW], _FEW - 1)
        ends = range(start + 1, min(start + longest, len(text)) + 1)
        spend(2 + len(ends) // 4)
        return [end for end in ends if text[start:end] in tokens]

    def everything(self) -> Mask:
        return self.pack(np.ones(self.size, np.bool_))

    def mask_of(self, tokens: Iterable[int]) -> Mask:
        allowed = np.zeros(self.size, np.bool_)
        allowed[np.fromiter(tokens, np.intp)] = True
        return self.pack(allowed)

    def pack(self, allowed: NDArray[np.bool_]) -> Mask:
        packed = np.zeros(4 * mask_words(self.size), np.uint8)
        packed[: -(-self.size // 8)] = np.packbits(allowed, bitorder="little")
        return packed.view(np.uint32)

    def tokens_in(self, mask: Mask) -> NDArray[np.intp]:
        return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little").view(np.bool_))


def allows(mask: Mask, token: int) -> bool:
    return bool(mask.item(token >> 5) >> (token & 31) & 1)


class _Source(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        """llguidance tokenizes only to force tokens, which our grammars turn off."""
        return []
