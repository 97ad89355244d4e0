"""A folder of named bytes, which any number of threads and processes share under one size limit.

A file holds `_MAGIC`, the SHA-256 of its name and its bytes together, and then those bytes. So nothing
needs to be synced: whatever a crash leaves fails that check. A file's date is that of its last use.
"""

import errno
import hashlib
import os
import re
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shohin.errors import SettingsError
from shohin.runtime.logs import get_log

if sys.platform != "win32":
    import fcntl

VERSION = 1
NOTE_BYTES = 32  # a file with just so many frees next to nothing, so it counts as a month newer than it is

_MAGIC = b"shohinkv" + VERSION.to_bytes(8, "little")
_HEADER_BYTES = len(_MAGIC) + hashlib.sha256().digest_size
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.shohin-kv")
_LEDGER = "ledger.shohin-kv"  # every writer's lock; it counts the files' bytes, and errs only upwards
_PARTIAL = "partial.shohin-kv"
_LOCK_SECONDS = 5.0  # its holder may have been stopped
_MONTH_NS = 30 * 86400 * 10**9
_SLACK = 0.1  # of the limit, which an eviction frees beyond its need, since it lists every file
_LEFT_FREE_SHARE, _LEFT_FREE_BYTES = 0.02, 1 << 30  # of the disk, whichever is less

_log = get_log("shohin.disk")


class Folder:
    """Once it is made, no method raises for a fault of the disk: that is a miss, or a write left undone."""

    def __init__(self, parent: Path, limit: int) -> None:
        if sys.platform == "win32":
            raise SettingsError("kv_disk: it is not available on Windows")
        self.path = parent / f"shohin-kv-{os.geteuid()}"
        self._limit = limit
        self._complaints: set[str] = set()

    def prepare(self) -> None:
        """Make the folder, for this user alone. Raises OSError."""
        for folder in self.path.parent, self.path:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        status = self.path.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise FileExistsError(errno.EEXIST, "it is a link, or another user's", str(self.path))
        if status.st_mode & 0o077:
            self.path.chmod(status.st_mode & 0o700)

    def has(self, name: bytes, size: int) -> bool:
        try:
            return self._path_of(name).lstat().st_size == _HEADER_BYTES + size
        except OSError:
            return False

    def read(self, name: bytes, into: memoryview) -> bool:
        """Whether the file was there and whole. One that is damaged is removed."""
        path = self._path_of(name)
        try:
            with open(path, "rb", opener=_open_plainly) as file:
                if os.fstat(file.fileno()).st_uid != os.geteuid():
                    return False
                header, size = file.read(_HEADER_BYTES), file.readinto(into)
                if size == len(into) and not file.read(1) and header == _header(name, into):
                    return True
            self._complain("a damaged file was passed over")
            path.unlink()
        except OSError:
            pass
        return False

    def touch(self, name: bytes, used: int) -> bool:
        """Date the file `used` nanoseconds after the epoch, unless it is newer. False if it is not there."""
        path = self._path_of(name)
        try:
            status = path.lstat()
        except OSError:
            return False
        if _last_use(status) < used:
            with suppress(OSError):
                os.utime(path, ns=(used, used), follow_symlinks=False)
        return True

    def write(self, name: bytes, data: memoryview, used: int) -> bool:
        """Whether it was written. Only files that were used before it can be evicted for it."""
        path, partial, header = self._path_of(name), self.path / _PARTIAL, _header(name, data)
        try:
            with self._locked() as ledger:
                with suppress(FileNotFoundError):
                    used = max(used, _last_use(path.lstat()))
                if not self._reserve(ledger, len(header) + len(data), used):
                    self._complain("there is no room, within the limit or on the disk")
                    return False
                try:
                    with open(partial, "xb", opener=_open_plainly) as file:
                        file.writelines((header, data))
                    os.utime(partial, ns=(used, used))
                    partial.replace(path)
                finally:
                    partial.unlink(missing_ok=True)
        except OSError as error:
            self._complain(error.strerror or str(error))
            return False
        return True

    def trim(self) -> None:
        """Count the files afresh, and evict any that are over the limit."""
        with suppress(OSError), self._locked() as ledger:
            os.ftruncate(ledger, 0)
            self._reserve(ledger, 0, time.time_ns())

    def _path_of(self, name: bytes) -> Path:
        return self.path / f"{name.hex()}.shohin-kv"

    @contextmanager
    def _locked(self) -> Iterator[int]:
        self.prepare()  # it may have been deleted since
        ledger = _open_plainly(self.path / _LEDGER, os.O_RDWR | os.O_CREAT)
        try:
            _lock(ledger)
            (self.path / _PARTIAL).unlink(missing_ok=True)  # its writer was killed
            yield ledger
        finally:
            fcntl.flock(ledger, fcntl.LOCK_UN)  # closing would not do, if the process has forked
            os.close(ledger)

    def _reserve(self, ledger: int, size: int, used: int) -> bool:
        count = os.pread(ledger, 20, 0)
        total = int(count) if len(count) == 20 and count.isdigit() else None
        if total is None or total + size > self._most_beside(total):
            total = self._evict(size, used)
        fits = total + size <= self._most_beside(total)
        os.pwrite(ledger, b"%020d" % (total + size * fits), 0)
        return fits

    def _most_beside(self, total: int) -> int:
        """The limit, or less if the disk is nearly full while the files take `total` bytes of it."""
        disk = os.statvfs(self.path)
        left_free = min(int(_LEFT_FREE_SHARE * disk.f_blocks * disk.f_frsize), _LEFT_FREE_BYTES)
        return min(self._limit, total + disk.f_bavail * disk.f_frsize - left_free)

    def _evict(self, size: int, used: int) -> int:
        """Make room for `size` bytes, from files that were used before `used`. Return what the rest take."""
        files = sorted(self._own_files())
        total = sum(length for _, length, _ in files)
        if total + size > (most := self._most_beside(total)):
            for last_use, length, path in files:
                if last_use >= used or total + size <= (1 - _SLACK) * most:
                    break
                Path(path).unlink(missing_ok=True)
                total -= length
        return total

    def _own_files(self) -> Iterator[tuple[int, int, str]]:
        with os.scandir(self.path) as entries:
            for entry in entries:
                if _OWN_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        status = entry.stat()
                        is_note = status.st_size == _HEADER_BYTES + NOTE_BYTES
                        yield _last_use(status) + _MONTH_NS * is_note, status.st_size, entry.path

    def _complain(self, problem: str) -> None:
        if problem not in self._complaints:
            self._complaints.add(problem)
            _log.warning("trouble with the KV cache on disk", folder=str(self.path), problem=problem)


def _header(name: bytes, data: memoryview) -> bytes:
    digest = hashlib.sha256(name)
    digest.update(data)
    return _MAGIC + digest.digest()


def _open_plainly(path: str | Path, flags: int) -> int:
    """It follows no link, and does not wait for a pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _last_use(status: os.stat_result) -> int:
    """A date in the future, from a clock that was wrong, must not keep a file for ever."""
    return status.st_mtime_ns if status.st_mtime_ns <= time.time_ns() else 0


def _lock(ledger: int) -> None:
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            return fcntl.flock(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise TimeoutError("another process keeps it locked") from None
            time.sleep(0.002)
