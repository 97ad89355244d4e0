"""What every kind of model file is read into: hyper-parameters, and tensors under GGUF's names."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import msgspec

from shohin.errors import ModelError
from shohin.kernels.formats import Format
from shohin.kernels.weights import Weight
from shohin.models.files import DataFile
from shohin.models.rope import RopeConfig

Notify = Callable[[str], None]  # tells the user one line
Count = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]
Epsilon = Annotated[float, msgspec.Meta(gt=0, lt=1)]

ARCHITECTURES = ("llama", "qwen2", "qwen3")


@dataclass(frozen=True)
class Config:
    architecture: str
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    context_length: int
    epsilon: float
    rope: RopeConfig
    sliding_window: int | None = None


@dataclass(frozen=True)
class Tensor:
    name: str  # as its file has it
    shape: tuple[int, ...]  # slowest dimension first
    format: str
    weight: Weight  # a vector is one row

    @classmethod
    def stored(cls, name: str, shape: tuple[int, ...], form: Format, file: DataFile, offset: int) -> "Tensor":
        *outer, columns = shape or (1,)
        read_rows = partial(file.read_rows, offset, form.row_bytes(columns))
        return cls(name, shape, form.name, form.weight(math.prod(outer), columns, read_rows))

    @property
    def nbytes(self) -> int:
        """The size of its codes, scales and offsets."""
        blocks = self.weight.read(0, 1)
        arrays = (*blocks.planes, *blocks[1:])
        return self.weight.rows * sum(array.nbytes for array in arrays if array is not None)


@dataclass(frozen=True)
class Checkpoint:
    """Query and key rows are in Hugging Face's order, whichever file they came from."""

    config: Config
    tensors: dict[str, Tensor]


def check_architecture(name: object) -> None:
    if name not in ARCHITECTURES:
        raise ModelError(f"the architecture {name!r} is not supported; {', '.join(ARCHITECTURES)} are")


def report_skipped(names: list[str], notify: Notify) -> None:
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        notify(f"Skipping tensors that text generation does not use: {names[0]!r}{more}")
