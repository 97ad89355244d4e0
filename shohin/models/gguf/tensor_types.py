"""From a tensor's type id to its format. Forks of ggml gave some ids several meanings."""

import itertools
import math
from dataclasses import replace

import numpy as np

from shohin.errors import ModelError
from shohin.kernels.formats import FORMATS, Format
from shohin.models.files import DataFile
from shohin.models.gguf.header import Entry, Header, align

TYPE_NAMES = {
    0: "F32",
    1: "F16",
    2: "Q4_0",
    3: "Q4_1",
    6: "Q5_0",
    7: "Q5_1",
    8: "Q8_0",
    9: "Q8_1",
    10: "Q2_K",
    11: "Q3_K",
    12: "Q4_K",
    13: "Q5_K",
    14: "Q6_K",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    20: "IQ4_NL",
    21: "IQ3_S",
    22: "IQ2_S",
    23: "IQ4_XS",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    30: "BF16",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    34: "TQ1_0",
    35: "TQ2_0",
    39: "MXFP4",
    40: "NVFP4",
    41: "Q1_0",
    42: "Q2_0",
    43: "F8_E4M3",
    44: "F8_E5M2",
    142: "Q2_0_G128",
    143: "PTQ1_0",
    144: "PQ1_0",
    145: "PQ2_0M",
}
TYPE_IDS = {name: type_id for type_id, name in TYPE_NAMES.items()} | {"TQ2_0_G128": 42}

_TERNARY_ID = 42
_TERNARY_READINGS = [FORMATS[name] for name in ("Q2_0", "Q2_0_G128", "TQ2_0_G128")]
_CONTESTED_IDS = {42, 43, 44, 142, 143}  # told apart by their sizes
_SAMPLED_TENSORS, _SAMPLED_BLOCKS = 8, 256

# OxiBonsai keeps TQ2_0's codes in column order, where ggml strides them.
_OXIBONSAI_TQ2_0 = replace(
    FORMATS["TQ2_0_G128"],
    name="TQ2_0 (OxiBonsai)",
    layout=replace(FORMATS["TQ2_0_G128"].layout, block=256),
    record=np.dtype([("qs", "u1", 64), ("d", "<f2")]),
)


def resolve_formats(header: Header, file: DataFile, entries: list[Entry]) -> dict[int, Format]:
    """The format of each type id among `entries`, once each entry is known to lie within the file."""
    version = header.metadata.get("general.quantization_version")
    marker = version.upper() if isinstance(version, str) else None  # only OxiBonsai writes a string
    readings = {entry.type_id: _readings(entry, marker) for entry in entries}
    choices = [dict(zip(readings, each, strict=True)) for each in itertools.product(*readings.values())]
    if contested := [entry for entry in entries if entry.type_id in _CONTESTED_IDS]:
        choices = [choice for choice in choices if _explains_offsets(header, contested, choice)]
        if not choices:
            name, type_id = contested[0].name, contested[0].type_id
            raise ModelError(
                f"tensor {name!r} has type {type_id}, but not the size of {TYPE_NAMES[type_id]} in blocks; "
                "another variant of ggml wrote it, and that is not supported"
            )
    formats = choices[0] if len(choices) == 1 else _choose_by_data(header, file, entries, choices, marker)
    _check_extents(header, file, entries, formats)
    return formats


def _readings(entry: Entry, marker: str | None) -> list[Format]:
    name = TYPE_NAMES.get(entry.type_id, "unknown")
    if name not in FORMATS:
        raise ModelError(f"tensor {entry.name!r} has type {entry.type_id} ({name}), which is not supported")
    if marker is not None:
        if name == "Q4_0" or name.endswith("_K") or (name, marker) == ("Q1_0", "Q1_0G128"):
            raise ModelError(
                f"tensor {entry.name!r} is {name} from OxiBonsai's exporter, whose bits differ from ggml's; "
                "convert the model again from its original weights"
            )
        if name == "TQ2_0":
            return [_OXIBONSAI_TQ2_0]
    return _TERNARY_READINGS if entry.type_id == _TERNARY_ID else [FORMATS[name]]


def _size(entry: Entry, form: Format) -> int:
    return math.prod(entry.shape[:-1]) * form.row_bytes(entry.shape[-1])


def _explains_offsets(header: Header, entries: list[Entry], formats: dict[int, Format]) -> bool:
    """Whether each of `entries` ends where the next tensor starts. Some writers pad and some do not."""
    following = {entry: after.offset for entry, after in itertools.pairwise(header.entries)}
    for entry in entries:
        form = formats[entry.type_id]
        end = entry.offset + _size(entry, form)
        if entry.shape[-1] % form.block_size:
            return False
        if following.get(entry, end) not in (end, align(end, header.alignment)):
            return False
    return True


def _choose_by_data(
    header: Header, file: DataFile, entries: list[Entry], choices: list[dict[int, Format]], marker: str | None
) -> dict[int, Format]:
    """Read with the wrong layout, a ternary tensor shows codes of 3 and scales that no encoder writes."""
    _check_extents(header, file, entries, choices[-1])  # the smallest reading
    sample = [entry for entry in entries if entry.type_id == _TERNARY_ID][:_SAMPLED_TENSORS]
    passing = [
        choice
        for choice in choices
        if all(_looks_ternary(header, file, entry, choice[_TERNARY_ID]) for entry in sample)
    ]
    if len({choice[_TERNARY_ID].block_size for choice in passing}) != 1:
        raise ModelError(
            f"tensor {sample[0].name!r} has type 42, but its data fits no one layout of that type"
        )
    return passing[-1] if marker is not None else passing[0]


def _looks_ternary(header: Header, file: DataFile, entry: Entry, form: Format) -> bool:
    start, size = header.data_start + entry.offset, form.record.itemsize
    count = min(_SAMPLED_BLOCKS, _size(entry, form) // size, (file.size - start) // size)
    records = file.read_rows(start, size, 0, count).view(form.record)
    codes, scales = records["qs"], records["d"]
    return not (codes & codes >> 1 & 0x55).any() and bool((np.isfinite(scales) & (scales >= 0)).all())


def _check_extents(header: Header, file: DataFile, entries: list[Entry], formats: dict[int, Format]) -> None:
    end = 0
    for entry in entries:
        form = formats[entry.type_id]
        if entry.shape[-1] % form.block_size:
            raise ModelError(f"corrupt: the rows of tensor {entry.name!r} are not whole {form.name} blocks")
        if entry.offset < end:
            raise ModelError(f"corrupt: tensor {entry.name!r} overlaps the one before it")
        end = entry.offset + _size(entry, form)
    if entries:
        file.require(header.data_start + end)
