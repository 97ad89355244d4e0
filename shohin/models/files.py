"""Reading model files. Whatever goes wrong becomes a ModelError that names the file."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from io import BufferedReader
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from shohin.errors import ModelError
from shohin.kernels.weights import Bytes

T = TypeVar("T")

MAX_HEADER_BYTES = 128 << 20  # of a file's metadata, or of a whole JSON or template file
_GIT_LFS_POINTER = b"version https://git-lfs"
_header_streams = ContextVar[Mapping[Path, Callable[[], BufferedReader]]]("header_streams")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name `path` in any failure to read or make sense of it."""
    try:
        yield
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror or error}") from error
    except (ModelError, msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise ModelError(f"{path}: {error}") from error


class WeightsAbsentError(Exception):
    """A reader has accepted all that headers can tell it, and wants weights that are not here."""


@contextmanager
def reading_headers_from(streams: Mapping[Path, Callable[[], BufferedReader]]) -> Iterator[None]:
    """Within the block, these paths stand for files that are elsewhere, of which only headers are read."""
    token = _header_streams.set(streams)
    try:
        yield
    finally:
        _header_streams.reset(token)


class DataFile:
    """A file of weights, open for as long as a tensor refers to it.

    It is read rather than mapped: mapped pages would count as resident beside a back end's own copy,
    and touching one after the file had shrunk would kill the process.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._open_header = _header_streams.get({}).get(path)
        self.stream = self._open_header() if self._open_header else path.open("rb")
        weakref.finalize(self, self.stream.close)
        self.size = self.stream.seek(0, os.SEEK_END)
        self.stream.seek(0)
        self._lock = threading.Lock()
        if self.stream.peek().startswith(_GIT_LFS_POINTER):
            raise ModelError("this is a Git LFS pointer, not the weights; run `git lfs pull`")

    def require(self, end: int) -> None:
        if end > self.size:
            raise ModelError(f"truncated: {end - self.size:,} of its {end:,} bytes are missing")

    def read_rows(self, offset: int, row_bytes: int, start: int, stop: int) -> Bytes:
        if self._open_header:
            raise WeightsAbsentError
        rows = np.empty((stop - start, row_bytes), np.uint8)
        with reading(self.path), self._lock:
            self.stream.seek(offset + start * row_bytes)
            if self.stream.readinto(rows.data) < rows.nbytes:
                raise ModelError("truncated since it was opened")
        return rows


def folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def names_under(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def read_text(path: Path) -> str:
    with reading(path), path.open(encoding="utf-8-sig") as file:
        if os.fstat(file.fileno()).st_size > MAX_HEADER_BYTES:
            raise ModelError(f"larger than {MAX_HEADER_BYTES >> 20} MB")
        return file.read()


def read_json(path: Path, shape: type[T]) -> T:
    text = read_text(path)
    with reading(path):
        return msgspec.json.decode(text, type=shape, strict=False)


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """In Hugging Face's files, null asks for the default."""
    return {key: value for key, value in fields.items() if value is not None}
