"""Commands in processes of their own, as a user starts and stops them."""

import os
import re
import select
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.server import PATIENCE

_ON_LOOPBACK = ("--host", "127.0.0.1", "--port", "0", "--log-format", "json", "--log-level", "info")
_READY = re.compile(r'^(?=.*"event": "ready").*"url": "([^"]+)"', re.MULTILINE)

# On Windows, Ctrl-C goes to every process of a console, and only one of those can send it.
_OWN_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if sys.platform == "win32" else {}
_PRESS_CTRL_C = """
import ctypes, sys
system = ctypes.windll.kernel32
system.FreeConsole()
assert system.AttachConsole(int(sys.argv[1])) and system.SetConsoleCtrlHandler(None, True)
assert system.GenerateConsoleCtrlEvent(0, 0)
"""


@contextmanager
def started(*command, **options):
    """A process that `stop` can reach, and that does not outlive the block. `options` are Popen's."""
    with subprocess.Popen(command, **options, **_OWN_CONSOLE) as process:
        try:
            yield process
        finally:
            process.kill()


def stop(process, number=signal.SIGTERM):
    """Windows has no signals to send, so there it is always Ctrl-C."""
    if sys.platform == "win32":
        subprocess.run([sys.executable, "-S", "-c", _PRESS_CTRL_C, str(process.pid)], check=True)
    else:
        process.send_signal(number)


def exit_status(process, terminal):
    """On macOS, a process does not end until all that it wrote to its terminal has been read."""
    with suppress(OSError):  # which is how Linux tells of the end
        while select.select([terminal], [], [], PATIENCE)[0] and os.read(terminal, 1 << 16):
            pass
    return process.wait(PATIENCE)


@contextmanager
def serving(*command, **options):
    """The server's URL, once it is ready. At the end it must stop cleanly. `options` are Popen's."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("w") as stderr, started(*command, *_ON_LOOPBACK, stderr=stderr, **options) as process:
            while not (ready := _READY.search(log.read_text())):  # compiling kernels may take minutes
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.05)
                assert process.returncode is None, log.read_text()
            yield ready[1]
            stop(process)
            assert process.wait(PATIENCE) == 0, log.read_text()
