"""Markdown that arrives in pieces, as a terminal would come to show it."""

import io
import re

import pytest
from rich.console import Console

from shohin.api.cli import markdown

HEIGHT = 8
CODE = [f"x{number} = '**{number}**'" for number in range(2 * HEIGHT)]
ANSWER = "\n".join(
    [
        *("## Title", "Some **bold** List<T> &#x202e; \x1b[2J", "and a second line", ""),
        *("1. one", "", "2. two", "   - deep", "", "```python", *CODE, "", "end()", "```"),
        *("| a | b |", "|-|-|", f"| {'q' * 50} | 2 |", "", "[text](http://a.example)", "", "[1]: b.example"),
    ]
)


def screen_after(written):
    """Rich moves the cursor only to erase whole lines, and cannot reach those that have scrolled away."""
    lines, highest = [""], 0
    for piece in re.findall(r"(?s)\x1b\[[?\d;]*\w|.", written):
        if piece == "\n":
            lines.append("")
            highest = max(highest, len(lines))
        elif piece == "\x1b[1A":
            assert not lines.pop() and len(lines) > highest - HEIGHT
        elif piece == "\x1b[2K":
            lines[-1] = ""
        elif len(piece) == 1 and piece != "\r":
            lines[-1] += piece
    return lines


@pytest.fixture
def draw(monkeypatch):
    monkeypatch.setattr(markdown, "_DRAWING_SHARE", float("inf"))

    def draw(pieces, *, closed=True):
        terminal = {"force_terminal": True, "legacy_windows": False, "_environ": {"TERM": "xterm"}}
        console = Console(file=io.StringIO(), width=40, height=HEIGHT, **terminal)
        stream = markdown.MarkdownStream(console)
        for piece in pieces:
            stream.write(piece)
        so_far = console.file.getvalue()
        stream.close()
        return console.file.getvalue() if closed else so_far

    return draw


def test_the_screen_ends_the_same_however_the_text_was_cut(draw):
    screen = screen_after(draw(re.findall(r"(?s).{1,5}", ANSWER)))
    assert screen == screen_after(draw([ANSWER]))
    assert screen[:5] == ["Title", "", r"Some bold List<T> &#x202e; \x1b[2J", "and a second line", ""]
    assert "\n".join([*CODE, "", "end()"]) in "\n".join(screen)
    assert "".join(screen).count("q") == 50
    assert screen[-4:] == ["text (http://a.example)", "", "[1]: b.example", ""]


def test_a_block_is_shown_in_style_before_it_ends(draw):
    written = draw(["**Look**\n```python\n", "import o"], closed=False)
    assert screen_after(written) == ["Look", "", "import o"]
    assert "\x1b[1mLook" in written and re.search(r"\x1b\[\d+mimport", written)
