"""The pictures of a prompt: which tokens they stand in for, and how those are keyed and positioned."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL.Image import Image

from shohin.errors import RequestError
from shohin.kernels.batch import Inputs
from shohin.kernels.weights import Floats
from shohin.models.architectures.vit import Sight
from shohin.models.picture import Picture
from shohin.runtime.album import View

ID_BITS = 32  # a stamped token has a view's digest above these
_AXES = 3  # time, row and column


@dataclass(frozen=True)
class Placement:
    """A view, and the positions of its tokens."""

    start: int
    end: int
    view: Image = field(compare=False)
    digest: bytes  # of the view's shape and pixels


def with_places(text: str, pictures: Sequence[Picture], sight: Sight) -> str:
    """A rendered chat, with each picture's one placeholder written out as all its tokens."""
    first, *rest = text.split(sight.placeholder)
    if len(rest) != len(pictures):
        problem = f"this model's chat template has places for {len(rest)} of the {len(pictures)} pictures"
        raise RequestError(f"messages: {problem}", param="messages")
    return first + "".join(sight.write(each) + after for each, after in zip(pictures, rest, strict=True))


def unstamped(tokens: Sequence[int]) -> list[int]:
    return [token & (1 << ID_BITS) - 1 for token in tokens]


class Gallery:
    """It keeps only the resized pixels, and never changes."""

    def __init__(self, prompt: list[int], placeholder: int, views: Iterable[View], sight: Sight) -> None:
        if prompt[-1] == placeholder:
            raise RequestError("messages: the prompt cannot end inside a picture", param="messages")
        self._placements: list[Placement] = []
        self._positions = np.tile(np.arange(len(prompt))[:, None], _AXES) if sight.has_grid_rope else None
        self.pixels = end = 0
        for view, digest in views:
            rows, columns = view.height // sight.cell, view.width // sight.cell
            start = prompt.index(placeholder, end)
            end = start + rows * columns
            self._placements.append(Placement(start, end, view, digest))
            self.pixels += view.width * view.height
            if (positions := self._positions) is not None:
                positions[start:end] = positions[start] + np.indices((1, rows, columns)).reshape(_AXES, -1).T
                positions[end:] -= rows * columns - max(rows, columns)

    def stamped(self, prompt: list[int]) -> list[int]:
        """The prompt as the caches know it.

        All pictures have the same token, so the first of each view's gets the digest of its pixels. A key
        covers all the tokens before it, so nothing from there on can match another picture's.
        """
        tokens = prompt.copy()
        for place in self._placements:
            tokens[place.start] |= int.from_bytes(place.digest, "little") << ID_BITS
        return tokens

    def between(self, start: int, end: int) -> list[Placement]:
        """Those that have a token among these positions."""
        first = bisect_right(self._placements, start, key=lambda each: each.end)
        return self._placements[first : bisect_left(self._placements, end, key=lambda each: each.start)]

    def inputs(self, start: int, count: int, rows: Mapping[int, Floats]) -> Inputs | None:
        """For a span. The answer's positions go on from the prompt's last."""
        if self._positions is None:
            return Inputs(rows, np.arange(start, start + count)[:, None]) if rows else None
        places = np.arange(start, start + count)
        known = np.minimum(places, len(self._positions) - 1)
        return Inputs(rows, self._positions[known] + (places - known)[:, None])
