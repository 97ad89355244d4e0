"""From the bytes of tokens to text that is safe to send: whole characters, and no part of a stop string."""

import codecs
from collections.abc import Iterable, Mapping

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_FIRST_SURROGATE = 0xD800


class _Pattern:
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


class Stops:
    """A request's stop strings. `controls` are the ids of the control tokens, by name.

    A control token has no text, so one that a stop string names is matched as a mark: a lone surrogate,
    which decoding never gives.
    """

    def __init__(self, texts: Iterable[str] = (), controls: Mapping[str, int] | None = None) -> None:
        self.marks: dict[int, str] = {}
        self.patterns: list[tuple[_Pattern, str]] = []  # each with its stop string
        for text in texts:
            marked = text
            for name, token in (controls or {}).items():
                if name in text:
                    mark = self.marks.setdefault(token, chr(_FIRST_SURROGATE + len(self.marks)))
                    marked = marked.replace(name, mark)
            self.patterns += [(_Pattern(spelling), text) for spelling in {text, marked}]


class OutputText:
    """One choice's text. Once `stopped_by` is set, it is complete."""

    def __init__(self, stops: Stops, *, drop_space: bool = False) -> None:
        """With `drop_space`, a space at the very start is padding, and not text."""
        self.stopped_by: str | None = None
        self._decoder = _Utf8Decoder("replace")
        self._stops = stops
        self._drop_space = drop_space
        self._matched = [0] * len(stops.patterns)
        self._held = ""

    def feed(self, data: bytes, *, control: int | None = None, last: bool = False) -> str:
        """The text that `data`, or a `control` token, releases.

        With `last`, nothing is held back, and stray bytes become U+FFFD.
        """
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        piece = self._decoder.decode(data, last)
        if not self._stops.patterns:
            return piece
        if control is not None:
            piece += self._stops.marks.get(control, "")
        text = self._held + piece
        cut = len(text)
        for index, (pattern, stop) in enumerate(self._stops.patterns):
            self._matched[index], end = pattern.search(self._matched[index], piece)
            if end is not None and (start := len(self._held) + end - len(pattern.text)) < cut:
                cut, self.stopped_by = start, stop
        if self.stopped_by is None and not last:
            cut -= max(self._matched)
        text, self._held = text[:cut], text[cut:]
        return (
            text.translate(dict.fromkeys(map(ord, self._stops.marks.values()))) if self._stops.marks else text
        )
