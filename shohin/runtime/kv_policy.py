"""From the pressure on a KV cache to the lowest precision that it may use."""

import math
from enum import StrEnum
from typing import Self

from shohin.errors import SettingsError


class KvCacheLevel(StrEnum):
    """A precision of KV pages."""

    FP16 = "fp16"
    Q8 = "q8"
    Q4 = "q4"

    @property
    def ordinal(self) -> int:
        """0, 1 or 2: the higher, the more compressed."""
        return LEVELS.index(self)

    @property
    def memory_factor(self) -> float:
        """The nominal size beside FP16, leaving out scales and offsets."""
        return 0.5**self.ordinal


LEVELS = tuple(KvCacheLevel)  # by ordinal, which is also the number of the kernels' KvPrecision


class KvCachePolicy:
    """Smooths samples of pressure, and picks a level between `min_level` and `max_level`.

    A level is entered once the average reaches its threshold, and left once it is `hysteresis` below it.
    `alpha` is the weight of each new sample. An upgrade is a change to more compression.
    """

    def __init__(
        self,
        *,
        q8_threshold: float = 0.80,
        q4_threshold: float = 0.95,
        hysteresis: float = 0.05,
        alpha: float = 0.20,
        min_level: KvCacheLevel = KvCacheLevel.FP16,
        max_level: KvCacheLevel = KvCacheLevel.Q4,
    ) -> None:
        shares = {
            "q8_threshold": q8_threshold,
            "q4_threshold": q4_threshold,
            "hysteresis": hysteresis,
            "alpha": alpha,
        }
        for name, share in shares.items():
            if not 0 <= share <= 1:
                raise SettingsError(f"{name}: {share} is not between 0 and 1")
        if q4_threshold < q8_threshold:
            raise SettingsError(f"q4_threshold: {q4_threshold} is below q8_threshold, {q8_threshold}")
        self._least, self._most = KvCacheLevel(min_level).ordinal, KvCacheLevel(max_level).ordinal
        if self._most < self._least:
            raise SettingsError(f"min_level: {min_level} is more compressed than max_level, {max_level}")
        self._thresholds = 0.0, q8_threshold, q4_threshold
        self._hysteresis = hysteresis
        self._alpha = alpha
        self.reset()

    @classmethod
    def aggressive(cls) -> Self:
        """Q8 from the start, and Q4 from a pressure of 0.8."""
        return cls(q8_threshold=0.5, q4_threshold=0.8, alpha=0.3, min_level=KvCacheLevel.Q8)

    @classmethod
    def fixed(cls, level: KvCacheLevel) -> Self:
        """Tracks the pressure, and never leaves `level`."""
        return cls(min_level=level, max_level=level)

    def reset(self) -> None:
        self.level = LEVELS[self._least]
        self.pressure_ewma = 0.0
        self.samples = self.upgrades = self.downgrades = 0

    def observe(self, pressure: float) -> KvCacheLevel:
        """Take a sample, which is clamped to between 0 and 1, and return the level."""
        if math.isnan(pressure):
            raise ValueError("the pressure is not a number")
        weight = self._alpha if self.samples else 1.0
        self.pressure_ewma += weight * (min(max(pressure, 0.0), 1.0) - self.pressure_ewma)
        self.samples += 1

        old = self.level.ordinal
        new = sum(self.pressure_ewma >= threshold for threshold in self._thresholds[1:])
        if new < old and self.pressure_ewma >= self._thresholds[old] - self._hysteresis:
            new = old
        new = min(max(new, self._least), self._most)
        self.upgrades += new > old
        self.downgrades += new < old
        self.level = LEVELS[new]
        return self.level


def policy_for(kv_precision: str) -> KvCachePolicy:
    """The policy that an engine's setting names."""
    if kv_precision == "auto":
        return KvCachePolicy()
    return KvCachePolicy.fixed(KvCacheLevel.FP16 if kv_precision == "f16" else KvCacheLevel(kv_precision))
