"""The decoder of FLUX.2's VAE, from latents to pixels. A feature map has a row for each pixel."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic

import numpy as np

from shohin.kernels.backend import Progress
from shohin.kernels.eager import EagerOps, GroupNorm, Heads, Indices, Tensor
from shohin.kernels.layers import Linear
from shohin.kernels.weights import Floats

BAND_VALUES = 1 << 22  # of a convolution's unfolded input that are held at a time

_TASK = "Decoding"
_MAPS_HELD = 2.5  # the largest feature map, its normalised copy, and an output of half their width
_NEIGHBOURS = np.arange(-1, 2, dtype=np.int32)


@dataclass(frozen=True)
class Canvas(Generic[Tensor]):
    """The size of the feature maps at some depth, and the convolutions over them."""

    ops: EagerOps[Tensor]
    height: int
    width: int
    after_band: Callable[[], None]

    def convolve(self, x: Tensor, kernel: Linear, residual: Tensor | None, zoom: int) -> list[Tensor]:
        """A 3x3 convolution, in bands. If `x` is `zoom` times too small, each band repeats its pixels."""
        ops, pixels, bands = self.ops, self.height * self.width, []
        stride = max(1, BAND_VALUES // (kernel.columns * 64)) * 64
        for start in range(0, pixels, stride):
            band = np.arange(start, min(start + stride, pixels), dtype=np.int32)
            added = None if residual is None else ops.take(residual, band[:, None])
            bands.append(ops.linear(ops.take(x, self._neighbours(band, zoom)), kernel, added))
            ops.wait(bands[-1])
            self.after_band()
        return bands

    def _neighbours(self, pixels: Indices, zoom: int) -> Indices:
        rows, columns = (each[:, None] + _NEIGHBOURS for each in np.divmod(pixels, self.width))
        inside = ((rows >= 0) & (rows < self.height))[:, :, None]
        inside = inside & ((columns >= 0) & (columns < self.width))[:, None]
        sources = (rows // zoom * (self.width // zoom))[:, :, None] + (columns // zoom)[:, None]
        return np.where(inside, sources, -1).reshape(len(pixels), -1)


@dataclass(frozen=True)
class Convolution:
    kernel: Linear
    norm: GroupNorm | None = None  # applied first, with SiLU
    zoom: int = 1

    @property
    def layers(self) -> list[Linear]:
        return [self.kernel]

    def apply(self, canvas: Canvas[Tensor], x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.norm:
            x = canvas.ops.group_norm(x, self.norm, silu=True)
        bands = canvas.convolve(x, self.kernel, residual, self.zoom)
        del x  # before joining makes another map
        return canvas.ops.join(bands)


@dataclass(frozen=True)
class Resnet:
    first: Convolution
    second: Convolution
    shortcut: Linear | None  # where the number of channels changes

    @property
    def layers(self) -> list[Linear]:
        return [self.first.kernel, self.second.kernel, *filter(None, [self.shortcut])]

    def apply(self, canvas: Canvas[Tensor], x: Tensor) -> Tensor:
        if self.shortcut is None:
            return self.second.apply(canvas, self.first.apply(canvas, x), residual=x)
        return canvas.ops.linear(x, self.shortcut, self.second.apply(canvas, self.first.apply(canvas, x)))


@dataclass(frozen=True)
class PixelAttention:
    """One head, over all the pixels."""

    norm: GroupNorm
    qkv: Linear
    output: Linear

    @property
    def layers(self) -> list[Linear]:
        return [self.qkv, self.output]

    def apply(self, canvas: Canvas[Tensor], x: Tensor) -> Tensor:
        ops = canvas.ops
        qkv = ops.linear(ops.group_norm(x, self.norm, silu=False), self.qkv)
        return ops.linear(ops.attend(qkv, Heads(1, 1, self.output.columns)), self.output, residual=x)


Block = Convolution | Resnet | PixelAttention


@dataclass(frozen=True)
class Vae:
    latent_mean: Floats
    latent_deviation: Floats
    entry: Linear
    blocks: tuple[Block, ...]

    @property
    def layers(self) -> list[Linear]:
        return [self.entry, *(layer for block in self.blocks for layer in block.layers)]

    def least_bytes(self, height: int, width: int) -> int:
        """The memory that decoding latents of this size needs, on the thriftiest back end."""
        pixels, largest = 4 * height * width, 0
        for block in self.blocks:
            pixels *= block.zoom**2 if isinstance(block, Convolution) else 1
            largest = max(largest, pixels * block.layers[-1].rows)
        return int(_MAPS_HELD * largest * np.float32().itemsize)

    def decode(self, ops: EagerOps[Tensor], latents: Floats, progress: Progress) -> Floats:
        """From (height, width, channels) to RGB between about -1 and 1, with sides 16 times as long."""
        features = _unfold_patches(latents * self.latent_deviation + self.latent_mean)
        height, width, channels = features.shape
        x = ops.linear(ops.upload(features.reshape(-1, channels)), self.entry)
        for done, block in enumerate(self.blocks):
            if isinstance(block, Convolution):
                height, width = height * block.zoom, width * block.zoom
            x = block.apply(Canvas(ops, height, width, partial(progress, _TASK, done, len(self.blocks))), x)
        progress(_TASK, len(self.blocks), len(self.blocks))
        return ops.download(x).reshape(height, width, -1)


def _unfold_patches(latents: Floats) -> Floats:
    """Channel 4c + 2dy + dx at (y, x) becomes channel c at (2y + dy, 2x + dx)."""
    height, width, _ = latents.shape
    patches = latents.reshape(height, width, -1, 2, 2)
    return patches.transpose(0, 3, 1, 4, 2).reshape(2 * height, 2 * width, -1)
