"""The text that is piped to `shohin run`."""

import errno
import os
import sys
import threading
from concurrent.futures import Future, wait

from shohin.api.cli.config import MAX_TEXT_BYTES, decode_text
from shohin.api.cli.terminal import say
from shohin.errors import SettingsError

_GRACE_SECONDS = 0.25  # for a model that loads sooner than the other end of the pipe starts


class PipedText:
    """Reads stdin on a thread that a pipe which never ends cannot keep alive."""

    def __init__(self) -> None:
        self._heard = threading.Event()
        self._raw: Future[bytes] = Future()
        threading.Thread(target=self._read, name="shohin-stdin", daemon=True).start()

    def whole(self) -> str:
        return decode_text(self._raw.result(), "stdin")

    def unless_silent(self) -> str:
        """Scripts often inherit a pipe that nobody writes to or closes."""
        if not self._heard.wait(_GRACE_SECONDS):
            say("Nothing has come from stdin, so the prompt goes without it; -p - waits for it.")
            return ""
        if not wait([self._raw], _GRACE_SECONDS).done:
            say("Waiting for the rest of stdin.")
        return self.whole()

    def _read(self) -> None:
        raw = bytearray()
        try:
            # Not through sys.stdin's buffer, whose lock Python must take in order to exit.
            while (
                sys.stdin and len(raw) <= MAX_TEXT_BYTES and (chunk := os.read(sys.stdin.fileno(), 1 << 16))
            ):
                raw += chunk
                self._heard.set()
        except OSError as error:
            if error.errno != errno.EBADF:  # nohup leaves a stdin that cannot be read
                self._raw.set_exception(SettingsError(f"cannot read stdin: {error.strerror}"))
        if len(raw) > MAX_TEXT_BYTES:
            self._raw.set_exception(SettingsError(f"stdin is larger than {MAX_TEXT_BYTES >> 20} MiB"))
        elif not self._raw.done():
            self._raw.set_result(bytes(raw))
        self._heard.set()
