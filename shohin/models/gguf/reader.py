"""Opening a GGUF model, in one file or split over several."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shohin.errors import ModelError
from shohin.models.architectures import check_architecture
from shohin.models.checkpoint import Tensor
from shohin.models.files import DataFile, reading
from shohin.models.gguf.header import Header, read_header
from shohin.models.gguf.tensor_types import resolve_formats

_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_OTHER_MODALITIES = ("v.", "a.", "mm.")  # vision, audio and their projectors


@dataclass(frozen=True)
class Gguf:
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    skipped: list[str]


def split_names(name: str) -> list[str]:
    """The names of all the files of the model that `name` is one file of."""
    if not (match := _SPLIT_NAME.fullmatch(name)):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{index + 1:05}-of-{count}{suffix}" for index in range(int(count))] or [name]


def read_metadata(path: Path) -> dict[str, Any]:
    with reading(path):
        return read_header(DataFile(path)).metadata


def read_gguf(path: Path) -> Gguf:
    paths = [path.with_name(name) for name in split_names(path.name)]
    model = Gguf({}, {}, [])
    for index, part in enumerate(paths):
        with reading(part):
            if len(paths) > 1 and not part.exists():
                raise ModelError(f"part {index + 1} of this model's {len(paths)} is missing")
            file = DataFile(part)
            header = read_header(file)
            _check_place(header.metadata, index, len(paths))
            if index == 0:
                # First, as it explains any strange tensor types.
                check_architecture(str(header.metadata.get("general.architecture")))
                model.metadata.update(header.metadata)
            _add_tensors(model, header, file)
    return model


def _check_place(metadata: dict[str, Any], index: int, count: int) -> None:
    number, total = metadata.get("split.no", 0), metadata.get("split.count", 1)
    if not isinstance(number, int) or not isinstance(total, int):
        raise ModelError("corrupt: split.no and split.count are not integers")
    if (number, total or 1) != (index, count):
        raise ModelError(
            f"it is part {number + 1} of {total}, so its name must end in -{number + 1:05}-of-{total:05}.gguf"
        )


def _add_tensors(model: Gguf, header: Header, file: DataFile) -> None:
    model.skipped.extend(entry.name for entry in header.entries if entry.name.startswith(_OTHER_MODALITIES))
    entries = [entry for entry in header.entries if not entry.name.startswith(_OTHER_MODALITIES)]
    formats = resolve_formats(header, file, entries)
    for name, shape, type_id, offset in entries:
        if name in model.tensors:
            raise ModelError(f"corrupt: tensor {name!r} appears twice")
        model.tensors[name] = Tensor.stored(name, shape, formats[type_id], file, header.data_start + offset)
