"""SmolVLM's tower, which is SigLIP. It takes a picture as square tiles, and then once more as a whole."""

import math
from dataclasses import dataclass

from PIL.Image import Image, Resampling

from shohin.errors import ModelError
from shohin.kernels.eager import EagerOps, Tensor
from shohin.kernels.weights import Floats
from shohin.models.architectures.vit import Places, Tower, TowerConfig
from shohin.models.inventory import Inventory
from shohin.models.picture import Picture

_EDGE, _WHOLE = "<fake_token_around_image>", "<global-img>"
_USUAL_TILES = 4  # along the longer side
_MOST_TILES = 6  # for which there are tokens


@dataclass(frozen=True)
class SmolVlmSight:
    cell: int
    tile: int  # pixels to a side
    longest_edge: int
    placeholder = "<image>"
    has_grid_rope = False

    @property
    def most_pixels(self) -> int:
        return self.longest_edge**2

    @property
    def most_tokens(self) -> int:
        return (self.tile // self.cell) ** 2

    def write(self, picture: Picture) -> str:
        columns, rows = self._tiles(*self._fitted(*picture.size))
        places = self.placeholder * self.most_tokens
        lines = (
            "".join(f"{_EDGE}<row_{row + 1}_col_{column + 1}>{places}" for column in range(columns))
            for row in range(rows)
        )
        tiles = "\n".join(lines) + "\n\n" if columns * rows > 1 else ""
        return f"{tiles}{_EDGE}{_WHOLE}{places}{_EDGE}"

    def views(self, picture: Picture) -> list[Image]:
        """Three resizings, as in training."""
        image, tile = picture.rgb().resize(self._fitted(*picture.size), Resampling.LANCZOS), self.tile
        columns, rows = self._tiles(*image.size)
        image = image.resize((columns * tile, rows * tile), Resampling.LANCZOS)
        corners = [(column * tile, row * tile) for row in range(rows) for column in range(columns)]
        tiles = [image.crop((x, y, x + tile, y + tile)) for x, y in corners if len(corners) > 1]
        return [*tiles, image.resize((tile, tile), Resampling.LANCZOS)]

    def _fitted(self, width: int, height: int) -> tuple[int, int]:
        shorter = _shorter_side(self.longest_edge, width, height)
        sides = self.longest_edge, max(1, shorter + shorter % 2)
        return sides if width >= height else sides[::-1]

    def _tiles(self, width: int, height: int) -> tuple[int, int]:
        along = math.ceil(max(width, height) / self.tile)
        counts = along, max(1, math.ceil(_shorter_side(along * self.tile, width, height) / self.tile))
        return counts if width >= height else counts[::-1]


def _shorter_side(longer: int, width: int, height: int) -> int:
    return int(longer / (width / height) if width >= height else longer * (width / height))


class SmolVlmTower(Tower):
    has_rope = False

    def __init__(self, config: TowerConfig, tensors: Inventory, width: int, most_tokens: int | None) -> None:
        super().__init__(config, tensors)
        if self.side % config.window:
            raise ModelError(f"{self.side} patches to a side do not divide into windows of {config.window}")
        self._connector = self.linear(
            "mm.model.fc", width, config.hidden_size * config.window**2, has_bias=False
        )
        tile = self.side * config.patch
        edge = config.longest_edge or _USUAL_TILES * tile
        if most_tokens:  # for a square of tiles, and the whole
            edge = tile * math.isqrt(max(1, most_tokens // (self.side // config.window) ** 2 - 1))
        self.sight = SmolVlmSight(config.patch * config.window, tile, min(edge, _MOST_TILES * tile))

    def positions(self, rows: Places, columns: Places) -> Floats:
        return self.position_table[rows, columns]

    def project(self, ops: EagerOps[Tensor], windows: Tensor) -> Tensor:
        return ops.linear(windows, self._connector)
