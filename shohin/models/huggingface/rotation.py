"""The rotation of Bonsai 2's MLX packs: config.json lists the modules, and each has its signs beside it."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from shohin.errors import ModelError
from shohin.kernels.rotation import Rotation
from shohin.models.checkpoint import Tensor
from shohin.models.inventory import Inventory

ROTATED_TYPE = "prism_hadamard_qwen35"


class _Module(msgspec.Struct):
    path: str
    block: int  # 0 if it is not rotated


class Manifest(msgspec.Struct):
    modules: Annotated[list[_Module], msgspec.Meta(min_length=1)]
    base_model_type: Literal["qwen3_5"] = "qwen3_5"
    tensor_namespace: Literal["mlx-vlm-qwen3_5"] = "mlx-vlm-qwen3_5"
    gdn_activation_layout: Literal["grouped"] = "grouped"


def read_manifest(values: dict[str, Any]) -> Manifest:
    if (version := values.get("schema_version", 2)) != 2:
        raise ModelError(f"schema_version {version!r:.80} of {ROTATED_TYPE} is not supported; version 2 is")
    return msgspec.convert(values, Manifest)


def with_rotations(tensors: dict[str, Tensor], manifest: Manifest) -> dict[str, Tensor]:
    """Signs that the manifest does not account for stay, to be refused when the network is assembled."""
    rotated, inventory = dict(tensors), Inventory(tensors)
    shared: dict[tuple[int, bytes], Rotation] = {}
    for module in manifest.modules:
        if module.block:
            matrix, vector = (f"language_model.{module.path}.{part}" for part in ("weight", "signs"))
            if matrix not in tensors or len(tensors[matrix].shape) != 2:
                raise ModelError(f"the rotated module {module.path[:80]!r} is no matrix of this model")
            weight = tensors[matrix].weight
            signs = inventory.vector(vector, weight.columns)
            rotation = shared.setdefault((module.block, signs.tobytes()), Rotation(module.block, signs))
            rotated[matrix] = replace(tensors[matrix], weight=replace(weight, rotation=rotation))
            del rotated[vector]
    return rotated
