"""The tags around a model's thinking, and how far into one a text has got."""

from functools import cache

from shohin.grammar.vocabulary import GrammarVocabulary, Mask

_MARK = b"\xff"  # which no text has


class Tag:
    """Given as a token, only that token counts. Given as a spelling, it counts however it is tokenized.

    `begun` is the part of it with which the text so far ends.
    """

    def __init__(self, tag: int | str, vocabulary: GrammarVocabulary) -> None:
        self._vocabulary = vocabulary
        if isinstance(tag, int):
            self.text, self._pieces = _MARK, {tag: _MARK}
        else:
            self.text = text = tag.encode()
            texts = enumerate(vocabulary.texts)
            self._pieces = {
                token: each for token, each in texts if each and (each in text or text[-1] in each)
            }
        self.onward, self.overrunning = cache(self._onward), cache(self._overrunning)
        self._costs = {self.text: 0}  # the fewest tokens that finish it
        for length in reversed(range(len(self.text))):
            begun = self.text[:length]
            self._costs[begun] = 1 + min(self._steps(begun).values())
        self.fewest_tokens = self._costs[b""]
        self.most_tokens = max(self._costs.values())

    def spell(self, token: int) -> bytes:
        return self._pieces.get(token, b" ") if self.text == _MARK else self._vocabulary.texts[token]

    def cost(self, begun: bytes) -> int:
        return self._costs[begun]

    def begun_by(self, text: bytes) -> bytes:
        start = text.rfind(self.text[:1])
        return text[start:] if start >= 0 and self.text.startswith(text[start:]) else b""

    def _onward(self, begun: bytes, tokens_left: int) -> Mask:
        """The tokens that go on with it, and leave room to finish it."""
        return self._vocabulary.mask_of(
            token for token, cost in self._steps(begun).items() if cost < tokens_left
        )

    def _overrunning(self, begun: bytes) -> Mask:
        """The tokens that finish it, and add more than newlines."""
        rests = ((token, (begun + piece).partition(self.text)[2]) for token, piece in self._pieces.items())
        return self._vocabulary.mask_of(token for token, rest in rests if rest.strip(b"\n"))

    def _steps(self, begun: bytes) -> dict[int, int]:
        texts = ((token, (begun + piece).rstrip(b"\n")) for token, piece in self._pieces.items())
        return {token: self._costs[text] for token, text in texts if text in self._costs}
