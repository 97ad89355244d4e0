"""The output: a line for each request, in order. It is its own record of how far a batch has come.

Each line begins with an id made from its request and from all else that shapes an answer. So a file is taken
up again only if every line in it is the one that this batch would have written there.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from filelock import FileLock, Timeout

from shohin.api.batch.lines import Line
from shohin.api.http.errors import ErrorDetail
from shohin.errors import SettingsError

_ID_PREFIX = "batch_req_v1_"


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: Any


class Answer(msgspec.Struct, kw_only=True):
    """OpenAI's line of a batch's output, with the number of its input's line, and a prompt's `text`."""

    id: str = ""
    line: int
    custom_id: Any = None
    text: str | msgspec.UnsetType = msgspec.UNSET
    response: Response | None = None
    error: ErrorDetail | None = None


class _Written(msgspec.Struct):
    error: ErrorDetail | None


class Output:
    def __init__(self, file: BinaryIO, path: Path, fingerprint: bytes) -> None:
        self._file, self._path, self._fingerprint = file, path, fingerprint

    def resume(
        self, lines: Iterator[Line], note: Callable[[Line, ErrorDetail | None], None]
    ) -> Iterator[Line]:
        """The lines that are still to be answered. `note` is told of each of the others, and of its error.

        The file stays as it is unless all of it is this batch's. Then a line that was cut short is removed.
        """
        size, start = self._file.seek(0, os.SEEK_END), self._file.seek(0)
        while start < size:
            if (line := next(lines, None)) is None:
                raise self._foreign("it has more lines than the input")
            opening = f'{{"id":"{self._id(line)}"'.encode()
            if not opening.startswith(written := self._file.read(len(opening))):
                raise self._foreign(
                    f"it does not answer line {line.number:,} with this model and these options"
                )
            written += self._file.readline()
            if not written.endswith(b"\n"):
                self._file.truncate(start)
                return chain([line], lines)
            try:
                note(line, msgspec.json.decode(written, type=_Written).error)
            except (msgspec.DecodeError, UnicodeError):
                raise self._foreign(f"its answer to line {line.number:,} has been changed") from None
            start += len(written)
        return lines

    def add(self, line: Line, answer: Answer) -> None:
        self._file.write(msgspec.json.encode(msgspec.structs.replace(answer, id=self._id(line))) + b"\n")
        self._file.flush()

    def _id(self, line: Line) -> str:
        named = b"%b %d %d %b" % (self._fingerprint, line.number, line.is_plain, line.raw)
        return _ID_PREFIX + hashlib.sha256(named).hexdigest()[:24]

    def _foreign(self, sign: str) -> SettingsError:
        return SettingsError(f"{self._path} is not this batch's output: {sign}. Remove it, or name another")


@contextmanager
def open_output(path: Path, fingerprint: bytes) -> Iterator[Output]:
    """For the job with this `fingerprint`. One batch at a time has the file."""
    if path.exists() and not path.is_file():
        raise SettingsError(f"{path} is not a plain file, which the output must be")
    real = path.resolve()
    lock = real.with_name(f".{real.name}.shohin-lock")
    with path.open("a+b") as file, ExitStack() as stack:
        try:
            stack.enter_context(FileLock(lock, timeout=0))
        except Timeout:
            raise SettingsError(f"another batch is writing {path}") from None
        try:
            yield Output(file, path, fingerprint)
        finally:
            os.fsync(file.fileno())
            with suppress(OSError):  # on Windows it goes as it is released
                lock.unlink()
