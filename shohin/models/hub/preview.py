"""Letting a model's own reader look at it on the hub, before its weights are downloaded."""

import io
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from shohin.errors import ModelError
from shohin.models.files import WeightsAbsentError, reading_headers_from
from shohin.models.hub.remote import HubError, Remote
from shohin.models.selection import is_weights, model_path

Check = Callable[[Path], None]  # reads a GGUF file or a folder, and raises ModelError to refuse it

_FIRST_READ, _LARGEST_READ = 1 << 19, 1 << 22  # a GGUF file's vocabulary takes up to 10 MB


def preview(remote: Remote, commit: str, names: Sequence[str], check: Check) -> None:
    """Run `check` on a folder of the small files and the weights' headers, until it first wants a weight."""
    with tempfile.TemporaryDirectory(prefix="shohin-") as scratch:
        folder, streams = Path(scratch), {}
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if is_weights(name):
                (folder / name).touch()
                read = cache(partial(remote.read, name, commit))  # it may be opened twice
                streams[folder / name] = _opener(read)
            else:  # a link would need a privilege on Windows
                shutil.copyfile(remote.download(name, commit) / name, folder / name)
        try:
            with reading_headers_from(streams), suppress(WeightsAbsentError):
                check(model_path(folder, names))
        except ModelError as error:
            message = str(error).replace(scratch + os.sep, f"{remote.repo}/").replace(scratch, remote.repo)
            raise _hub_error_behind(error) or ModelError(message) from None


def _hub_error_behind(error: BaseException | None) -> HubError | None:
    """Readers name their file in any error, which hides one that is no fault of the file's."""
    while error is not None and not isinstance(error, HubError):
        error = error.__cause__
    return error


def _opener(read: Callable[[int, int], tuple[bytes, int]]) -> Callable[[], io.BufferedReader]:
    return lambda: io.BufferedReader(_Beginning(read))


class _Beginning(io.RawIOBase):
    """A file of which as much is fetched, from its start, as has been read."""

    def __init__(self, read: Callable[[int, int], tuple[bytes, int]]) -> None:
        self._read = read
        self._data, self._size = read(0, _FIRST_READ)
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (
            offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        )
        return self._position

    def readinto(self, buffer: Any) -> int:
        if (fetched := len(self._data)) <= self._position < self._size:
            self._data += self._read(fetched, self._position + min(fetched, _LARGEST_READ))[0]
        data = self._data[self._position : self._position + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
