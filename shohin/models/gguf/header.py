"""The start of a GGUF file: its metadata and its table of tensors."""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shohin.errors import ModelError
from shohin.models.files import MAX_HEADER_BYTES, DataFile

MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32
STRING, ARRAY = 8, 9
NUMBER_TYPES: dict[int, np.dtype[Any]] = {
    kind: np.dtype(code)
    for kind, code in enumerate(
        ["u1", "i1", "<u2", "<i2", "<u4", "<i4", "<f4", "?", "", "", "<u8", "<i8", "<f8"]
    )
    if code
}

_MAX_ENTRIES = 1 << 16  # keys, or tensors
_MAX_STRINGS = 1 << 22  # in all arrays together
_MAX_DIMENSIONS = 4


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # slowest dimension first, the reverse of the file's order
    type_id: int
    offset: int  # from the start of the data


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]  # arrays of numbers are NumPy's, arrays of strings are lists
    entries: list[Entry]  # in order of offset
    alignment: int
    data_start: int


def align(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


def small_arrays_as_lists(metadata: dict[str, Any]) -> dict[str, Any]:
    """For msgspec, which then refuses a large array where a list belongs, without the cost of making one."""
    return {
        key: value.tolist() if isinstance(value, np.ndarray) and value.size <= _MAX_ENTRIES else value
        for key, value in metadata.items()
    }


def read_header(file: DataFile) -> Header:
    if file.stream.read(len(MAGIC)) != MAGIC:
        raise ModelError("not a GGUF file")
    parser = _Parser(file)
    if (version := parser.integer(4)) not in (2, 3):
        raise ModelError(f"GGUF version {version} is not supported; little-endian versions 2 and 3 are")
    tensor_count, key_count = parser.integer(8), parser.integer(8)
    if max(tensor_count, key_count) > _MAX_ENTRIES:
        raise ModelError(f"corrupt: it claims {tensor_count:,} tensors and {key_count:,} keys")
    metadata = {parser.string(): parser.value() for _ in range(key_count)}
    if len(metadata) < key_count:
        raise ModelError("corrupt: a metadata key appears twice")
    entries = sorted((parser.entry() for _ in range(tensor_count)), key=lambda entry: entry.offset)
    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment <= 0 or alignment.bit_count() != 1:
        raise ModelError("corrupt: general.alignment is not a power of two")
    return Header(metadata, entries, alignment, align(file.stream.tell(), alignment))


class _Parser:
    """No count or length from the file is trusted before it is held against the bytes that are left."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._limit = min(file.size, MAX_HEADER_BYTES)
        self._strings_left = _MAX_STRINGS

    def integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def string(self) -> str:
        return self._take(self.integer(8)).decode(errors="replace")

    def value(self) -> Any:
        kind = self.integer(4)
        if kind == ARRAY:
            kind, count = self.integer(4), self.integer(8)
            return self._strings(count) if kind == STRING else self._numbers(kind, count)
        return self.string() if kind == STRING else self._numbers(kind, 1).item()

    def entry(self) -> Entry:
        name, rank = self.string(), self.integer(4)
        if not 0 < rank <= _MAX_DIMENSIONS:
            raise ModelError(f"corrupt: tensor {name[:80]!r} has {rank} dimensions")
        *shape, type_id, offset = struct.unpack(f"<{rank}QIQ", self._take(8 * rank + 12))
        if 0 in shape:
            raise ModelError(f"corrupt: tensor {name[:80]!r} is empty")
        return Entry(name, tuple(reversed(shape)), type_id, offset)

    def _numbers(self, kind: int, count: int) -> np.ndarray[Any, Any]:
        if kind not in NUMBER_TYPES:
            raise ModelError(f"metadata of type {kind} is not supported here")
        return np.frombuffer(self._take(count * NUMBER_TYPES[kind].itemsize), NUMBER_TYPES[kind])

    def _strings(self, count: int) -> list[str]:
        """`string`, unrolled: a vocabulary and its merges are some 300,000 strings."""
        self._strings_left -= count
        if self._strings_left < 0:
            raise ModelError(f"corrupt: it claims an array of {count:,} strings")
        read, from_bytes = self._file.stream.read, int.from_bytes
        left, strings = self._limit - self._file.stream.tell(), []
        for _ in range(count):
            length = from_bytes(read(8), "little")
            left -= 8 + length
            if left < 0:
                raise self._overrun(self._limit - left)
            strings.append(read(length).decode("utf-8", "replace"))
        return strings

    def _take(self, size: int) -> bytes:
        end = self._file.stream.tell() + size
        if end > self._limit or len(data := self._file.stream.read(size)) < size:
            raise self._overrun(end)
        return data

    def _overrun(self, end: int) -> ModelError:
        if end > MAX_HEADER_BYTES:
            return ModelError(f"corrupt: its header runs past {MAX_HEADER_BYTES >> 20} MB")
        return ModelError(f"truncated: it ends inside its header, after {self._file.size:,} bytes")
