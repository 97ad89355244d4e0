"""Qwen3.5's tower, and so Bonsai's. It takes a picture whole, in its own shape, with rope on two axes."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, Resampling

from shohin.kernels.eager import EagerOps, Gelu, Tensor
from shohin.kernels.weights import Floats
from shohin.models.architectures.vit import Places, Tower, TowerConfig
from shohin.models.inventory import Inventory
from shohin.models.picture import Picture

_LEAST_TOKENS = 64  # Qwen's own
_USUAL_TOKENS = 1024  # PrismML's limit; the tower's cost grows with the square
_ROPE_THETA = 10000.0


@dataclass(frozen=True)
class Qwen35Sight:
    cell: int
    least_pixels: int
    most_tokens: int
    placeholder = "<|image_pad|>"
    has_grid_rope = True

    @property
    def most_pixels(self) -> int:
        return self.most_tokens * self.cell**2

    def write(self, picture: Picture) -> str:
        return self.placeholder * math.prod(self._grid(*picture.size))

    def views(self, picture: Picture) -> list[Image]:
        columns, rows = self._grid(*picture.size)
        return [picture.rgb().resize((columns * self.cell, rows * self.cell), Resampling.BICUBIC)]

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """As transformers has it, except that a thin picture is not let past the limit."""
        cell, sides, area = self.cell, (width, height), width * height
        columns, rows = (round(side / cell) for side in sides)
        if columns * rows * cell**2 < self.least_pixels:
            columns, rows = (math.ceil(side * math.sqrt(self.least_pixels / area) / cell) for side in sides)
        if columns * rows > self.most_tokens:
            columns, rows = (math.floor(side / math.sqrt(area / self.most_pixels) / cell) for side in sides)
        return min(max(1, columns), self.most_tokens), min(max(1, rows), self.most_tokens)


class Qwen35Tower(Tower):
    has_rope = True

    def __init__(self, config: TowerConfig, tensors: Inventory, width: int, most_tokens: int | None) -> None:
        super().__init__(config, tensors)
        cell, joined = config.patch * config.window, config.hidden_size * config.window**2
        self._merger = self.linear("mm.0", joined, joined), self.linear("mm.2", width, joined)
        # For this model, the two edges are areas.
        own = max(1, config.longest_edge // cell**2) if config.longest_edge else _USUAL_TOKENS
        most = most_tokens or min(own, _USUAL_TOKENS)
        least_pixels = min(config.shortest_edge or _LEAST_TOKENS * cell**2, most * cell**2)
        self.sight = Qwen35Sight(cell, least_pixels, most)

    def positions(self, rows: Places, columns: Places) -> Floats:
        """The table is stretched over the picture, from corner to corner."""
        down, across = (self._stretching(int(each.max()) + 1) for each in (rows, columns))
        stretched: Floats = across @ np.tensordot(down, self.position_table, 1)
        return stretched[rows, columns]

    def angles(self, rows: Places, columns: Places) -> NDArray[np.float64]:
        pairs = self.head_size // 4  # for each axis
        frequencies = _ROPE_THETA ** (-np.arange(pairs) / pairs)
        return np.hstack([np.outer(rows, frequencies), np.outer(columns, frequencies)])

    def project(self, ops: EagerOps[Tensor], windows: Tensor) -> Tensor:
        first, second = self._merger
        return ops.linear(ops.gelu(ops.linear(windows, first), Gelu.EXACT), second)

    def _stretching(self, count: int) -> Floats:
        """The matrix that interpolates `count` points along a side of the table."""
        distances = np.linspace(0, self.side - 1, count)[:, None] - np.arange(self.side)
        return np.asarray(np.maximum(0, 1 - np.abs(distances)), np.float32)
