"""From the hidden states of an input's tokens to its one vector or score. It is done on the host."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from shohin.kernels.weights import Floats
from shohin.models.inventory import Inventory

Pooling = Literal["mean", "first", "last", "max", "rank"]  # "rank" gives a score, by the model's classifier

_POOLS: dict[Pooling, Callable[[Floats], Floats]] = {
    "mean": lambda rows: rows.mean(axis=0),
    "first": lambda rows: rows[0].copy(),
    "last": lambda rows: rows[-1].copy(),
    "max": lambda rows: rows.max(axis=0),
}


class Dense(NamedTuple):
    weight: Floats
    bias: Floats
    tanh: bool = False

    @classmethod
    def take(cls, tensors: Inventory, name: str, columns: int, tanh: bool = False) -> "Dense":
        rows = tensors.rows(f"{name}.weight")
        has_bias = f"{name}.bias" in tensors
        bias = tensors.vector(f"{name}.bias", rows) if has_bias else np.zeros(rows, np.float32)
        return cls(tensors.vector(f"{name}.weight", rows, columns), bias, tanh)


@dataclass(frozen=True)
class Head:
    pooling: Pooling
    layers: tuple[Dense, ...]

    def apply(self, rows: Floats) -> Floats:
        vector = _POOLS[self.pooling](rows)
        for layer in self.layers:
            vector = np.einsum("ij,j", layer.weight, vector) + layer.bias  # BLAS would wake its own threads
            vector = np.tanh(vector) if layer.tanh else vector
        return vector


@dataclass(frozen=True)
class Recipe:
    """What a model's files say of its use."""

    pooling: Pooling
    layers: tuple[Dense, ...] = ()
    normalises: bool = False
    sigmoid: bool = True  # of a score
    answers: tuple[int, ...] = ()  # the tokens for yes, and perhaps for no, by which a decoder scores
    context_length: int | None = None
    lowercases: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # what goes before a text, by name
    default_prompt: str = ""
