"""One sequence's place in a language."""

import numpy as np

from shohin.grammar.language import Language, blaming
from shohin.grammar.vocabulary import Mask, Vocabulary
from shohin.kernels.batch import mask_words


class Cursor:
    """llguidance says what may come next. Our own parser runs only once the budget could get tight."""

    def __init__(self, language: Language, vocabulary: Vocabulary) -> None:
        self._language = language
        self._vocabulary = vocabulary
        self._closer = language.closer
        self._parser = language.new_parser()
        self._tokens: list[int] = []
        self._slacks = [self._closer.slack]  # by position, as is the next
        self._places = [self._closer.start]

    @property
    def is_accepting(self) -> bool:
        return self._parser.is_accepting()

    def mask(self) -> Mask:
        """Without stop tokens. The caller may change it."""
        size = self._vocabulary.size
        mask = np.empty(mask_words(size + 1), np.uint32)
        self._parser.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        if self._parser.is_error():
            self._language.fail(self._parser)
        mask[-1] = mask.item(-1) & ~(1 << size % 32)  # llguidance's own end token
        return mask[: mask_words(size)]

    def affordable(self, mask: Mask, tokens_left: int) -> Mask | None:
        """The part of this position's mask that leaves room for an ending; None if that is all of it."""
        if tokens_left > self._slacks[-1]:
            return None
        with blaming(self._language.param):
            for token in self._tokens[len(self._places) - 1 :]:
                self._places.append(self._closer.advance(self._places[-1], token))
            return self._closer.affordable(self._places[-1], mask, tokens_left)

    def may_be_slow(self, tokens_left: int | None) -> bool:
        """Of the mask after the next token. `tokens_left` is None if it will not be steered."""
        is_steered = tokens_left is not None and tokens_left <= self._slacks[-1]
        return self._language.is_bytewise or (is_steered and self._language.is_large)

    def forced_bytes(self) -> bytes:
        return b"" if self._parser.is_stopped() else self._parser.compute_ff_bytes()

    def consume(self, token: int) -> bool:
        if not self._vocabulary.texts[token] or not self._parser.try_consume_tokens([token]):
            if self._parser.is_error():
                self._language.fail(self._parser)
            return False
        self._tokens.append(token)
        self._slacks.append(self._slacks[-1] + self._closer.weights.item(token))
        return True

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens."""
        if length < len(self._tokens):
            self._parser.rollback(len(self._tokens) - length)
            del self._tokens[length:], self._slacks[length + 1 :], self._places[length + 1 :]
