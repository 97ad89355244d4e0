"""Where each token of a completion starts, in the characters of its prompt followed by its answer."""

import codecs
from unicodedata import normalize

from shohin.runtime.language import Language

_LONGEST_DECOMPOSITION = 4  # characters that NFC joins into one


class TextOffsets:
    """Follows one choice, whose first `echoed` tokens are those of `prompt`."""

    def __init__(self, language: Language, prompt: str, echoed: int) -> None:
        self._tokenizer = language.tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._prompt = prompt
        self._echoed = echoed
        self._offset = 0 if echoed else len(prompt)

    def advance(self, token: int) -> int:
        start, data = self._offset, self._tokenizer.token_bytes[token]
        is_control = token in self._tokenizer.control_tokens
        if not self._echoed:
            self._offset += 0 if is_control else len(self._decoder.decode(data))
            return start
        self._echoed -= 1
        self._offset += self._length_in_prompt(self._decoder.decode(data), is_control)
        if not self._echoed:
            self._offset = len(self._prompt)
            self._decoder.reset()
        return start

    def _length_in_prompt(self, piece: str, is_control: bool) -> int:
        """A tokenizer may add a first token and spaces, drop spaces beside a tag, and compose accents."""
        if self._prompt.startswith(piece, self._offset):
            return len(piece)
        ahead = self._prompt[self._offset : self._offset + _LONGEST_DECOMPOSITION * len(piece)]
        for length in range(len(ahead) + 1):
            if normalize("NFC", ahead[:length]).lstrip() == piece.lstrip():
                return length
        return 0 if is_control else min(len(piece), len(ahead))
