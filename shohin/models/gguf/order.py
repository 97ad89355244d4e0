"""Where llama.cpp orders a tensor otherwise than a checkpoint does.

For llama it alternates the rows of each head's two halves. For qwen35 it tiles the value heads, so that
the first of every key head come first, where Hugging Face groups all those of one key head.
"""

import re
from dataclasses import replace

import numpy as np

from shohin.errors import ModelError
from shohin.models.checkpoint import Config, Recurrence, Tensor
from shohin.models.matrices import Order, take_columns, take_rows, transposing

_BLOCK_TENSOR = re.compile(r"blk\.(\d{1,9})\.(\w+)(?:\.weight|\.bias)?")


def from_file_order(name: str, tensor: Tensor, config: Config) -> Tensor:
    order = _file_rows(name, tensor, config)
    return tensor if order is None else _with_rows(tensor, order)


def in_file_order(name: str, tensor: Tensor, config: Config) -> Tensor:
    if (order := _file_rows(name, tensor, config)) is not None:
        return _with_rows(tensor, np.argsort(order))
    module, sizes = _grouped_module(name, config)
    if module == "ssm_out" and sizes and len(tensor.shape) == 2 and not tensor.weight.rotation:
        order = np.argsort(_tiled_places(sizes, sizes.value_size))
        return replace(tensor, weight=take_columns(tensor.weight, order))
    return tensor


def _file_rows(name: str, tensor: Tensor, config: Config) -> Order | None:
    """For each of the checkpoint's rows, its place in the file."""
    rows, size = tensor.shape[0], config.head_size
    if config.architecture == "llama" and re.search(r"attn_[qk]\.(weight|bias)$", name):
        if size < 2 or size % 2 or rows % size:
            raise ModelError(f"tensor {tensor.name!r} does not divide into heads of size {size}")
        return transposing(rows // size, size // 2, 2)
    module, sizes = _grouped_module(name, config)
    if sizes is None:
        return None
    if module in ("attn_qkv", "ssm_conv1d") and rows == sizes.channels:
        first = rows - sizes.values
        return np.concatenate([np.arange(first), first + _tiled_places(sizes, sizes.value_size)])
    if module == "attn_gate" and rows == sizes.values:
        return _tiled_places(sizes, sizes.value_size)
    if module in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt") and rows == sizes.value_heads:
        return _tiled_places(sizes, 1)
    return None  # which leaves a tensor of the wrong size to be refused when the network is assembled


def _grouped_module(name: str, config: Config) -> tuple[str, Recurrence | None]:
    """A tensor's module and its layer's sizes, if grouping has moved that layer's value heads."""
    match, sizes = _BLOCK_TENSOR.fullmatch(name), config.recurrence
    if match and sizes and sizes.key_heads < sizes.value_heads:
        layer = int(match[1])
        if layer in sizes.layers and layer not in sizes.tiled:
            return match[2], sizes
    return "", None


def _tiled_places(sizes: Recurrence, head_size: int) -> Order:
    return transposing(1, sizes.value_heads // sizes.key_heads, sizes.key_heads, head_size)


def _with_rows(tensor: Tensor, order: Order) -> Tensor:
    if len(tensor.shape) == 1:
        return tensor.holding(tensor.weight.to_floats()[0, order])
    return replace(tensor, weight=take_rows(tensor.weight, order))
