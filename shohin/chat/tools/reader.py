"""Prose and calls, from text that `tool_language` allows. Where the text is split makes no difference."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from shohin.chat.tools.arguments import arguments_of
from shohin.chat.tools.formats import CallFormat
from shohin.chat.tools.toolbox import Toolbox
from shohin.chat.tools.xml import XmlReader

_STRUCTURE = re.compile(r'[{}"\\]')


PieceKind = Literal["content", "name", "arguments"]


class Piece(NamedTuple):
    kind: PieceKind
    text: str


class CallReader:
    """A call is a piece with its name, and then pieces of its arguments as JSON."""

    def __init__(self, form: CallFormat, toolbox: Toolbox, *, first_only: bool = False) -> None:
        """With `first_only`, calls begin the answer or are not there: a JSON answer may quote the trigger."""
        self.calls = 0
        self._form = form
        self._toolbox = toolbox
        self._header = re.compile(f"{re.escape(form.before_name)}(.+?){re.escape(form.before_arguments)}")
        self._leads = [gap + form.trigger for gap in ("\n\n", "\n", "")]
        self._held = ""
        self._pieces: list[Piece] = []
        self._arguments: _ObjectReader | XmlReader = _ObjectReader()
        self._read: Callable[[], bool] = self._read_prose  # gives whether the state changed
        if toolbox.mode == "required":
            self._read = self._read_header
        elif first_only or not form.tag:
            self._read = self._read_beginning

    @property
    def is_cut_off(self) -> bool:
        """Whether the text so far ends inside a call."""
        if self._read == self._read_header:
            return not self.calls or self._held != self._form.after_arguments
        return self._read == self._read_arguments

    def feed(self, text: str) -> list[Piece]:
        self._held += text
        while self._read():
            pass
        pieces, self._pieces = self._pieces, []
        return pieces

    def end(self, *, cut_short: bool) -> list[Piece]:
        """Release what was held in case it began a call, unless the text was cut short and it likely did."""
        if self._read not in (self._read_prose, self._read_beginning):
            return []
        doubtful = len(self._form.trigger) // 2 if self._read == self._read_prose else 0
        if cut_short and len(self._held.lstrip("\n")) > doubtful:
            self._read = self._read_header
            return []
        return [Piece("content", self._held)] if self._held else []

    def _read_beginning(self) -> bool:
        beginning = self._held.lstrip("\n")
        if beginning.startswith(self._form.trigger):
            self._read = self._read_header
        elif self._form.trigger.startswith(beginning):
            return False
        else:
            self._read = self._read_answer
        return True

    def _read_answer(self) -> bool:
        self._release(len(self._held))
        return False

    def _read_prose(self) -> bool:
        held = self._held
        for start in (found.start() for found in re.finditer(f"[\n{self._form.trigger[0]}]", held)):
            for lead in self._leads:
                if lead.startswith(ahead := held[start : start + len(lead)]):
                    self._release(start)
                    if ahead == lead:
                        self._read = self._read_header
                    return ahead == lead
        return self._read_answer()

    def _read_header(self) -> bool:
        if not (header := self._header.search(self._held)):
            return False
        self.calls += 1
        self._pieces.append(Piece("name", header[1]))
        if self._form.is_xml:
            parameters = self._toolbox.parameters[header[1]]
            self._arguments = XmlReader(arguments_of(header[1], parameters, self._form).rule)
        self._held, self._read = self._held[header.end() :], self._read_arguments
        return True

    def _read_arguments(self) -> bool:
        written, rest = self._arguments.read(self._held)
        self._pieces += [Piece("arguments", written)] if written else []
        self._held = rest or ""
        if rest is not None:
            self._read = self._read_header
        return rest is not None

    def _release(self, length: int) -> None:
        if length:
            self._pieces.append(Piece("content", self._held[:length]))
            self._held = self._held[length:]


class _ObjectReader:
    """Arguments that are JSON already."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._skip = 0, False, 0

    def read(self, text: str) -> tuple[str, str | None]:
        """The part of `text` that belongs to them; and what follows, if they end there."""
        while found := _STRUCTURE.search(text, self._skip):
            self._skip = found.end() + (found[0] == "\\")
            if found[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if found[0] == "{" else -1
                if not self._depth:
                    self._skip = 0
                    return text[: found.end()], text[found.end() :]
        self._skip = max(0, self._skip - len(text))  # an escaped character may be yet to come
        return text, None
