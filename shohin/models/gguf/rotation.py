"""The `prism.hadamard` keys, which say which matrices are stored rotated, and by what."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, Final, Literal

import msgspec
import numpy as np

from shohin.errors import ModelError
from shohin.kernels.rotation import Rotation
from shohin.kernels.weights import Floats
from shohin.models.checkpoint import Checkpoint, Count, Tensor, is_matrix
from shohin.models.gguf.header import small_arrays_as_lists

_PREFIX = "prism.hadamard."
_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_TRANSFORM: Final = "normalized-sylvester-walsh-hadamard"
_AXIS: Final = "input-last-dimension"
GROUPED_KEY = _PREFIX + "gdn_v_grouped"  # a rotated ssm_out has its columns in Hugging Face's order


class _Keys(msgspec.Struct, rename=lambda name: _PREFIX + name):
    version: int  # 2 is for a rotated embedding that is also the head
    block_size: Count
    transform: Literal["normalized-sylvester-walsh-hadamard"]
    axis: Literal["input-last-dimension"]
    sign_mode: Literal["explicit", "identity"]
    weight_names: list[str]
    inverse_weight_names: list[Literal["token_embd.weight"]] = []
    sign_widths: list[Count] = []
    tied_output: bool = False
    gdn_v_grouped: bool = False


def with_rotations(tensors: dict[str, Tensor], metadata: Mapping[str, Any]) -> dict[str, Tensor]:
    values = {key: value for key, value in metadata.items() if key.startswith(_PREFIX)}
    if not values:
        return tensors
    keys = _read_keys(values, tensors)
    signs = _signs_by_width(keys, values.get(_PREFIX + "sign_values"))

    @cache
    def rotation(width: int) -> Rotation:
        if keys.sign_mode == "explicit" and width not in signs:
            raise ModelError(f"{_PREFIX}sign_widths has no sign vector for the width {width}")
        return Rotation(keys.block_size, signs[width] if signs else np.ones(width, np.float32))

    rotated = dict(tensors)
    for name in (*keys.weight_names, *keys.inverse_weight_names):
        if name not in tensors or not is_matrix(name, tensors[name]):
            raise ModelError(f"{_PREFIX}weight_names has {name[:80]!r}, which is no matrix of this model")
        weight = tensors[name].weight
        rotated[name] = replace(tensors[name], weight=replace(weight, rotation=rotation(weight.columns)))
    return rotated


def rotation_metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    rotations = {name: each for name, t in checkpoint.tensors.items() if (each := t.weight.rotation)}
    if not rotations:
        return {}
    by_width = {len(each.signs): each for each in rotations.values()}
    if len(by_width) < len(set(rotations.values())) or len({each.block for each in by_width.values()}) > 1:
        raise ModelError("GGUF cannot describe its rotation, with one block size and one sign vector a width")
    is_tied = _EMBEDDING in rotations and _HEAD not in checkpoint.tensors
    recurrence, widths = checkpoint.config.recurrence, sorted(by_width)
    grouped = recurrence.layers - recurrence.tiled if recurrence else ()
    keys = {
        "version": 2 if is_tied else 1,
        "tied_output": is_tied,
        "block_size": by_width[widths[0]].block,
        "transform": _TRANSFORM,
        "axis": _AXIS,
        "sign_mode": "explicit",
        "sign_widths": np.array(widths, np.int32),
        "sign_values": np.concatenate([by_width[width].signs for width in widths]).astype(np.int32),
        "weight_names": [name for name in rotations if name != _EMBEDDING],
        "inverse_weight_names": [name for name in rotations if name == _EMBEDDING],
        "gdn_v_grouped": any(f"blk.{layer}.ssm_out.weight" in rotations for layer in grouped),
    }
    return {_PREFIX + key: value for key, value in keys.items()}


def _read_keys(values: dict[str, Any], tensors: dict[str, Tensor]) -> _Keys:
    version = values.get(_PREFIX + "version")
    if isinstance(version, int) and version not in (1, 2):  # first, as a later one may have other keys
        raise ModelError(f"{_PREFIX}version {version} is not supported; versions 1 and 2 are")
    keys = msgspec.convert(small_arrays_as_lists(values), _Keys)
    if not keys.weight_names or _EMBEDDING in keys.weight_names:
        raise ModelError(f"{_PREFIX}weight_names must name some matrices, and not the embedding")
    is_tied = bool(keys.inverse_weight_names) and _HEAD not in tensors
    if (keys.version, keys.tied_output) != (2 if is_tied else 1, is_tied):
        raise ModelError(
            f"{_PREFIX}version is {keys.version} and tied_output is {str(keys.tied_output).lower()}, but "
            f"the head is {'' if is_tied else 'not '}a rotated embedding"
        )
    return keys


def _signs_by_width(keys: _Keys, values: object) -> dict[int, Floats]:
    if keys.sign_mode == "identity":
        return {}
    widths, count = keys.sign_widths, len(values) if isinstance(values, np.ndarray) else 0
    if not isinstance(values, np.ndarray) or count != sum(widths):
        raise ModelError(f"{_PREFIX}sign_values has {count:,} signs where its widths need {sum(widths):,}")
    if len(set(widths)) < len(widths):
        raise ModelError(f"{_PREFIX}sign_widths has a width twice")
    with np.errstate(over="ignore"):
        return dict(zip(widths, np.split(values.astype(np.float32), np.cumsum(widths)), strict=False))
