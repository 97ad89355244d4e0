"""How much noise is left before each step."""

import numpy as np
from numpy.typing import NDArray


def noise_levels(steps: int, tokens: int) -> NDArray[np.float64]:
    """From 1 down to 0, lingering near 1 for longer the larger the picture is."""
    even = np.linspace(1, 0, steps + 1)
    stretched: NDArray[np.float64] = even * np.exp(_shift(steps, tokens))
    return stretched / (stretched + (1 - even))


def _shift(steps: int, tokens: int) -> float:
    """FLUX.2's fitted lines for 10 and 200 steps. The shifts in a pack's scheduler config are never used."""
    at_10, at_200 = 8.73809524e-5 * tokens + 1.89833333, 0.00016927 * tokens + 0.45666666
    return at_200 if tokens > 4300 else at_10 + (at_200 - at_10) * (steps - 10) / 190
