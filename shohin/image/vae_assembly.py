"""Reading the decoder of a VAE, in diffusers' names. Its widths are taken from the tensors."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from shohin.errors import ModelError
from shohin.image.vae import Block, Convolution, PixelAttention, Resnet, Vae
from shohin.kernels.eager import GroupNorm
from shohin.kernels.layers import Linear
from shohin.kernels.weights import Blocks, Weight
from shohin.models.checkpoint import Count, Epsilon
from shohin.models.files import folder_of, read_json, reading
from shohin.models.huggingface.checkpoint import CONFIG_FILE
from shohin.models.huggingface.safetensors import read_safetensors
from shohin.models.inventory import Inventory

_UP_BLOCKS = 4
_EPSILON = 1e-6


class _Config(msgspec.Struct):
    """The defaults are FLUX.2's, and serve for a file that has no config beside it."""

    norm_num_groups: Count = 32
    layers_per_block: Count = 2
    batch_norm_eps: Epsilon = 1e-4


def read_vae(path: Path) -> Vae:
    """`path` is a folder or a .safetensors file."""
    config_path = folder_of(path) / CONFIG_FILE
    config = read_json(config_path, _Config) if config_path.exists() else _Config()
    stored, _ = read_safetensors(path, ("encoder.", "num_batches_tracked"))
    tensors = {name: tensor for name, tensor in stored.items() if not name.startswith("quant_conv.")}
    with reading(path):
        for name, tensor in tensors.items():
            if tensor.format not in ("F32", "F16", "BF16"):
                raise ModelError(f"tensor {name!r} is packed, and a VAE must be in floating point")
        return _Assembly(config, Inventory(tensors)).vae()


class _Assembly:
    """Reads the layers in order, so `_channels` is always the width of the next one's input."""

    def __init__(self, config: _Config, tensors: Inventory) -> None:
        self._config, self._tensors = config, tensors
        self._channels = tensors.rows("post_quant_conv.weight")

    def vae(self) -> Vae:
        mean, variance = (
            self._tensors.vector(f"bn.running_{s}", 4 * self._channels) for s in ("mean", "var")
        )
        if (variance < 0).any():
            raise ModelError("tensor 'bn.running_var' holds a negative value")
        entry = self._kernel("post_quant_conv", self._channels, side=1)
        vae = Vae(mean, np.sqrt(variance + self._config.batch_norm_eps), entry, tuple(self._blocks()))
        self._tensors.refuse_leftovers("a FLUX.2 VAE")
        return vae

    def _blocks(self) -> Iterator[Block]:
        yield Convolution(self._kernel("decoder.conv_in", self._tensors.rows("decoder.conv_in.weight")))
        yield self._resnet("decoder.mid_block.resnets.0")
        yield self._attention("decoder.mid_block.attentions.0")
        yield self._resnet("decoder.mid_block.resnets.1")
        for index in range(_UP_BLOCKS):
            block = f"decoder.up_blocks.{index}"
            for resnet in range(self._config.layers_per_block + 1):
                yield self._resnet(f"{block}.resnets.{resnet}")
            if index < _UP_BLOCKS - 1:
                yield Convolution(self._kernel(f"{block}.upsamplers.0.conv", self._channels), zoom=2)
        yield self._convolution("decoder.conv_norm_out", "decoder.conv_out", 3)

    def _resnet(self, name: str) -> Resnet:
        inputs, outputs = self._channels, self._tensors.rows(f"{name}.conv1.weight")
        shortcut = None if inputs == outputs else self._kernel(f"{name}.conv_shortcut", outputs, side=1)
        self._channels = inputs
        first, second = (self._convolution(f"{name}.norm{n}", f"{name}.conv{n}", outputs) for n in (1, 2))
        return Resnet(first, second, shortcut)

    def _attention(self, name: str) -> PixelAttention:
        def linear(*parts: str) -> Linear:
            size = self._channels
            weights = tuple(self._tensors.take(f"{name}.{part}.weight", size, size) for part in parts)
            biases = [self._tensors.vector(f"{name}.{part}.bias", size) for part in parts]
            return Linear(weights, bias=np.concatenate(biases))

        return PixelAttention(
            self._norm(f"{name}.group_norm"), linear("to_q", "to_k", "to_v"), linear("to_out.0")
        )

    def _convolution(self, norm_name: str, name: str, outputs: int) -> Convolution:
        norm = self._norm(norm_name)
        return Convolution(self._kernel(name, outputs), norm)

    def _norm(self, name: str) -> GroupNorm:
        groups = self._config.norm_num_groups
        if self._channels % groups:
            raise ModelError(f"the {self._channels} channels of {name!r} do not divide into {groups} groups")
        gain, bias = (self._tensors.vector(f"{name}.{part}", self._channels) for part in ("weight", "bias"))
        return GroupNorm(groups, gain, bias, _EPSILON)

    def _kernel(self, name: str, outputs: int, side: int = 3) -> Linear:
        """A matrix whose columns go by neighbour and then by channel, as `take` lays out its input."""
        inputs, self._channels = self._channels, outputs
        stored = self._tensors.take(f"{name}.weight", outputs, inputs, side, side)

        def read(start: int, stop: int) -> Blocks:
            (plane,) = stored.read(start * inputs * side, stop * inputs * side).planes
            values = plane.view(f"<u{stored.layout.bits // 8}").reshape(stop - start, inputs, -1)
            return Blocks(
                (np.ascontiguousarray(values.swapaxes(1, 2)).reshape(stop - start, -1).view(np.uint8),)
            )

        weight = Weight(stored.layout, outputs, side * side * inputs, read)
        return Linear((weight,), bias=self._tensors.vector(f"{name}.bias", outputs))
