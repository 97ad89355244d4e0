"""Sampling as `Sampler` defines it, for all of a step's draws at once."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from shohin.kernels.batch import Draw, Sampler, mask_words
from shohin.kernels.mlx.device import MlxDevice, unpack, upload

_COLDEST, _HOTTEST = 1e-30, 1e30  # well within float32


class Sampling:
    def __init__(self, device: MlxDevice, vocab_size: int) -> None:
        self._ids = upload(np.arange(vocab_size, dtype=np.uint32)[None])
        self._noise = device.fuse(_gumbel_noise)

    def choose(self, logits: mx.array, draws: Sequence[Draw], positions: Sequence[int]) -> mx.array:
        """The token that will stand at each of `positions`."""
        scores = _masked(_adjusted(logits, draws), draws)
        samplers = [draw.sampler for draw in draws]
        if not any(sampler.temperature for sampler in samplers):
            return mx.argmax(scores, axis=1)

        scores = scores.astype(mx.float32)
        temperatures = _column([min(max(each.temperature or 1, _COLDEST), _HOTTEST) for each in samplers])
        scaled = (scores - scores.max(axis=1, keepdims=True)) / temperatures
        keys = np.array([each.noise_key(at) for each, at in zip(samplers, positions, strict=True)], "<u8")
        low, high = keys.view("<u4").reshape(-1, 2, 1).swapaxes(0, 1)
        noise = self._noise(self._ids, upload(low), upload(high))
        noisy = scaled + noise * _column([each.temperature > 0 for each in samplers])
        return mx.argmax(mx.where(scaled >= _lowest_kept(scaled, samplers), noisy, -math.inf), axis=1)


def _adjusted(logits: mx.array, draws: Sequence[Draw]) -> mx.array:
    listed = [
        (each.tokens + row * logits.shape[1], each.divisors, each.shifts)
        for row, draw in enumerate(draws)
        if (each := draw.adjustments) is not None and len(each.tokens)
    ]
    if not listed:
        return logits
    places, divisors, shifts = (upload(np.concatenate(part)) for part in zip(*listed, strict=True))
    scores = logits.astype(mx.float32).reshape(-1)
    old = scores[places]
    scores[places] = mx.where(old > 0, old / divisors, old * divisors) + shifts
    return scores.reshape(logits.shape)


def _masked(scores: mx.array, draws: Sequence[Draw]) -> mx.array:
    if all(draw.mask is None for draw in draws):
        return scores
    everything = np.full(mask_words(scores.shape[1]), 0xFFFFFFFF, np.uint32)
    masks = upload(np.stack([everything if draw.mask is None else draw.mask for draw in draws]))
    return mx.where(unpack(masks, 1)[:, : scores.shape[1]], scores, -math.inf)


def _lowest_kept(scaled: mx.array, samplers: Sequence[Sampler]) -> mx.array:
    size = scaled.shape[1]
    lowest = _column([math.log(each.min_p) if each.min_p > 0 else -math.inf for each in samplers])
    kept = [min(each.top_k or size, size) for each in samplers]
    if min(kept) == size and all(each.top_p >= 1 for each in samplers):
        return lowest
    rising = mx.sort(scaled, axis=1)
    last_of_k = mx.take_along_axis(rising, upload(size - np.array(kept, np.int32)[:, None]), axis=1)
    # Summed from the least likely token up, float32 loses none of the tail.
    tail = mx.cumsum(mx.where(rising >= last_of_k, mx.exp(rising), 0), axis=1)
    dropped = (tail <= tail[:, -1:] * _column([1 - each.top_p for each in samplers])).sum(1, keepdims=True)
    last_of_p = mx.take_along_axis(rising, mx.minimum(dropped, size - 1), axis=1)
    return mx.maximum(lowest, mx.maximum(last_of_k, last_of_p))


def _gumbel_noise(ids: mx.array, low: mx.array, high: mx.array) -> mx.array:
    bits = _mix32(_mix32(ids ^ low) + high)
    return -mx.log(-mx.log(((bits >> 9).astype(mx.float32) + 0.5) / 2**23))


def _mix32(x: mx.array) -> mx.array:
    x = (x ^ x >> 16) * mx.array(0x85EBCA6B, mx.uint32)
    x = (x ^ x >> 13) * mx.array(0xC2B2AE35, mx.uint32)
    return x ^ x >> 16


def _column(numbers: Sequence[float]) -> mx.array:
    return upload(np.array(numbers, np.float32)[:, None])
