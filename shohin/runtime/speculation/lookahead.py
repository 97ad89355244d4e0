"""A draft length that follows how many drafted tokens have lately been accepted."""

import math

import msgspec

from shohin.errors import SettingsError


class AdaptiveLookaheadConfig(msgspec.Struct, frozen=True, kw_only=True):
    initial: int = 5
    min: int = 2
    max: int = 12
    alpha: float = 0.2  # the weight of the newest step
    cooldown: int = 4  # steps that pass between two reviews of the length

    def __post_init__(self) -> None:
        if not 1 <= self.min <= self.initial <= self.max:
            raise SettingsError(
                f"a lookahead needs 1 <= min <= initial <= max, not {self.min}, {self.initial} and {self.max}"
            )
        if not 0 <= self.alpha <= 1 or self.cooldown < 0:
            raise SettingsError("a lookahead needs an alpha from 0 to 1, and a cooldown of 0 or more")


class AdaptiveLookahead:
    """`k` is one more than the moving average of accepted tokens a step, within the config's bounds."""

    def __init__(self, config: AdaptiveLookaheadConfig | None = None) -> None:
        self.config = config or AdaptiveLookaheadConfig()
        self.reset()

    def reset(self) -> None:
        self.k = self.config.initial
        self.mean_accepted = 0.0
        self.observations = 0
        self.updates = 0  # times that `k` has changed

    def observe_step(self, proposed: int, accepted: int) -> int:
        """Note one step's draft, and return `k`."""
        if proposed < 0 or accepted < 0:
            raise ValueError("a count of tokens cannot be negative")
        config = self.config
        weight = config.alpha if self.observations else 1
        self.mean_accepted += weight * (min(accepted, proposed) - self.mean_accepted)
        self.observations += 1
        if self.observations % (config.cooldown + 1) == 0:
            k = max(config.min, min(math.floor(self.mean_accepted + 1.5), config.max))
            self.updates += k != self.k
            self.k = k
        return self.k
