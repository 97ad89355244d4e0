"""What an encoder's network is given, and what it offers."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from shohin.kernels.eager import EagerOps, Indices, Tensor
from shohin.kernels.layers import Linear
from shohin.kernels.weights import Blocks, Floats, Weight, dequantize


class Input(NamedTuple):
    ids: Indices
    second: int | None = None  # where the tokens of type 1 begin


class Pack:
    """Several inputs, end to end and with no padding."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self.ids = np.concatenate([each.ids for each in inputs])
        self.lengths = np.array([len(each.ids) for each in inputs], np.int32)
        self.positions = np.concatenate([np.arange(length, dtype=np.int32) for length in self.lengths])
        seconds = [len(each.ids) if each.second is None else each.second for each in inputs]
        self.types = (self.positions >= np.repeat(seconds, self.lengths)).astype(np.int32)


class Table:
    """A matrix whose rows are looked up. From its first use it is held on the host, still packed."""

    def __init__(self, weight: Weight) -> None:
        self.rows, self._weight = weight.rows, weight

    def __getitem__(self, rows: Indices) -> Floats:
        planes, *factors = self._blocks
        picked = (None if part is None else part[rows] for part in factors)
        return dequantize(self._weight.layout, Blocks(tuple(plane[rows] for plane in planes), *picked))

    @cached_property
    def _blocks(self) -> Blocks:
        return self._weight.read(0, self.rows)


class EncoderNetwork(Protocol):
    words: Table
    layers: list[Linear]

    def encode(self, ops: EagerOps[Tensor], pack: Pack, pause: Callable[[], None]) -> Floats:
        """The final hidden state of each token. `pause` is called after each block."""
