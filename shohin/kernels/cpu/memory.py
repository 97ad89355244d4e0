"""Memory for kernels: zeroed, aligned, in huge pages if asked, and resident only once used."""

import contextlib
import mmap
import sys
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shohin.errors import BackendError
from shohin.kernels.cpu.abi import Address, Rows
from shohin.kernels.cpu.tiling import CACHE_LINE, row_stride
from shohin.kernels.weights import Bytes

_CHUNK_BYTES = 256 << 20
_IDLE_BYTES = 256 << 20


def reserve(size: int, *, huge_pages: bool) -> Bytes:
    """The memory returns to the system when the last view of it is gone."""
    try:
        if sys.platform == "win32":
            region = mmap.mmap(-1, size)
        else:
            region = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise BackendError(f"cannot reserve {size / 2**20:,.0f} MiB of memory: {error}") from None
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(region, np.uint8)


def address_of(array: NDArray[Any]) -> Address:
    return array.ctypes.data


class Arena:
    """Hands out consecutive pieces, which all live as long as it does."""

    def __init__(self, *, huge_pages: bool) -> None:
        self._huge_pages = huge_pages
        self._chunks: list[Bytes] = []
        self._free: Bytes = np.empty(0, np.uint8)

    def take(self, size: int) -> Bytes:
        padded = -(-size // CACHE_LINE) * CACHE_LINE
        if padded > len(self._free):
            self._free = reserve(max(padded, _CHUNK_BYTES), huge_pages=self._huge_pages)
            self._chunks.append(self._free)
        piece, self._free = self._free[:size], self._free[padded:]
        return piece

    def address(self, piece: NDArray[Any]) -> Address:
        """Where the kernels find something that was taken here."""
        return address_of(piece)

    def rows(self, count: int, size: int) -> Rows:
        stride = row_stride(size)
        return Rows(self.address(self.take(count * stride)), stride)

    def keep(self, content: bytes) -> Address:
        piece = self.take(len(content))
        piece[:] = np.frombuffer(content, np.uint8)
        return self.address(piece)


class Pool:
    """Lends memory and reuses it, since fresh pages cost a fault each. What it lends may hold anything."""

    def __init__(self) -> None:
        self._idle: list[Bytes] = []  # the longest idle first

    def lend(self, size: int) -> Bytes:
        """The memory comes back when the array itself is gone, whatever views of it remain."""
        fits = [index for index, block in enumerate(self._idle) if len(block) == size]
        if fits:
            block = self._idle.pop(fits[-1])
        else:
            self.trim(_IDLE_BYTES)
            block = reserve(size, huge_pages=True)
        loan = block[:]
        weakref.finalize(loan, self._idle.append, block)
        return loan

    def trim(self, keep: int = 0) -> None:
        """Give idle memory back to the system."""
        excess = sum(map(len, self._idle)) - keep
        while excess > 0:
            excess -= len(self._idle.pop(0))
