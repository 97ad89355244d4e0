"""Sampling as `Sampler` defines it."""

import numpy as np
from numpy.typing import NDArray

from shohin.kernels.batch import NO_TOKEN, Draw, Sampler
from shohin.kernels.weights import Floats


def sample(logits: Floats, draw: Draw, position: int) -> int:
    """Choose the token that will stand at `position`."""
    if not np.isfinite(logits).all():
        return NO_TOKEN
    scores = _adjust(logits, draw)
    sampler = draw.sampler
    if sampler.temperature == 0:
        return int(scores.argmax())
    scaled = (scores.astype(np.float64) - scores.max()) / sampler.temperature
    noisy = scaled + gumbel_noise(sampler.noise_key(position), len(logits))
    return int(np.where(scaled >= _lowest_kept(scaled, sampler), noisy, -np.inf).argmax())


def gumbel_noise(key: int, vocab_size: int) -> NDArray[np.float64]:
    """Noise for each token id. The hash uses 32-bit steps alone, which every device does quickly."""
    ids = np.arange(vocab_size, dtype=np.uint32)
    bits = _mix32(_mix32(ids ^ np.uint32(key & 0xFFFFFFFF)) + np.uint32(key >> 32))
    uniform = ((bits >> 9) + 0.5) / 2**23  # exact in float32, and never 0 or 1
    noise: NDArray[np.float64] = -np.log(-np.log(uniform))
    return noise


def _mix32(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's finaliser."""
    x = (x ^ x >> np.uint32(16)) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> np.uint32(13)) * np.uint32(0xC2B2AE35)
    return x ^ x >> np.uint32(16)


def _adjust(logits: Floats, draw: Draw) -> Floats:
    scores = logits.copy()
    if (adjustments := draw.adjustments) is not None:
        listed = scores[adjustments.tokens]
        penalised = np.where(listed > 0, listed / adjustments.divisors, listed * adjustments.divisors)
        scores[adjustments.tokens] = penalised + adjustments.shifts
    if draw.mask is not None:
        allowed = np.unpackbits(draw.mask.view(np.uint8), count=len(scores), bitorder="little")
        scores[allowed == 0] = -np.inf
    return scores


def _lowest_kept(scaled: NDArray[np.float64], sampler: Sampler) -> float:
    ranked = np.sort(scaled)[::-1]
    if 0 < sampler.top_k < len(ranked):
        ranked = ranked[ranked >= ranked[sampler.top_k - 1]]
    if sampler.top_p < 1:
        mass = np.cumsum(np.exp(ranked))
        ranked = ranked[: np.searchsorted(mass, sampler.top_p * mass[-1]) + 1]
    return float(max(ranked[-1], np.log(sampler.min_p) if sampler.min_p > 0 else -np.inf))
