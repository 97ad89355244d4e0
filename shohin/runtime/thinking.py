"""A model's thinking, told apart from its answer as the tokens are drawn."""

import codecs

OPENING, CLOSING = "<think>", "</think>"

Tag = int | str  # its token, or its spelling if it takes several

_OPENING, _CLOSING = OPENING.encode(), CLOSING.encode()


class Thinking:
    """For one choice. Where the tags have tokens, only those count, as they do for a constraint.

    Newlines around the thinking are dropped, except that an `exact` answer keeps its own.
    """

    def __init__(self, opening: Tag | None, closing: Tag | None, *, is_open: bool, exact: bool) -> None:
        self.tokens = 0  # of the thinking, with its tags
        self.is_over = False  # from then on, all that is fed is the answer's
        self._opening, self._closing = opening, closing
        self._read = self._read_thought if is_open else self._read_beginning
        self._exact = exact
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._fed = 0
        self._held = b""  # in case it begins a tag
        self._newlines = ""  # in case the thinking ends with them
        self._has_thought = False

    def feed(self, token: int | None, data: bytes, *, last: bool = False) -> tuple[str, bytes]:
        """The thinking that a token's `data` adds, and the part of it that is the answer's."""
        if self.is_over:
            return "", data
        self._fed += token is not None
        data, self._held = self._held + data, b""
        return self._read(token, data, last)

    def _read_beginning(self, token: int | None, data: bytes, last: bool) -> tuple[str, bytes]:
        is_spelt = isinstance(self._opening, str)
        if data.startswith(_OPENING) if is_spelt else token is not None and token == self._opening:
            self._read = self._read_thought
            return self._read(token, data.removeprefix(_OPENING) if is_spelt else b"", last)
        if is_spelt and _OPENING.startswith(data) and not last:
            self._held = data
            return "", b""
        self.is_over = True
        return "", data

    def _read_thought(self, token: int | None, data: bytes, last: bool) -> tuple[str, bytes]:
        self.tokens = self._fed
        if isinstance(self._closing, str):
            data, tag, answer = data.partition(_CLOSING)
            closes = bool(tag)
            if not (closes or last) and (at := data.rfind(b"<")) >= 0 and _CLOSING.startswith(data[at:]):
                data, self._held = data[:at], data[at:]
        else:
            closes, answer = token == self._closing, b""
            data = b"" if closes else data
        thought = self._trim(self._decoder.decode(data, closes or last))
        if not closes:
            return thought, b""
        self._read = self._read_gap
        return thought, self._read_gap(token, answer if answer.strip(b"\n") else b"", last)[1]

    def _read_gap(self, token: int | None, data: bytes, last: bool) -> tuple[str, bytes]:
        data = data if self._exact else data.lstrip(b"\n")
        self.is_over = self._exact or bool(data)
        return "", data

    def _trim(self, thought: str) -> str:
        thought = self._newlines + thought if self._has_thought else thought.lstrip("\n")
        kept = thought.rstrip("\n")
        self._newlines = thought[len(kept) :]
        self._has_thought |= bool(kept)
        return kept
