"""Markdown on a terminal, drawn while it is being written."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import ClassVar

from markdown_it import MarkdownIt
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text
from rich.theme import Theme

from shohin.api.cli.interrupts import postponed
from shohin.api.escapes import in_lines

# HTML, pictures and link definitions would vanish, and an entity could spell a control character.
_PARSER = MarkdownIt("js-default").disable(["entity", "image", "reference"])
_THEME = Theme({"markdown.code": "cyan", "markdown.code_block": "none"})  # for a background of any colour
_DRAWING_SHARE = 0.05  # of the time; the rest is the model's


class _Code(markdown.CodeBlock):
    """With no margin, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = Syntax("", self.lexer_name, theme=self.theme).highlight(self.text.plain)
        code.rstrip()
        code.no_wrap = False
        yield code


class _Table(markdown.TableElement):
    """A word that is wider than its column is folded, and not cut."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _Markdown(markdown.Markdown):
    elements: ClassVar = markdown.Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "table_open": _Table,
    }

    def __init__(self, source: str) -> None:
        super().__init__("", code_theme="ansi_dark", hyperlinks=False)  # a link shows where it leads
        self.parsed = _PARSER.parse(source)
        for token in (child for block in self.parsed for child in block.children or ()):
            if token.type == "softbreak":  # a model means its line breaks
                token.type = "hardbreak"


class MarkdownStream:
    """Prints each block once the next has begun. Until then, as much of its end as fits is redrawn."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stderr=False)
        self._open = ""  # the source of what has not been printed for good
        self._gap: list[Text] = []  # what stands before the next block
        self._next_drawing = 0.0

    def write(self, text: str) -> None:
        self._open += in_lines(text)
        if text and (started := time.perf_counter()) >= self._next_drawing:
            with postponed():
                self._draw()
            self._next_drawing = started + (time.perf_counter() - started) / _DRAWING_SHARE

    def close(self) -> None:
        with postponed():
            self._live.update("")
            self._live.stop()
            self._print(_blocks(self._open))

    def _draw(self) -> None:
        if not self._live.is_started:  # only now, since thinking may have come first
            self._live.start()
            self._console.show_cursor()
        whole_lines, newline, rest = self._open.rpartition("\n")  # half a line may seem to start a block
        *closed, last = _blocks(whole_lines)
        self._open = last + newline + rest
        self._print(closed)
        in_view = self._lines(self._open)[-max(1, self._console.height - 2) :]
        self._live.update(Text("\n").join(in_view), refresh=True)

    def _print(self, blocks: list[str]) -> None:
        for lines in filter(None, map(self._lines, blocks)):
            self._live.update("")
            self._console.print(Text("\n").join(lines))
            self._gap = [Text()]

    def _lines(self, source: str) -> list[Text]:
        lines = [
            Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            for segments in self._console.render_lines(_Markdown(source), pad=False)
        ]
        for line in lines:
            line.rstrip()
        filled = [number for number, line in enumerate(lines) if line]
        return [*self._gap, *lines[filled[0] : filled[-1] + 1]] if filled else []


def _blocks(source: str) -> list[str]:
    starts = [token.map[0] for token in _PARSER.parse(source) if token.level == 0 and token.map]
    lines = source.split("\n")
    return ["\n".join(lines[start:stop]) for start, stop in pairwise([0, *starts[1:], len(lines)])]


def can_draw() -> bool:
    return sys.stdout.isatty() and not Console().is_dumb_terminal


@contextmanager
def drawing_markdown() -> Iterator[Callable[[str], None]]:
    """Yields the function that takes each piece of the text. The last line is ended."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    stream = MarkdownStream(Console(theme=_THEME))
    with _without_echo():
        try:
            yield stream.write
        finally:
            stream.close()


@contextmanager
def _without_echo() -> Iterator[None]:
    """The echo of an Enter that is typed ahead would move the cursor from where the drawing left it."""
    if sys.platform == "win32":  # whose console echoes only while a program reads
        yield
    else:
        import termios

        terminal = sys.stdout.fileno()
        modes = termios.tcgetattr(terminal)
        try:
            termios.tcsetattr(terminal, termios.TCSANOW, [*modes[:3], modes[3] & ~termios.ECHO, *modes[4:]])
            yield
        finally:
            termios.tcsetattr(terminal, termios.TCSANOW, modes)
