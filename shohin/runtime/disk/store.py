"""One model's pages in a folder, and what their files are called.

A page's key is the hash of the key before it and of its own tokens. The first comes from the salt and from
the model's `identity`. A page has parts, one to a file: its keys and values, and then each block of any
checkpoint at its end.
"""

import hashlib
import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from shohin.kernels.kv import PAGE_TOKENS, KvShape
from shohin.kernels.weights import Bytes
from shohin.runtime.disk.folder import VERSION, Folder
from shohin.runtime.gallery import ID_BITS

Value = TypeVar("Value")

_BATCH_BYTES = 32 << 20
_TOKENS = struct.Struct(f"<{PAGE_TOKENS}I")


class Helper(Protocol):
    """A thread that does jobs in order, and wakes the scheduler after each."""

    def __call__(self, job: Callable[[], Value]) -> Future[Value]: ...


@dataclass(frozen=True)
class Store:
    folder: Folder
    shape: KvShape
    identity: bytes  # of all that decides a page's bits, but for its tokens
    arithmetic: str  # the executor's, when that was taken

    @property
    def batch_pages(self) -> int:
        """The most that a step copies in each direction."""
        return max(1, _BATCH_BYTES // self.shape.page_bytes)

    def root(self, salt: object) -> bytes:
        assert isinstance(salt, str)
        return hashlib.sha256(
            b"pages %d " % VERSION + self.identity + salt.encode(errors="surrogatepass")
        ).digest()

    def has(self, key: bytes, parts: range) -> bool:
        return all(self.folder.has(part_name(key, part), self.shape.page_bytes) for part in parts)

    def read(self, names: Sequence[bytes]) -> Bytes:
        """A row for each, up to the first that is not whole."""
        rows = np.empty((len(names), self.shape.page_bytes), np.uint8)
        for index, name in enumerate(names):
            if not self.folder.read(name, rows[index].data):
                return rows[:index]
        return rows


def page_key(before: bytes, tokens: Sequence[int], index: int) -> bytes:
    own = tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS]
    is_stamped = max(own) >> ID_BITS
    return hashlib.sha256(before + (repr(list(own)).encode() if is_stamped else _TOKENS.pack(*own))).digest()


def page_keys(root: bytes, tokens: Sequence[int]) -> Iterator[bytes]:
    key = root
    for index in range(len(tokens) // PAGE_TOKENS):
        yield (key := page_key(key, tokens, index))


def part_name(key: bytes, part: int) -> bytes:
    return hashlib.sha256(key + part.to_bytes(4, "little")).digest()
