"""A stderr that never keeps the server waiting, though its reader stalls or its disk fills."""

import atexit
import io
import logging
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_BACKLOG_BYTES = 1 << 20
_PATIENCE_SECONDS = 1.0


class _Backlog(io.RawIOBase):
    """What is written waits here for a thread of its own. What does not fit is dropped, and counted."""

    def __init__(self, descriptor: int, count_dropped: Callable[[int], object]) -> None:
        # Unlike os.write, this gives a Windows console text, and not bytes to read in its own code page.
        self._file = open(descriptor, "wb", buffering=0, closefd=False)  # noqa: SIM115
        self._count_dropped = count_dropped
        self._chunks: deque[bytes] = deque()
        self._bytes = 0
        self._untold = 0  # dropped lines that the log has yet to mention
        self._changed = threading.Condition()
        threading.Thread(target=self._pass_on, name="shohin-stderr", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._file.fileno()

    def isatty(self) -> bool:
        return self._file.isatty()

    def write(self, data: Any) -> int:
        chunk = bytes(data)
        with self._changed:
            if self._bytes < _BACKLOG_BYTES:
                self._chunks.append(chunk)
                self._bytes += len(chunk)
                self._changed.notify_all()
            else:
                self._drop(chunk)
        return len(chunk)

    def drain(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._bytes, _PATIENCE_SECONDS)

    def _drop(self, chunk: bytes) -> None:
        lines = chunk.count(b"\n")
        self._untold += lines
        self._count_dropped(lines)

    def _pass_on(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._chunks)
                batch = b"".join(self._chunks)  # all at once, since each write must win back the GIL
                self._chunks.clear()
            unwritten = self._write_out(batch)
            with self._changed:
                self._bytes -= len(batch)
                self._drop(unwritten)
                dropped = 0 if unwritten else self._untold
                self._untold -= dropped
                self._changed.notify_all()
            if dropped:
                logging.getLogger("shohin.server").warning("log lines dropped", extra={"lines": dropped})

    def _write_out(self, batch: bytes) -> bytes:
        """Return what could not be written."""
        with suppress(OSError):
            while batch and (written := self._file.write(batch)):
                batch = batch[written:]
        return batch


def unblock_stderr(count_dropped: Callable[[int], object]) -> None:
    """From now on, for logs, tracebacks and progress bars alike."""
    if sys.stderr:
        backlog: Any = _Backlog(sys.stderr.fileno(), count_dropped)
        sys.stderr = io.TextIOWrapper(backlog, sys.stderr.encoding, "backslashreplace", line_buffering=True)
        atexit.register(backlog.drain)


def drain_stderr() -> None:
    """Give the last lines a moment to get out, before an exit that runs no exit handlers."""
    if isinstance(backlog := getattr(sys.stderr, "buffer", None), _Backlog):
        backlog.drain()
