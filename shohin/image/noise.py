"""The noise that MLX draws from `mx.random.key(seed)`, so that a seed means what it does in other ports."""

from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from shohin.kernels.weights import Floats

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


def starting_latents(seed: int, height: int, width: int, channels: int) -> Floats:
    """(height, width, channels), though the numbers are drawn a channel at a time."""
    return (
        standard_normal(seed, channels * height * width).reshape(channels, height, width).transpose(1, 2, 0)
    )


def standard_normal(seed: int, count: int) -> Floats:
    """MLX takes an approximate quantile of the same uniform numbers, so the last bits may differ."""
    unit = np.minimum(threefry(seed, count).astype(np.float32) / np.float32(2**32), _BELOW_ONE)
    signed = 2 * unit - _BELOW_ONE
    shares = (signed.astype(np.float64) + 1) / 2
    return np.fromiter(map(NormalDist().inv_cdf, shares), np.float32, count)


def threefry(seed: int, count: int) -> NDArray[np.uint32]:
    """An even number of words from Threefry-2x32 with 20 rounds. Word i is paired with i + count / 2."""
    high, low = divmod(seed, 2**32)
    keys = np.array([high, low, high ^ low ^ _PARITY], np.uint32)
    words = np.arange(count, dtype=np.uint32)
    first, second = words.reshape(2, -1)
    first += keys[0]
    second += keys[1]
    for injection in range(1, 6):
        for bits in _ROTATIONS[(injection - 1) % 2]:
            first += second
            second[:] = (second << bits | second >> 32 - bits) ^ first
        first += keys[injection % 3]
        second += keys[(injection + 1) % 3]
        second += injection
    return words
