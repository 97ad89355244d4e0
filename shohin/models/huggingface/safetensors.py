"""Safetensors files. Their own package maps the file and has no bfloat16 for NumPy, so they are read here."""

import math
import re
from collections.abc import Callable, Sequence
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
_WEIGHTS_NAME = re.compile(r"[^./][^/]*\.safetensors")
_SHARD_NAME = re.compile(r"(.*)-\d+-of-(\d{1,9})\.safetensors")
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
    with reading(folder):
        return [
            folder / name for name in weight_names([path.name for path in folder.iterdir()], folder.joinpath)
        ]


def weight_names(names: Sequence[str], get: Callable[[str], Path]) -> list[str]:
    """Which of a folder's or a repository's files hold its weights. `get` gives a file's path by its name.

    Converters often copy the index of the model that they started from, so it counts only if it is right.
    """
    if SINGLE_FILE in names:
        return [SINGLE_FILE]
    indexed = set(read_json(get(INDEX_FILE), _Index).weight_map.values() if INDEX_FILE in names else ())
    if not all(name.isprintable() and Path(name).name == name for name in indexed):
        raise ModelError(f"{INDEX_FILE} names a file outside its folder")
    if indexed and indexed <= set(names):
        return sorted(indexed)
    present = sorted(filter(_WEIGHTS_NAME.fullmatch, names))
    series: dict[tuple[str, int], list[str]] = {}
    for match in filter(None, map(_SHARD_NAME.fullmatch, present)):
        series.setdefault((match[1], int(match[2])), []).append(match[0])
    whole = [shards for (_, count), shards in series.items() if len(shards) >= count]
    if len(whole) > 1:
        raise ModelError(f"no index tells whether the weights start with {whole[0][0]!r} or {whole[1][0]!r}")
    if whole and indexed.isdisjoint(whole[0]):
        return whole[0]
    if not indexed.isdisjoint(present):
        raise ModelError(f"the shard {min(indexed - set(names))!r} is missing")
    if series:
        raise ModelError(f"a shard is missing beside {min(series.values())[0]!r}")
    if not present:
        raise ModelError("there is no .gguf or .safetensors file here")
    return present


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
