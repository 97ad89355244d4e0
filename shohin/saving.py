"""Saving a file whole or not at all, and over another only on purpose."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4


@contextmanager
def partial_path(folder: Path) -> Iterator[Path]:
    """A hidden name for a file that is being written. Whatever has that name at the end is removed."""
    partial = folder / f".shohin-{uuid4().hex}.partial"
    try:
        yield partial
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def durable_file(path: Path) -> Iterator[BinaryIO]:
    """A new file, which is on the disk once the block ends."""
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def check_replaceable(path: Path) -> None:
    """Renaming would replace even a read-only file, which its owner meant to keep."""
    if path.exists() and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def claim(path: Path, partial: Path) -> bool:
    """Give the partial file this name, unless anyone has it, even another process a moment ago."""
    try:
        try:
            path.hardlink_to(partial)
        except OSError:  # FAT and some network drives have no links
            path.touch(exist_ok=False)
            partial.replace(path)
    except FileExistsError:
        return False
    return True
