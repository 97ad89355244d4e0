"""Finding out whether the terminal shows pictures, and how large it is."""

import os
import re
import shutil
import struct
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal

from shohin.api.cli.graphics import Graphics, Protocol, Window
from shohin.api.cli.terminal import say

if sys.platform != "win32":
    import fcntl
    import select
    import termios
    import tty

_PROTOCOLS: dict[str, Protocol] = {
    "kitty": "kitty",
    "ghostty": "kitty",
    "iterm": "iterm2",
    "wezterm": "iterm2",
}
# Every terminal answers the second question, so one that has not answered the first by then never will.
_QUESTIONS = b"\x1b_Ga=q,i=31,s=1,v=1,f=24;AAAA\x1b\\\x1b[c"
_LAST_ANSWER = re.compile(rb"\x1b\[\?[\d;]*c")
_PATIENCE_SECONDS = 1.0


def detect_graphics(choice: Literal["auto", "off"] | Protocol) -> Graphics | None:
    """Call this before anything slow: asking the terminal discards what has been typed ahead."""
    if choice == "off" or not sys.stdout.isatty():
        return None
    in_tmux = bool(os.environ.get("TMUX"))
    if choice != "auto":
        return Graphics(choice, in_tmux)
    protocol = _protocol_around_tmux() if in_tmux else _protocol_of(os.environ)
    return Graphics(protocol, in_tmux) if protocol else None


def measure_window() -> Window:
    if sys.platform != "win32":
        with suppress(OSError):
            rows, columns, width, height = struct.unpack(
                "4H", fcntl.ioctl(sys.stdout.fileno(), termios.TIOCGWINSZ, bytes(8))
            )
            if rows and columns and width and height:
                return Window(columns, rows, width / columns, height / rows)
    return Window(*shutil.get_terminal_size())


def _protocol_of(variables: Mapping[str, str]) -> Protocol | None:
    """A terminal that was started from another inherits its variables, so the surest come first."""
    term = variables.get("TERM", "")
    if term.startswith(("screen", "tmux", "dumb", "linux")):
        return None
    if protocol := _named_in(term):
        return protocol
    if program := variables.get("TERM_PROGRAM"):
        return _named_in(program)  # the others are not asked, since Apple's would print the question
    return _named_in(variables.get("LC_TERMINAL", "")) or ("kitty" if _answers_as_kitty() else None)


def _protocol_around_tmux() -> Protocol | None:
    """The variables describe the terminal in which tmux was started, which may be long gone."""
    command = ["tmux", "display-message", "-p", "#{allow-passthrough}|#{client_termname} #{client_termtype}"]
    try:
        answer = subprocess.run(command, capture_output=True, timeout=5, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    passthrough, _, client = answer.decode(errors="replace").partition("|")
    protocol = _named_in(client)
    if protocol and passthrough in ("0", "off"):
        say("For pictures in tmux, run `tmux set -g allow-passthrough on` and start again.")
        return None
    return protocol


def _named_in(text: str) -> Protocol | None:
    return next((protocol for name, protocol in _PROTOCOLS.items() if name in text.lower()), None)


def _answers_as_kitty() -> bool:
    if sys.platform == "win32":
        return False
    keyboard, screen = 0, 1
    try:
        if os.tcgetpgrp(keyboard) != os.getpgrp():  # a job in the background would be stopped for asking
            return False
    except OSError:
        return False
    mode, answers, deadline = termios.tcgetattr(keyboard), b"", time.monotonic() + _PATIENCE_SECONDS
    try:
        tty.setcbreak(keyboard)
        os.write(screen, _QUESTIONS)
        while not _LAST_ANSWER.search(answers) and (left := deadline - time.monotonic()) > 0:
            if select.select([keyboard], [], [], left)[0]:
                answers += os.read(keyboard, 256)
    finally:
        termios.tcsetattr(keyboard, termios.TCSANOW, mode)
    return b"\x1b_Gi=31;OK" in answers
