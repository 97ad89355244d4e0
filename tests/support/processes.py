"""`shohin serve` in a process of its own, as a user starts it."""

import re
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.server import PATIENCE

_ON_LOOPBACK = ("--host", "127.0.0.1", "--port", "0", "--log-format", "json", "--log-level", "info")
_READY = re.compile(r'^(?=.*"event": "ready").*"url": "([^"]+)"', re.MULTILINE)


@contextmanager
def serving(*command, **options):
    """The server's URL, once it is ready. At the end it must stop cleanly. `options` are Popen's."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("w") as stderr:
            process = subprocess.Popen([*command, *_ON_LOOPBACK], stderr=stderr, **options)
        try:
            while not (ready := _READY.search(log.read_text())):  # compiling kernels may take minutes
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.05)
                assert process.returncode is None, log.read_text()
            yield ready[1]
            process.terminate()
            assert process.wait(PATIENCE) == 0, log.read_text()
        finally:
            process.kill()
            process.wait()
