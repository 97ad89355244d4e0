"""The image commands in a pseudo-terminal, each in a process of its own."""

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from prompt_toolkit.history import FileHistory

from tests.support.pictures import iterm2_pictures, kitty_pictures
from tests.support.processes import exit_status
from tests.support.renders import FLAGS, PROMPT, pixels_of
from tests.support.server import PATIENCE

pytestmark = [pytest.mark.image, pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX terminal")]

# The terminal must be the process's own for a typed Ctrl-C to become a signal.
IN_TERMINAL = "import os; os.login_tty(0); from shohin.api.cli import main; main()"
READY = b"image>"
UP = b"\x1b[A"


class Terminal:
    def __init__(self, process, device):
        self.process = process
        self.screen = b""
        self._device = device
        self._seen = 0

    def type(self, keys):
        os.write(self._device, keys)

    def wait_for(self, *texts):
        for text in texts:
            while (found := self.screen.find(text, self._seen)) < 0:
                assert select.select([self._device], [], [], PATIENCE)[0], self.screen
                self.screen += os.read(self._device, 1 << 16)
            self._seen = found + len(text)

    def exit_status(self):
        return exit_status(self.process, self._device)


@pytest.fixture
def start(pack, tmp_path):
    def start(command, *flags, **variables):
        ours, theirs = os.openpty()
        stack.callback(os.close, ours)
        inherited = {k: v for k, v in os.environ.items() if k not in ("TMUX", "TERM_PROGRAM", "LC_TERMINAL")}
        home = {"HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path / "state")}
        env = inherited | home | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", **variables}
        flags = [command, "-m", pack, "--backend=reference", "--out", tmp_path, *FLAGS, *flags]
        process = subprocess.Popen([sys.executable, "-c", IN_TERMINAL, *flags], stdin=theirs, env=env)
        stack.enter_context(process)
        stack.callback(process.kill)
        os.close(theirs)
        return Terminal(process, ours)

    with ExitStack() as stack:
        yield start


def test_a_session_in_kitty(start, tmp_path, expected):
    terminal = start("repl", TERM="xterm-kitty")
    terminal.wait_for(READY)
    terminal.type(b":size 512\r:steps 100\rtoo slow\r")
    terminal.wait_for(b"100 steps", b"Sampling")
    terminal.type(b"\x03")
    terminal.wait_for(b"Cancelled.", READY)
    terminal.type(b"half a thought\x03")
    terminal.wait_for(b"thought", READY)
    terminal.type(b":ste\t")
    terminal.wait_for(b"ps")
    terminal.type(b" 1\r:size 48x32\r" + PROMPT.encode() + b"\r")
    terminal.wait_for(b"a-red-fox-7.png", b"sampling", READY)
    terminal.type(b"\x04")
    assert terminal.exit_status() == 0
    [(_, shown)], [saved] = kitty_pictures(terminal.screen), tmp_path.glob("*.png")
    assert shown == saved.read_bytes() and pixels_of(shown) == expected
    [history] = tmp_path.rglob("repl-history")
    assert PROMPT in history.read_text() and history.stat().st_mode & 0o077 == 0


def test_history_outlives_a_session_in_iterm2(start, tmp_path, expected):
    history = tmp_path / "state" / "shohin" / "repl-history"
    history.parent.mkdir(parents=True)
    FileHistory(history).store_string(PROMPT)
    terminal = start("repl", TERM_PROGRAM="iTerm.app")
    terminal.wait_for(READY)
    terminal.type(b"a red")
    terminal.wait_for(b"fox")  # which is suggested once the history has been read
    terminal.type(UP + b"\r")
    terminal.wait_for(b"a-red-fox-7.png")
    [(_, shown)] = iterm2_pictures(terminal.screen)
    assert shown == (tmp_path / "a-red-fox-7.png").read_bytes() and pixels_of(shown) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "pictures"), [(b"\x1b_Gi=31;OK\x1b\\", 1), (b"", 0)])
def test_an_unknown_terminal_is_asked(start, answer, pictures):
    terminal = start("image", "-p", PROMPT)
    terminal.wait_for(b"a=q", b"\x1b[c")
    terminal.type(answer + b"\x1b[?62;4c")
    terminal.wait_for(b"a-red-fox-7.png", b"sampling")
    assert (terminal.exit_status(), len(kitty_pictures(terminal.screen))) == (0, pictures)


@pytest.mark.slow
def test_holding_ctrl_c_down_harms_nothing(start):
    terminal = start("repl", "--steps=100", "--width=512", "--height=512", "--inline=off")
    terminal.wait_for(READY)
    terminal.type(b"too slow\r")
    terminal.wait_for(b"Encoding")
    for _ in range(100):
        terminal.process.send_signal(signal.SIGINT)
        time.sleep(0.002)
    terminal.wait_for(b"Cancelled.", READY)
    terminal.type(b":fast\r")
    terminal.wait_for(b"384x384")
    assert b"Traceback" not in terminal.screen


@pytest.mark.slow
def test_ctrl_c_ends_the_command_and_leaves_no_file(start, tmp_path):
    terminal = start("image", "-p", PROMPT, "--steps=100", "--width=512", "--height=512", "--inline=off")
    terminal.wait_for(b"Sampling")
    terminal.type(b"\x03")
    terminal.wait_for(b"\x1b[?25h")  # the cursor is back
    assert terminal.exit_status() == 130 and not list(tmp_path.iterdir())
