"""The terminal's pictures, and the choice of a protocol."""

import random
import re
import subprocess
import sys

import pytest

from shohin.api.cli import detection
from shohin.api.cli.graphics import Graphics, Window
from tests.support.pictures import iterm2_pictures, kitty_pictures, past_tmux

pytestmark = pytest.mark.image

WINDOW = Window(100, 50, 10, 20)
READERS = {"kitty": kitty_pictures, "iterm2": iterm2_pictures}


@pytest.mark.parametrize("length", [1, 3072, 3073, 6144, 800_000])
@pytest.mark.parametrize("in_tmux", [False, True])
@pytest.mark.parametrize("protocol", READERS)
def test_a_file_of_any_length_arrives_whole(protocol, in_tmux, length):
    file = random.Random(length).randbytes(length)
    written = Graphics(protocol, in_tmux).draw(file, (64, 64), WINDOW).encode()
    [(_, arrived)] = READERS[protocol](past_tmux(written) if in_tmux else written)
    assert arrived == file
    assert not in_tmux or max(map(len, written.split(b"\x1bPtmux;"))) < 1 << 20


@pytest.mark.parametrize(("width", "cells"), [(1000, (None, None)), (2000, ("100", "10"))])
def test_kitty_shrinks_only_a_picture_that_is_too_wide(width, cells):
    [(keys, _)] = kitty_pictures(Graphics("kitty").draw(b"png", (width, 400), WINDOW).encode())
    assert (keys.get("c"), keys.get("r")) == cells


def test_in_tmux_kitty_paints_over_cells_that_name_the_picture(monkeypatch):
    monkeypatch.setattr(random, "randrange", lambda *bounds: 200 if len(bounds) == 2 else 3)
    written = Graphics("kitty", in_tmux=True).draw(b"png", (30, 40), WINDOW)
    [(keys, _)] = kitty_pictures(past_tmux(written.encode()))
    assert (keys["U"], keys["c"], keys["r"], int(keys["i"])) == ("1", "3", "2", (3 << 24) + 200)
    assert re.findall(r"\x1b\[38;5;200m(.*)\x1b\[39m\n", written) == [
        "".join(f"\U0010eeee{row}{column}\u0310" for column in "\u0305\u030d\u030e") for row in "\u0305\u030d"
    ]


def test_a_picture_fits_any_window():
    chance = random.Random(0)
    for _ in range(500):
        window = Window(chance.randint(1, 400), chance.randint(1, 150), chance.uniform(4, 20), 20)
        size = 16 * chance.randint(1, 128), 16 * chance.randint(1, 128)
        columns, rows = window.cells_for(size, 85)
        assert 1 <= columns <= min(window.columns, 85) and 1 <= rows <= min(window.rows, 85)


@pytest.fixture
def detect(monkeypatch, capsys):
    def detect(variables, choice="auto", tmux_says=b""):
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
        monkeypatch.setattr(detection, "_answers_as_kitty", lambda: False)
        monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 0, tmux_says))
        for name in ("TERM", "TERM_PROGRAM", "LC_TERMINAL", "TMUX"):
            monkeypatch.setenv(name, variables.get(name, ""))
        return detection.detect_graphics(choice)

    return detect


@pytest.mark.parametrize(
    ("variables", "protocol"),
    [
        ({"TERM": "xterm-kitty"}, "kitty"),
        ({"TERM": "xterm-ghostty", "LC_TERMINAL": "iTerm2"}, "kitty"),
        ({"TERM": "xterm-256color", "TERM_PROGRAM": "ghostty"}, "kitty"),
        ({"TERM_PROGRAM": "iTerm.app"}, "iterm2"),
        ({"TERM_PROGRAM": "WezTerm"}, "iterm2"),
        ({"LC_TERMINAL": "iTerm2"}, "iterm2"),
        ({"TERM_PROGRAM": "vscode", "LC_TERMINAL": "iTerm2"}, None),
        ({"TERM": "screen-256color", "TERM_PROGRAM": "iTerm.app"}, None),
        ({"TERM": "xterm-256color"}, None),
    ],
)
def test_a_terminal_is_known_by_its_variables(detect, variables, protocol):
    assert detect(variables) == (protocol and Graphics(protocol))


def test_the_flag_outranks_detection_but_a_pipe_gets_no_picture(detect):
    assert detection.detect_graphics("kitty") is None
    assert detect({"TERM": "xterm-kitty"}, "off") is None
    assert detect({"TERM": "xterm-kitty", "TMUX": "1"}, "iterm2") == Graphics("iterm2", in_tmux=True)


def test_tmux_is_asked_about_its_client(detect, capsys):
    stale = {"TMUX": "1", "TERM": "tmux-256color", "LC_TERMINAL": "iTerm2"}
    assert detect(stale, tmux_says=b"on|xterm-kitty kitty(0.40.0)\n") == Graphics("kitty", True)
    assert detect(stale, tmux_says=b"1|xterm-256color iTerm2 3.5.0\n") == Graphics("iterm2", True)
    assert detect(stale, tmux_says=b"off|xterm-256color \n") is None
    assert not capsys.readouterr().err
    assert detect(stale, tmux_says=b"off|xterm-ghostty \n") is None
    assert "allow-passthrough on" in capsys.readouterr().err
