"""The vision transformer that towers share: patches, pre-norm blocks, and windows of patches as tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import isqrt
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from shohin.errors import ModelError
from shohin.kernels.eager import EagerOps, Gelu, Heads, Tensor
from shohin.kernels.layers import COLUMN_MULTIPLE, Linear
from shohin.kernels.weights import Floats, Weight
from shohin.models.inventory import Inventory
from shohin.models.matrices import split_rows, spread_columns, spread_rows
from shohin.models.picture import Picture

Places = NDArray[np.int64]
_COPIES = 8  # of a block's widest tensor, which is more than any back end's operations hold at once


@dataclass(frozen=True)
class TowerConfig:
    architecture: str  # GGUF's name for its projector
    layers: int
    hidden_size: int
    heads: int
    patch: int  # pixels to a side
    window: int  # patches to a side of a token
    epsilon: float
    gelu: Gelu
    mean: tuple[float, float, float]
    deviation: tuple[float, float, float]
    shortest_edge: int | None = None  # Hugging Face's `size`, which each architecture reads in its own way
    longest_edge: int | None = None


class Sight(Protocol):
    """How a picture enters a prompt. It is cut into views, and the tower turns each into a grid of tokens."""

    @property
    def placeholder(self) -> str:
        """The token that a chat template writes for a picture, and that then holds each of its places."""

    @property
    def has_grid_rope(self) -> bool:
        """Whether those tokens have rope positions by row and column."""

    @property
    def cell(self) -> int:
        """Pixels to a side of a token."""

    @property
    def most_pixels(self) -> int:
        """The largest area to which a picture is resized."""

    @property
    def most_tokens(self) -> int:
        """In one view."""

    def write(self, picture: Picture) -> str:
        """What takes the place of the template's placeholder."""

    def views(self, picture: Picture) -> list[Image]: ...


class _LayerNorm(NamedTuple):
    gain: Floats
    bias: Floats
    epsilon: float


class _Block(NamedTuple):
    attention_norm: _LayerNorm
    qkv: Linear
    output: Linear
    ffn_norm: _LayerNorm
    up: Linear
    down: Linear


