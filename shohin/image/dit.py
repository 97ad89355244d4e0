"""FLUX.2's diffusion transformer, and the steps by which it turns noise into a picture's latents."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shohin.kernels.backend import Progress
from shohin.kernels.eager import EagerOps, Heads, Indices, Tensor
from shohin.kernels.layers import Linear, Norm, Rope
from shohin.kernels.weights import Floats


@dataclass(frozen=True)
class Branch:
    """The weights of a block, or of a double block's share for the text or for the image."""

    qkv: Linear
    query_norm: Norm
    key_norm: Norm
    output: Linear
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Dit:
    heads: Heads
    rope: tuple[NDArray[np.float64], ...]  # the frequencies of each axis of a position
    epsilon: float
    time_in: Linear
    time_out: Linear
    modulation: Linear  # the vectors of _Conditioning, side by side
    text_in: Linear
    image_in: Linear
    double_blocks: tuple[tuple[Branch, Branch], ...]  # text, then image
    single_blocks: tuple[Branch, ...]
    head: Linear

    @property
    def layers(self) -> list[Linear]:
        branches = [*(branch for block in self.double_blocks for branch in block), *self.single_blocks]
        inner = [layer for each in branches for layer in (each.qkv, each.output, each.gate_up, each.down)]
        return [self.time_in, self.time_out, self.modulation, self.text_in, self.image_in, *inner, self.head]

    def denoise(
        self,
        ops: EagerOps[Tensor],
        text: Floats,
        latents: Floats,
        levels: NDArray[np.float64],
        progress: Progress,
    ) -> Iterator[Floats]:
        """Yield the latents, which are (height, width, channels), after each of Euler's steps."""
        height, width, channels = latents.shape
        network = _Pass(self, ops, text, _positions(len(text), height, width))
        conditionings = self._conditionings(ops, levels[:-1])
        blocks = len(self.double_blocks) + len(self.single_blocks)
        done = iter(range(1, len(conditionings) * blocks + 1))

        def after_block(x: Tensor) -> None:
            ops.wait(x)
            progress("Sampling", next(done), len(conditionings) * blocks)

        for conditioning, stride in zip(conditionings, np.diff(levels).tolist(), strict=True):
            velocity = network.velocity(latents.reshape(-1, channels), conditioning, after_block)
            latents = latents + stride * velocity.reshape(latents.shape)
            yield latents

    def _conditionings(self, ops: EagerOps[Tensor], levels: NDArray[np.float64]) -> list["_Conditioning"]:
        """All the steps go through the time layers together, a row each."""
        frequencies = 1e4 ** -np.linspace(0, 1, self.time_in.columns // 2, endpoint=False)
        x = Rope(frequencies).table(1000 * levels)
        for layer in (self.time_in, self.time_out):
            x = ops.download(ops.linear(ops.upload(x), layer))
            x = x * (1 + np.tanh(x / 2)) / 2  # SiLU
        vectors = ops.download(ops.linear(ops.upload(x), self.modulation))
        return [_Conditioning.of(step.reshape(-1, self.head.columns).copy()) for step in vectors]


class _Modulation(NamedTuple):
    shift: Floats
    scale: Floats
    gate: Floats


class _Conditioning(NamedTuple):
    """What a step's noise level does to the network. All blocks of a kind share it."""

    attention: tuple[_Modulation, _Modulation]  # in a double block: for the text, then the image
    mlp: tuple[_Modulation, _Modulation]
    single: _Modulation
    head_scale: Floats
    head_shift: Floats

    @classmethod
    def of(cls, vectors: Floats) -> "_Conditioning":
        text, text_mlp, image, image_mlp, single = (_Modulation(*each) for each in np.split(vectors[:-2], 5))
        return cls((text, image), (text_mlp, image_mlp), single, vectors[-2], vectors[-1])


class _Pass(Generic[Tensor]):
    """The forward pass, with all that is the same at every step worked out once."""

    def __init__(self, dit: Dit, ops: EagerOps[Tensor], text: Floats, positions: Indices) -> None:
        self._dit, self._ops = dit, ops
        self._text = ops.linear(ops.upload(text), dit.text_in)
        self._rows = np.split(np.arange(len(positions), dtype=np.int32)[:, None], [len(text)])
        angles = np.hstack([np.outer(*axis) for axis in zip(positions.T, dit.rope, strict=True)])
        table = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
        self._table = ops.upload(table)
        self._tables = [ops.take(self._table, rows) for rows in self._rows]

    def velocity(
        self, latents: Floats, conditioning: _Conditioning, after_block: Callable[[Tensor], None]
    ) -> Floats:
        dit, ops = self._dit, self._ops
        text = ops.take(self._text, self._rows[0])  # a copy, for the blocks to spend
        streams = [text, ops.linear(ops.upload(latents), dit.image_in)]
        for branches in dit.double_blocks:
            streams = self._double_block(streams, branches, conditioning)
            after_block(streams[-1])
        x = ops.join(streams)
        for block in dit.single_blocks:
            x = self._single_block(x, block, conditioning.single, is_last=block is dit.single_blocks[-1])
            after_block(x)
        x = ops.modulate(x, 1 + conditioning.head_scale, conditioning.head_shift, dit.epsilon)
        return ops.download(ops.linear(x, dit.head))

    def _double_block(
        self, streams: list[Tensor], branches: tuple[Branch, Branch], conditioning: _Conditioning
    ) -> list[Tensor]:
        """The text and the image have their own weights, and meet only in attention."""
        ops = self._ops
        inputs = map(self._modulate, streams, conditioning.attention)
        attended = ops.attend(ops.join(list(map(self._qkv, inputs, branches, self._tables))), self._dit.heads)

        def update(x: Tensor, branch: Branch, rows: Indices, first: _Modulation, mlp: _Modulation) -> Tensor:
            x = ops.add_gated(x, ops.linear(ops.take(attended, rows), branch.output), first.gate)
            inner = ops.linear(self._modulate(x, mlp), branch.gate_up)
            return ops.add_gated(x, ops.linear(inner, branch.down), mlp.gate)

        return list(map(update, streams, branches, self._rows, conditioning.attention, conditioning.mlp))

    def _single_block(self, x: Tensor, block: Branch, modulation: _Modulation, is_last: bool) -> Tensor:
        """Attention and the MLP read the same input, and their outputs are added."""
        ops = self._ops
        inputs = self._modulate(x, modulation)
        attended = ops.attend(self._qkv(inputs, block, self._table), self._dit.heads)
        if is_last:  # the text has been attended to, and nothing more reads it
            x, inputs, attended = (ops.take(each, self._rows[1]) for each in (x, inputs, attended))
        y = ops.linear(attended, block.output)
        y = ops.linear(ops.linear(inputs, block.gate_up), block.down, residual=y)
        return ops.add_gated(x, y, modulation.gate)

    def _modulate(self, x: Tensor, modulation: _Modulation) -> Tensor:
        return self._ops.modulate(x, 1 + modulation.scale, modulation.shift, self._dit.epsilon)

    def _qkv(self, x: Tensor, branch: Branch, table: Tensor) -> Tensor:
        qkv = self._ops.linear(x, branch.qkv)
        return self._ops.rotate(qkv, self._dit.heads, branch.query_norm, branch.key_norm, table)


def _positions(text_tokens: int, height: int, width: int) -> Indices:
    """Token j of the text is at (0, 0, 0, j), and one of the image at (0, row, column, 0)."""
    text, image = np.indices((1, 1, 1, text_tokens), np.int32), np.indices((1, height, width, 1), np.int32)
    return np.vstack([text.reshape(4, -1).T, image.reshape(4, -1).T])
