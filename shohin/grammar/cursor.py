"""One sequence's place in a language."""

from collections.abc import Callable
from typing import TypeVar

import llguidance
import numpy as np

from shohin.grammar.language import CompiledLanguage, blaming
from shohin.grammar.vocabulary import GrammarVocabulary, Mask
from shohin.kernels.batch import mask_words

_LONGEST_FORCED = 8192  # bytes; llguidance finds all of a forced text in one call, which holds the GIL
_T = TypeVar("_T")


class Cursor:
    """llguidance says what may come next. Our own parser runs only once the budget could get tight."""

    def __init__(
        self, language: CompiledLanguage, vocabulary: GrammarVocabulary, parser: llguidance.LLMatcher
    ) -> None:
        self._language = language
        self._vocabulary = vocabulary
        self._closer = language.closer
        self._parser = parser
        self._tokens: list[int] = []
        self._slacks = [self._closer.slack]  # by position, as is the next
        self._places = [self._closer.start]

    def twin(self) -> "Cursor":
        """Another at the start, where this one must be. They share a lexer, so they are for one request."""
        return Cursor(self._language, self._vocabulary, self._parser.deep_copy())

    @property
    def is_accepting(self) -> bool:
        return self._ask(llguidance.LLMatcher.is_accepting)

    def mask(self) -> Mask:
        """Without stop tokens. The caller may change it."""
        size = self._vocabulary.size
        mask = np.empty(mask_words(size + 1), np.uint32)
        self._ask(lambda parser: parser.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes))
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
        return self._language.masks_slowly or (is_steered and self._language.steers_slowly)

    def forced_bytes(self) -> bytes:
        if self._parser.is_stopped() or self._closer.slack > _LONGEST_FORCED:
            return b""
        return self._parser.compute_ff_bytes()

    def consume(self, token: int) -> bool:
        if not self._vocabulary.texts[token] or not self._ask(
            lambda parser: parser.try_consume_tokens([token])
        ):
            return False
        self._tokens.append(token)
        self._slacks.append(self._slacks[-1] + self._closer.weights.item(token))
        return True

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens."""
        if length < len(self._tokens):
            self._parser.rollback(len(self._tokens) - length)
            del self._tokens[length:], self._slacks[length + 1 :], self._places[length + 1 :]

    def _ask(self, question: Callable[[llguidance.LLMatcher], _T]) -> _T:
        """A parser that has hit a limit stays broken, so only a new one can say that this place is to blame.

        A long answer fills the lexer with states, and so may a draft that was dropped, or another choice.
        """
        answer = question(self._parser)
        if self._parser.is_error():
            self._parser = self._language.new_parser()
            for token in self._tokens:
                self._parser.consume_token(token)
            answer = question(self._parser)
            self._language.check(self._parser)
        return answer
