"""From the bytes of tokens to text that is safe to send: whole characters, and no part of a stop string."""

import codecs
from collections.abc import Sequence

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class StopString:
    """A Knuth-Morris-Pratt matcher. Its caller keeps the state, so the choices of a request share it."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._fallback = [0, 0]  # for each matched length, the longest shorter match that it ends with
        for character in text[1:]:
            self._fallback.append(self._advance(self._fallback[-1], character))

    def search(self, matched: int, piece: str) -> tuple[int, int | None]:
        """Continue a match of `matched` characters: its new length, and where in `piece` a whole one ends."""
        if matched or self.text[0] in piece:
            for end, character in enumerate(piece, 1):
                matched = self._advance(matched, character)
                if matched == len(self.text):
                    return matched, end
        return matched, None

    def _advance(self, matched: int, character: str) -> int:
        while matched and self.text[matched] != character:
            matched = self._fallback[matched]
        return matched + (self.text[matched] == character)


class OutputText:
    """One choice's text. Once `stopped_by` is set, it is complete."""

    def __init__(self, stops: Sequence[StopString] = ()) -> None:
        self.stopped_by: str | None = None
        self._decoder = _Utf8Decoder("replace")
        self._stops = stops
        self._matched = [0] * len(stops)
        self._held = ""

    def feed(self, data: bytes, *, last: bool = False) -> str:
        """The text that `data` releases. With `last`, nothing is held back, and stray bytes become U+FFFD."""
        piece = self._decoder.decode(data, last)
        if not self._stops:
            return piece
        text = self._held + piece
        cut = len(text)
        for index, stop in enumerate(self._stops):
            self._matched[index], end = stop.search(self._matched[index], piece)
            if end is not None and (start := len(self._held) + end - len(stop.text)) < cut:
                cut, self.stopped_by = start, stop.text
        if self.stopped_by is None and not last:
            cut -= max(self._matched)
        self._held = text[cut:]
        return text[:cut]
