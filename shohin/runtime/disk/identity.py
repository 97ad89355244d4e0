"""A digest of all that decides the bits of a model's pages: its weights, its network and the arithmetic.

It takes in every byte of the weights' files, every field of every layer, and all the source that lies between
those files and a page. So a new kernel or a new field needs no change here.
"""

import hashlib
import os
import time
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path

import numpy as np

from shohin import kernels, models
from shohin.kernels.backend import Progress
from shohin.kernels.weights import Weight
from shohin.models import Model
from shohin.models.files import DataFile
from shohin.runtime.disk.folder import NOTE_BYTES, Folder
from shohin.runtime.logs import log_notice

_IMPORTED = time.time_ns()
_SETTLED_NS = 5 * 10**9  # within a tick of a file's clock, a second change would leave its dates as they are
_READ_BYTES = 8 << 20


def model_digest(model: Model, folder: Folder, progress: Progress) -> bytes:
    """Each file is read once. After that, `folder` has its digest for as long as it stays untouched."""
    tensors, parts = model.tensors, (model.checkpoint.config, model.network)
    outline = _digest_of((*parts, model.vision.tower.config) if model.vision else parts)
    files = dict.fromkeys(file for tensor in tensors for file in tensor.files)
    digests = [_file_digest(file, outline, folder, progress) for file in files]
    in_no_file = (tensor.weight for tensor in tensors if not tensor.files)
    digests += [_digest_of(piece) for weight in in_no_file for piece in weight.pieces()]
    return _digest_of((outline, digests))


def arithmetic_digest(arithmetic: str) -> bytes:
    return _digest_of((arithmetic, np.__version__, _source_digest()))


def _file_digest(file: DataFile, outline: bytes, folder: Folder, progress: Progress) -> bytes:
    """Any write changes a file's ctime, which no call sets back. Where it is fixed, `outline` helps."""
    now, status = time.time_ns(), os.fstat(file.stream.fileno())
    signs = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    name, known = _digest_of(("weights", signs, outline)), bytearray(NOTE_BYTES)
    if folder.read(name, memoryview(known)):
        folder.touch(name, now)
        return bytes(known)
    digest = hashlib.sha256()
    for start in range(0, status.st_size, _READ_BYTES):
        stop = min(start + _READ_BYTES, status.st_size)
        digest.update(file.read_rows(0, 1, start, stop).data)
        progress("Hashing the weights, once for this file", stop, status.st_size)
    if status.st_ctime_ns < now - _SETTLED_NS:
        folder.write(name, memoryview(digest.digest()), now)
    return digest.digest()


@cache
def _source_digest() -> bytes:
    """If Shohin was upgraded under this process, its files are not what runs, so they must match nothing."""
    roots = [Path(package.__file__ or "").parent for package in (kernels, models)]
    paths = [path for root in roots for path in sorted(root.rglob("*")) if "__pycache__" not in path.parts]
    sources = [path for path in paths if path.is_file()]
    contents = [(path.name, path.read_bytes()) for path in sources]
    if any(_IMPORTED < path.stat().st_ctime_ns <= time.time_ns() for path in sources):
        log_notice("Shohin's files have changed since it started, so its KV cache will not outlive it.")
        return os.urandom(32)
    return _digest_of(contents)


def _digest_of(value: object) -> bytes:
    digest = hashlib.sha256()
    for piece in _pieces(value):
        digest.update(len(piece).to_bytes(8, "little") + piece)
    return digest.digest()


def _pieces(value: object) -> Iterator[bytes]:
    yield type(value).__name__.encode()
    if isinstance(value, Weight):  # two rows show how its file was decoded
        ends = value.read(0, 1), value.read(value.rows - 1, value.rows)
        yield from _pieces((value.layout, value.rows, value.columns, value.rotation, ends))
    elif isinstance(value, np.ndarray):
        yield from (f"{value.dtype.name} {value.shape}".encode(), value.tobytes())
    elif is_dataclass(value):
        yield from _pieces([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, tuple | list):
        yield b"%d" % len(value)
        for item in value:
            yield from _pieces(item)
    else:
        yield value if isinstance(value, bytes) else repr(value).encode()
