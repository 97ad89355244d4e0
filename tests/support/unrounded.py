"""A reference for back ends whose 16-bit pages are more exact than halves, and so round otherwise."""

import numpy as np

from shohin.kernels.kv import PAGE_TOKENS
from shohin.kernels.reference.pool import Pool


class UnroundedPool(Pool):
    """It reads F16 pages as the floats that were written. They are still compressed from halves."""

    def __init__(self, shape, size):
        super().__init__(shape, size)
        self._floats = {}

    def write(self, page, layer, slot, key, value):
        super().write(page, layer, slot, key, value)
        empty = np.zeros((2, len(key), PAGE_TOKENS, key.shape[1]), np.float32)
        self._floats.setdefault((page, layer), empty)[:, :, slot] = key, value

    def read(self, page, layer):
        floats = self._floats.get((page, layer))
        return super().read(page, layer) if floats is None else floats

    def move(self, source, destination):
        floats, self._floats = self._floats, {}
        super().move(source, destination)
        self._floats = {key: each for key, each in floats.items() if key[0] != destination}
