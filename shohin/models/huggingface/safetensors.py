"""Safetensors files. Their own package maps the file and has no bfloat16 for NumPy, so they are read here."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec

from shohin.errors import ModelError
from shohin.kernels.formats import FORMATS
from shohin.models.checkpoint import Tensor
from shohin.models.files import MAX_HEADER_BYTES, DataFile, read_json, reading

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
PACKED_WORDS = "U32"  # MLX's codes; only their bytes are ever read

_FORMATS = {name: FORMATS[name] for name in ("F32", "F16", "BF16")}
_FORMATS[PACKED_WORDS] = replace(FORMATS["F32"], name=PACKED_WORDS)
_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=8)]
    data_offsets: tuple[_Size, _Size]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def read_safetensors(source: Path, unwanted: tuple[str, ...]) -> tuple[dict[str, Tensor], list[str]]:
    """A folder's or a file's tensors, and the names of those left out for holding an `unwanted` word."""
    tensors: dict[str, Tensor] = {}
    skipped = []
    for path in weight_files(source) if source.is_dir() else [source]:
        with reading(path):
            file = DataFile(path)
            entries, data_start = _read_header(file)
            for name, entry in entries.items():
                if any(word in name for word in unwanted):
                    skipped.append(name)
                elif name in tensors:
                    raise ModelError(f"tensor {name!r} is in another file of this folder too")
                else:
                    tensors[name] = _tensor(name, entry, file, data_start)
    return tensors, skipped


def weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if (folder / INDEX_FILE).exists():
        names = set(read_json(folder / INDEX_FILE, _Index).weight_map.values())
        if not all(name.isprintable() and Path(name).name == name for name in names):
            raise ModelError(f"{folder / INDEX_FILE}: it names a file outside its folder")
        return [folder / name for name in sorted(names)]
    if paths := sorted(folder.glob("[!.]*.safetensors")):
        return paths
    raise ModelError(f"{folder}: there is no .gguf or .safetensors file here")


def _read_header(file: DataFile) -> tuple[dict[str, _Entry], int]:
    length = int.from_bytes(file.stream.read(8), "little")
    if not 0 < length <= MAX_HEADER_BYTES:
        raise ModelError("not a safetensors file")
    file.require(8 + length)
    fields = msgspec.json.decode(file.stream.read(length), type=dict[str, msgspec.Raw])
    fields.pop("__metadata__", None)
    entries = {name: msgspec.json.decode(field, type=_Entry) for name, field in fields.items()}
    file.require(8 + length + max((entry.data_offsets[1] for entry in entries.values()), default=0))
    return entries, 8 + length


def _tensor(name: str, entry: _Entry, file: DataFile, data_start: int) -> Tensor:
    if entry.dtype not in _FORMATS:
        raise ModelError(f"tensor {name!r} has type {entry.dtype!r}, which is not supported")
    form, (start, end) = _FORMATS[entry.dtype], entry.data_offsets
    if not 0 < end - start == form.row_bytes(math.prod(entry.shape)):
        raise ModelError(f"corrupt: tensor {name!r} has {end - start} bytes for shape {entry.shape}")
    return Tensor.stored(name, entry.shape, form, file, data_start + start)
