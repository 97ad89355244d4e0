"""Rotary position frequencies, and the ways in which models stretch them to longer contexts."""

import math
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from shohin.errors import ModelError
from shohin.kernels.layers import Rope
from shohin.kernels.weights import Floats

# Far wider than any model needs, yet narrow enough that nothing below overflows.
Positive = Annotated[float, msgspec.Meta(gt=1e-9, lt=1 << 31)]
Moderate = Annotated[float, msgspec.Meta(gt=-1e9, lt=1e9)]


class RopeConfig(msgspec.Struct, frozen=True):
    """The fields are those of `rope_parameters` in Hugging Face's config.json."""

    original_max_position_embeddings: Positive
    rope_type: str = "default"
    rope_theta: Annotated[float, msgspec.Meta(gt=1, lt=1e30)] = 10000.0
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: Positive | None = None
    mscale: Moderate = 0.0
    mscale_all_dim: Moderate = 0.0
    truncate: bool = True
    # How many pairs turn by each of a picture's positions: time, row and column. In text those are equal.
    mrope_section: tuple[Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)], ...] = ()

    def build(self, head_size: int, divisors: Floats | None = None) -> Rope:
        frequencies = self.rope_theta ** (-np.arange(0, head_size, 2) / head_size)
        slowed = self._share_slowed(frequencies)
        frequencies *= 1 - slowed + slowed / self.factor
        if divisors is not None:
            if not (divisors > 0).all():
                raise ModelError("rope_freqs.weight holds a value that is not positive")
            frequencies /= divisors
        return Rope(frequencies, self._magnitude())

    def _share_slowed(self, frequencies: NDArray[np.float64]) -> NDArray[np.float64] | float:
        """For each frequency: 0 to keep it, 1 to divide it by `factor`, or a blend."""
        context = self.original_max_position_embeddings
        match self.rope_type:
            case "default":
                return 0.0
            case "linear":
                return 1.0
            case "llama3":
                turns = context * frequencies / math.tau
                return 1 - _ramp(turns, self.low_freq_factor, self.high_freq_factor)
            case "yarn":
                pairs = len(frequencies)
                low, high = (
                    pairs * math.log(context / (turns * math.tau), self.rope_theta)
                    for turns in (self.beta_fast, self.beta_slow)
                )
                if self.truncate:
                    low, high = math.floor(low), math.ceil(high)
                return _ramp(np.arange(pairs, dtype=np.float64), max(low, 0), min(high, 2 * pairs - 1))
        raise ModelError(f"rope scaling {self.rope_type!r} is not supported; linear, llama3 and yarn are")

    def _magnitude(self) -> float:
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale > 0 and self.mscale_all_dim > 0:
            return (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return 1 + growth


def even_sections(rope_size: int) -> tuple[int, ...]:
    """The sections in which the pairs take a picture's three positions in turn, as Qwen3.5's do."""
    return tuple(len(range(first, rope_size // 2, 3)) for first in range(3))


def _ramp(values: NDArray[np.float64], low: float, high: float) -> NDArray[np.float64]:
    return np.clip((values - low) / max(high - low, 1e-3), 0, 1)
