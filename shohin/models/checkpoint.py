"""What every kind of model file is read into: hyper-parameters, and tensors under GGUF's names."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated

import msgspec
import numpy as np

from shohin.errors import ModelError
from shohin.kernels.formats import FORMATS, Format
from shohin.kernels.weights import Floats, Weight
from shohin.models.files import DataFile
from shohin.models.rope import RopeConfig

Notify = Callable[[str], None]  # tells the user one line
Count = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]
Epsilon = Annotated[float, msgspec.Meta(gt=0, lt=1)]

_MAX_HYBRID_LAYERS = 1024


@dataclass(frozen=True)
class Recurrence:
    """A hybrid's gated DeltaNet layers."""

    layers: frozenset[int]
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    tiled: frozenset[int] = frozenset()  # the layers whose value heads are in llama.cpp's order

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ModelError(f"{self.value_heads} value heads cannot share {self.key_heads} key heads")

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """The queries, keys and values, which the convolution covers."""
        return 2 * self.key_heads * self.key_size + self.values


def recurrent_layers(count: int, listed: Sequence[int] | None, attention_interval: int) -> frozenset[int]:
    """Those that are true in `listed`, or without a list, all but the last of each interval."""
    if count > _MAX_HYBRID_LAYERS:
        raise ModelError(f"it claims {count:,} layers; a hybrid may have {_MAX_HYBRID_LAYERS:,}")
    if listed is None:
        listed = [(layer + 1) % attention_interval for layer in range(count)]
    if len(listed) != count:
        raise ModelError(f"it lists the kinds of {len(listed):,} layers, but has {count:,}")
    if all(listed) or not any(listed):
        raise ModelError("a hybrid needs both recurrent layers and attention layers")
    return frozenset(layer for layer in range(count) if listed[layer])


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
    rope_size: int  # how many of a head's dimensions it turns
    sliding_window: int | None = None
    recurrence: Recurrence | None = None


@dataclass(frozen=True)
class Tensor:
    name: str  # as its file has it
    shape: tuple[int, ...]  # slowest dimension first
    format: str
    weight: Weight  # a vector is one row
    files: tuple[DataFile, ...] = ()  # that it is read from

    @classmethod
    def stored(cls, name: str, shape: tuple[int, ...], form: Format, file: DataFile, offset: int) -> "Tensor":
        *outer, columns = shape or (1,)
        read_rows = partial(file.read_rows, offset, form.row_bytes(columns))
        return cls(name, shape, form.name, form.weight(math.prod(outer), columns, read_rows), (file,))

    def holding(self, values: Floats) -> "Tensor":
        """The same tensor with other values, or another shape, kept in memory."""
        rows = np.ascontiguousarray(np.atleast_2d(values))
        count, columns = rows.shape
        weight = FORMATS["F32"].weight(count, columns, lambda start, stop: rows[start:stop].view(np.uint8))
        return replace(self, shape=values.shape, format="F32", weight=weight)

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes


@dataclass(frozen=True)
class Checkpoint:
    """Whichever file they came from, query and key rows are in Hugging Face's order, and a norm is its gain.

    All of a recurrent layer's value heads are in the order of `ssm_out`'s columns, since packed or rotated
    columns cannot move. A rotated matrix's weight has its rotation.
    """

    config: Config
    tensors: dict[str, Tensor]
    head_tensors: dict[str, Tensor] = field(default_factory=dict)  # a draft head's, as one more block

    @property
    def is_rotated(self) -> bool:
        return any(tensor.weight.rotation for tensor in self.tensors.values())


def is_matrix(name: str, tensor: Tensor) -> bool:
    """Whether it multiplies activations or is looked up by token, which a convolution's taps do not."""
    return len(tensor.shape) == 2 and not name.endswith("ssm_conv1d.weight")


def stays_in_floats(name: str, tensor: Tensor) -> bool:
    """A recurrent layer's gates are tiny, and an error in them lasts as long as the state does."""
    is_gate = name.endswith(("ssm_alpha.weight", "ssm_beta.weight"))
    return not is_matrix(name, tensor) or (is_gate and not tensor.weight.layout.block)


def report_skipped(names: list[str], notify: Notify) -> None:
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        notify(f"Skipping tensors that text generation does not use: {names[0]!r}{more}")


def report_faulty_head(error: ModelError, notify: Notify) -> None:
    """A model is whole without its draft head, so one that is faulty is only left out."""
    notify(f"Not using the draft head, because {error}")