class Tower(ABC):
    """Kernels take widths in multiples of 32, so heads of 72 and the like are padded with zeros."""

    has_rope: ClassVar[bool]
    sight: Sight

    def __init__(self, config: TowerConfig, tensors: Inventory) -> None:
        hidden, count = config.hidden_size, config.heads
        if hidden % (4 * count):
            raise ModelError(f"a hidden size of {hidden} does not divide into {count} heads")
        self.config, self._tensors = config, tensors
        self.layers: list[Linear] = []
        self.head_size = hidden // count
        self._heads = Heads(count, count, _padded(self.head_size))
        self.side = isqrt(tensors.rows("v.position_embd.weight"))  # of the table of positions
        self._positions = tensors.take("v.position_embd.weight", self.side**2, hidden)
        self._embedding = self.linear("v.patch_embd", hidden, 3 * config.patch**2)
        self._blocks = [self._block(f"v.blk.{layer}") for layer in range(config.layers)]
        self._norm = self._layer_norm("v.post_ln")

    @abstractmethod
    def positions(self, rows: Places, columns: Places) -> Floats:
        """What is added to the patches at these places."""

    @abstractmethod
    def project(self, ops: EagerOps[Tensor], windows: Tensor) -> Tensor:
        """From a row for each window to the language model's width."""

    def angles(self, rows: Places, columns: Places) -> NDArray[np.float64]:
        """By which each patch turns its heads' pairs."""
        return np.zeros((len(rows), self.head_size // 2))

    def encode(self, ops: EagerOps[Tensor], view: Image, pause: Callable[[], None]) -> Floats:
        """A row for each token of a view. `pause` is called whenever the device has caught up."""
        config, heads = self.config, self._heads
        grid = np.indices((view.height // config.patch, view.width // config.patch))
        rows, columns = (self._by_window(each) for each in grid)
        is_turned = self.has_rope or heads.size != self.head_size
        table = ops.upload(self._rope_table(self.angles(rows, columns))) if is_turned else None
        x = ops.upload(self.positions(rows, columns))
        x = ops.linear(ops.upload(self._patches(view)), self._embedding, residual=x)
        for block in self._blocks:
            qkv = ops.linear(ops.modulate(x, *block.attention_norm), block.qkv)
            qkv = qkv if table is None else ops.rotate(qkv, heads, None, None, table)
            x = ops.linear(ops.attend(qkv, heads), block.output, residual=x)
            ops.wait(x)
            pause()
            inner = ops.gelu(ops.linear(ops.modulate(x, *block.ffn_norm), block.up), config.gelu)
            x = ops.linear(inner, block.down, residual=x)
            ops.wait(x)
            pause()
        windows = np.arange(len(rows), dtype=np.int32).reshape(-1, config.window**2)
        return ops.download(self.project(ops, ops.take(ops.modulate(x, *self._norm), windows)))

    @property
    def buffer_bytes(self) -> int:
        """The most that encoding one view takes."""
        widest = max(max(block.qkv.rows, block.up.rows) for block in self._blocks)
        return _COPIES * 4 * widest * self.sight.most_tokens * self.config.window**2

    @cached_property
    def position_table(self) -> Floats:
        return self._positions.to_floats().reshape(self.side, self.side, -1)

    def linear(
        self, name: str, rows: int, columns: int, *, has_bias: bool = True, pads_rows: bool = False
    ) -> Linear:
        weight = self._tensors.take(f"{name}.weight", rows, columns)
        weight = spread_columns(weight, np.arange(columns), _padded(columns))
        bias = self._tensors.vector(f"{name}.bias", rows) if has_bias else np.zeros(rows, np.float32)
        return self._layer([(weight, bias)], np.arange(rows), _padded(rows) if pads_rows else rows)

    def _layer(self, parts: list[tuple[Weight, Floats]], places: Places, rows: int) -> Linear:
        """Each matrix and its bias get that many `rows`, of which their own take these `places`."""
        biases = np.zeros((len(parts), rows), np.float32)
        biases[:, places] = [bias for _, bias in parts]
        weights = tuple(spread_rows(weight, places, rows) for weight, _ in parts)
        self.layers.append(Linear(weights, bias=biases.ravel(), may_round=True))
        return self.layers[-1]

    def _block(self, name: str) -> _Block:
        tensors, hidden, heads = self._tensors, self.config.hidden_size, self._heads

        def matrix(part: str, rows: int) -> tuple[Weight, Floats]:
            weight = tensors.take(f"{name}.{part}.weight", rows, hidden)
            return weight, tensors.vector(f"{name}.{part}.bias", rows)

        if f"{name}.attn_qkv.weight" in tensors:
            weight, bias = matrix("attn_qkv", 3 * hidden)
            qkv = list(zip(split_rows(weight, *[hidden] * 3), np.split(bias, 3), strict=True))
        else:
            qkv = [matrix(f"attn_{part}", hidden) for part in "qkv"]
        # Each half of a head is padded apart, so that rope's pairs stay half a head from each other.
        width = heads.count * heads.size
        places = np.arange(width).reshape(-1, heads.size // 2)[:, : self.head_size // 2].ravel()
        weight, bias = matrix("attn_out", hidden)
        inner = tensors.rows(f"{name}.ffn_up.weight")
        return _Block(
            self._layer_norm(f"{name}.ln1"),
            self._layer(qkv, places, width),
            self._layer([(spread_columns(weight, places, width), bias)], np.arange(hidden), hidden),
            self._layer_norm(f"{name}.ln2"),
            self.linear(f"{name}.ffn_up", inner, hidden, pads_rows=True),
            self.linear(f"{name}.ffn_down", hidden, inner),
        )

    def _layer_norm(self, name: str) -> _LayerNorm:
        size = self.config.hidden_size
        gain, bias = (self._tensors.vector(f"{name}.{part}", size) for part in ("weight", "bias"))
        return _LayerNorm(gain, bias, self.config.epsilon)

    def _rope_table(self, angles: NDArray[np.float64]) -> Floats:
        """It also scales queries and keys, since attention divides by the root of the padded size."""
        size = self._heads.size
        angles = np.pad(angles, ((0, 0), (0, (size - self.head_size) // 2)))
        table = np.hstack([np.cos(angles), np.sin(angles)]) * (size / self.head_size) ** 0.25
        return np.asarray(table, np.float32)

    def _patches(self, view: Image) -> Floats:
        """A row for each, by channel and then from the top."""
        config, patch = self.config, self.config.patch
        pixels = np.asarray(view).reshape(view.height // patch, patch, -1, patch, 3)
        patches = self._by_window(pixels.transpose(0, 2, 4, 1, 3)).reshape(-1, 3, patch**2)
        mean, deviation = np.array([config.mean, config.deviation], np.float32)[..., None]
        values = ((patches / np.float32(255) - mean) / deviation).reshape(len(patches), -1)
        return np.pad(values, ((0, 0), (0, self._embedding.columns - values.shape[1])))

    def _by_window(self, grid: np.ndarray) -> np.ndarray:
        """The cells of a grid, a window at a time. Windows, and the cells of each, go row by row."""
        (rows, _, *cell), side = grid.shape, self.config.window
        return grid.reshape(rows // side, side, -1, side, *cell).swapaxes(1, 2).reshape(-1, *cell)


def _padded(size: int) -> int:
    return size + -size % COLUMN_MULTIPLE
