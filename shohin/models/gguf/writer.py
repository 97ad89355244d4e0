"""Writing a GGUF file, a piece of a tensor at a time."""

import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from shohin.kernels.backend import Progress, no_progress
from shohin.kernels.formats import Format
from shohin.kernels.weights import Bytes, Floats
from shohin.models.gguf.header import ARRAY, DEFAULT_ALIGNMENT, MAGIC, NUMBER_TYPES, STRING, align
from shohin.models.gguf.tensor_types import TYPE_IDS
from shohin.saving import claim, durable_file, partial_path

_VERSION = 3
_NUMBER_KINDS = {dtype: kind for kind, dtype in NUMBER_TYPES.items()}
_PYTHON_NUMBERS: dict[type, type] = {bool: np.bool_, int: np.uint32, float: np.float32}


@dataclass(frozen=True)
class TensorSource:
    name: str
    shape: tuple[int, ...]  # slowest dimension first
    format: Format
    pieces: Callable[[], Iterable[Bytes]]  # its encoded rows, in order; called when their turn comes
    type_id: int | None = None  # for a format that goes by more than one

    @classmethod
    def from_floats(cls, name: str, values: Floats, form: Format) -> "TensorSource":
        return cls(name, values.shape, form, lambda: [form.encode(np.atleast_2d(values))])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.format.row_bytes(self.shape[-1])


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Sequence[TensorSource],
    progress: Progress = no_progress,
    *,
    overwrite: bool = True,
) -> None:
    """Write `path` whole or not at all.

    A value is a string, a list of strings, or a NumPy number or array. Python's own integers and floats
    are written as uint32, where they fit it, and float32.
    """
    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    total, done = sum(tensor.nbytes for tensor in tensors), 0
    with partial_path(path.parent) as partial:
        with durable_file(partial) as file:
            _write_header(file, metadata, tensors, alignment)
            for tensor in tensors:
                written = sum(file.write(np.ascontiguousarray(piece).data) for piece in tensor.pieces())
                if written != tensor.nbytes:
                    raise ValueError(f"tensor {tensor.name!r} gave {written} bytes, not {tensor.nbytes}")
                _pad(file, alignment)
                done += written
                progress(f"Writing {path.name}", done, total)
        if overwrite:
            partial.replace(path)
        elif not claim(path, partial):
            raise FileExistsError("another program has made a file of that name meanwhile")


def _write_header(
    file: BinaryIO, metadata: Mapping[str, Any], tensors: Sequence[TensorSource], alignment: int
) -> None:
    file.write(MAGIC + struct.pack("<IQQ", _VERSION, len(tensors), len(metadata)))
    for key, value in metadata.items():
        file.write(_string(key) + _value(value))
    offset = 0
    for tensor in tensors:
        rank = len(tensor.shape)
        type_id = TYPE_IDS[tensor.format.name] if tensor.type_id is None else tensor.type_id
        file.write(_string(tensor.name))
        file.write(struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), type_id, offset))
        offset += align(tensor.nbytes, alignment)
    _pad(file, alignment)


def _pad(file: BinaryIO, alignment: int) -> None:
    file.write(bytes(-file.tell() % alignment))


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _string(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_string, value))
    if isinstance(value, int) and not 0 <= value < 1 << 32:
        value = np.int32(value) if -(1 << 31) <= value < 0 else np.array(value)
    numbers = np.asarray(value, _PYTHON_NUMBERS.get(type(value)))
    kind = _NUMBER_KINDS[numbers.dtype]
    prefix = struct.pack("<IIQ", ARRAY, kind, numbers.size) if numbers.ndim else struct.pack("<I", kind)
    return prefix + numbers.tobytes()
