"""How long a model's step takes, by the tokens in it. Kernels work in tiles, so this is far from linear."""

from bisect import bisect

_SCALE_STEP = 0.3
_SHAPE_STEP = 0.2
_WORST_SURPRISE = 1.3  # a step that takes longer was interrupted, more likely than not
_UNTRIED_SLOPE = 0.2  # of the mean cost of a token; hopeful, so that longer steps get tried
_LIFETIME = 512  # in steps


class StepCosts:
    """Seconds are a scale times a shape.

    The scale follows what slows all steps alike: the context's length and the machine's other work. The
    shape learns only from neighbouring steps of different sizes, which share their scale.
    """

    def __init__(self) -> None:
        self.scale = 0.0
        self.steps = 0
        self.version = 0  # changes with the shape
        self._shape: dict[int, float] = {}
        self._comparisons: dict[int, int] = {}
        self._measured_at: dict[int, int] = {}
        self._last = 0

    def observe(self, tokens: int, seconds: float) -> None:
        self.steps += 1
        self._measured_at[tokens] = self.steps
        seconds = seconds or 1e-9  # a coarse clock may not have moved
        if not self.scale:
            self.scale, self._shape[tokens] = seconds, 1.0
        elif tokens == self._last:
            surprise = seconds / (self.scale * self._shape[tokens])
            step = _SCALE_STEP if self.steps > 3 else 1  # the first steps are slow with page faults
            self.scale *= 1 + step * ((surprise if surprise < _WORST_SURPRISE else _WORST_SURPRISE) - 1)
        else:
            self._compare(tokens, seconds / self.scale)
        self._last = tokens
        if self.steps % _LIFETIME == 0:
            self._forget()

    def age(self, tokens: int) -> int:
        """The steps since one of this size."""
        return self.steps - self._measured_at.get(tokens, -_LIFETIME)

    def seconds(self, tokens: int) -> float:
        """0 until a step has been observed."""
        return self.scale and self.scale * self.shapes(tokens, tokens)[0]

    def shapes(self, first: int, last: int) -> list[float]:
        """The relative costs from `first` to `last` tokens. Sizes not yet seen are estimated."""
        shape, sizes = self._shape, sorted(self._shape)

        def estimate(tokens: int) -> float:
            place = bisect(sizes, tokens)
            low, high = sizes[max(place - 1, 0)], sizes[min(place, len(sizes) - 1)]
            if tokens < low:  # hopeful here too, or a long first step would rule out all short ones
                return shape[low] * tokens / low
            if low == high:
                return shape[low] * (1 + _UNTRIED_SLOPE * (tokens - low) / low)
            return shape[low] + (shape[high] - shape[low]) * (tokens - low) / (high - low)

        return [shape.get(tokens) or estimate(tokens) for tokens in range(first, last + 1)]

    def _compare(self, tokens: int, sample: float) -> None:
        self.version += 1
        seen = self._comparisons[tokens] = self._comparisons.get(tokens, 0) + 1
        if tokens not in self._shape:
            # More tokens never cost more each, nor less in all.
            ceiling = min(cost * max(1, tokens / size) for size, cost in self._shape.items())
            self._shape[tokens] = min(sample, ceiling * _WORST_SURPRISE)
            return
        surprise = min(sample / self._shape[tokens], _WORST_SURPRISE) - 1
        step = max(1 / (seen + 1), _SHAPE_STEP)
        self._shape[tokens] *= 1 + step * surprise
        self.scale *= 1 + _SCALE_STEP * (1 - step) * surprise

    def _forget(self) -> None:
        """A size that once measured badly would otherwise never be tried again."""
        self.version += 1
        for tokens in [tokens for tokens in self._shape if self.age(tokens) >= _LIFETIME]:
            del self._shape[tokens], self._measured_at[tokens]
            self._comparisons.pop(tokens, None)
