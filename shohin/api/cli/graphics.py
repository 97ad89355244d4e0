"""Showing a PNG in the terminal, by kitty's graphics protocol or iTerm2's."""

import math
import random
import sys
from base64 import b64encode
from dataclasses import dataclass
from typing import Literal, NamedTuple

Protocol = Literal["kitty", "iterm2"]

_KITTY_CHUNK = 4096
_ITERM2_PART = 1 << 16
_TMUX_LONGEST = 1_000_000  # tmux drops a sequence of over 1 MiB

_PLACEHOLDER = "\U0010eeee"
# The start of kitty's table of combining marks, in which the nth stands for the number n.
_MARK_RUNS = (
    "305 30d-30e 310 312 33d-33f 346 34a-34c 350-352 357 35b 363-36f 483-487 592-595 597-599 59c-5a1 "
    "5a8-5a9 5ab-5ac 5af 5c4 610-617 657-65b 65d-65e 6d6-6dc 6df-6e2 6e4 6e7-6e8 6eb-6ec"
)
_MARKS = [chr(code) for run in _MARK_RUNS.split() for code in range(int(run[:3], 16), int(run[-3:], 16) + 1)]


class Window(NamedTuple):
    columns: int
    rows: int
    cell_width: float = 8  # in pixels; these defaults are for a terminal that does not say
    cell_height: float = 16

    def cells_for(self, size: tuple[int, int], most: int = sys.maxsize) -> tuple[int, int]:
        """The columns and rows that a picture covers, shrunk to leave room for a caption and a prompt."""
        columns, rows = size[0] / self.cell_width, size[1] / self.cell_height
        scale = min(1, min(self.columns, most) / columns, min(self.rows - 3, most) / rows)
        return max(1, round(columns * scale)), max(1, math.ceil(rows * scale - 1e-6))


@dataclass(frozen=True)
class Graphics:
    protocol: Protocol
    in_tmux: bool = False

    def draw(self, png: bytes, size: tuple[int, int], window: Window) -> str:
        """What to write to show the picture and leave the cursor on the line below it."""
        data = b64encode(png).decode()
        columns, rows = window.cells_for(size)
        if self.protocol == "iterm2":
            keys = f"inline=1;size={len(png)}"
            return _iterm2_in_tmux(keys, data, rows) if self.in_tmux else f"\x1b]1337;File={keys}:{data}\a\n"
        if self.in_tmux:
            return _kitty_in_tmux(data, *window.cells_for(size, len(_MARKS)))
        # kitty crops what is too wide for the window, where iTerm2 shrinks it.
        too_wide = size[0] > window.columns * window.cell_width
        return "".join(_kitty_chunks(f",c={columns},r={rows}" if too_wide else "", data)) + "\n"


def _kitty_chunks(placement: str, data: str) -> list[str]:
    """`q=2` stops the terminal's replies, which would arrive as typed input."""
    pieces = _cut(data, _KITTY_CHUNK)
    return [
        f"\x1b_G{'' if index else f'a=T,f=100{placement},'}q=2,m={int(index + 1 < len(pieces))};{piece}\x1b\\"
        for index, piece in enumerate(pieces)
    ]


def _kitty_in_tmux(data: str, columns: int, rows: int) -> str:
    """The picture is painted over placeholder characters, which tmux scrolls and redraws as it does text.

    They name it by their colour and a third mark. tmux may round a 24-bit colour, but not one of the 256.
    """
    colour, high_byte = random.randrange(16, 256), random.randrange(len(_MARKS))
    chunks = _kitty_chunks(f",U=1,i={high_byte << 24 | colour},c={columns},r={rows}", data)
    lines = (
        "".join(_PLACEHOLDER + row + column + _MARKS[high_byte] for column in _MARKS[:columns])
        for row in _MARKS[:rows]
    )
    return "".join(map(_past_tmux, chunks)) + "".join(
        f"\x1b[38;5;{colour}m{line}\x1b[39m\n" for line in lines
    )


def _iterm2_in_tmux(keys: str, data: str, rows: int) -> str:
    """tmux does not see the picture, so its rows are cleared beforehand and stepped over afterwards."""
    keys += f";height={rows}"
    commands = [f"File={keys}:{data}"]
    if len(data) > _TMUX_LONGEST:
        parts = (f"FilePart={part}" for part in _cut(data, _ITERM2_PART))
        commands = [f"MultipartFile={keys}", *parts, "FileEnd"]
    picture = "".join(_past_tmux(f"\x1b]1337;{command}\a") for command in commands)
    return "\n" * rows + f"\x1b[{rows}A{picture}\x1b[{rows}B"


def _past_tmux(sequence: str) -> str:
    return "\x1bPtmux;" + sequence.replace("\x1b", "\x1b\x1b") + "\x1b\\"


def _cut(text: str, length: int) -> list[str]:
    return [text[start : start + length] for start in range(0, len(text), length)]
