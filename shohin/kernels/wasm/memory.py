"""The contents of a WebAssembly memory, built in this process."""

from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from shohin.kernels.cpu.abi import Address
from shohin.kernels.cpu.memory import Arena, address_of
from shohin.kernels.cpu.tiling import CACHE_LINE
from shohin.kernels.weights import Bytes


class LinearMemory(Arena):
    """An arena whose addresses are offsets into one memory."""

    def __init__(self) -> None:
        super().__init__(huge_pages=False)
        self.size = CACHE_LINE  # since 0 stands for something that is missing
        self._taken: list[tuple[Address, Bytes]] = []

    def set_aside(self, size: int) -> Address:
        """Room that starts as zeros, and takes none in this process."""
        start, self.size = self.size, self.size + -(-size // CACHE_LINE) * CACHE_LINE
        return start

    def take(self, size: int) -> Bytes:
        piece = super().take(size)
        self._taken.append((self.set_aside(size), piece))
        return piece

    def address(self, piece: NDArray[Any]) -> Address:
        for start, whole in reversed(self._taken):
            if 0 <= (offset := address_of(piece) - address_of(whole)) < len(whole):
                return start + offset
        raise ValueError("the array is not in this memory")

    def contents(self) -> Iterator[tuple[Address, Bytes]]:
        """All that is not zero."""
        return ((start, piece) for start, piece in self._taken if piece.any())
