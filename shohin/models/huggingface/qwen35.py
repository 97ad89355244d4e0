"""What is particular to Qwen3.5 in a folder: its recurrent layers' sizes, and how it stores small tensors."""

from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from shohin.models.checkpoint import Count, Recurrence, Tensor, recurrent_layers

# With the values that transformers takes for absent keys.
DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
}


class _Fields(msgspec.Struct):
    num_hidden_layers: Count
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Count = 4
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_conv_kernel_dim: Annotated[int, msgspec.Meta(gt=1)] = 4  # one tap would hide whose layout it is


def read_recurrence(values: dict[str, Any]) -> Recurrence:
    fields = msgspec.convert(values, _Fields, strict=False)
    listed = (
        None if fields.layer_types is None else [kind == "linear_attention" for kind in fields.layer_types]
    )
    return Recurrence(
        layers=recurrent_layers(fields.num_hidden_layers, listed, fields.full_attention_interval),
        key_heads=fields.linear_num_key_heads,
        value_heads=fields.linear_num_value_heads,
        key_size=fields.linear_key_head_dim,
        value_size=fields.linear_value_head_dim,
        taps=fields.linear_conv_kernel_dim,
    )


def as_in_gguf(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Hugging Face stores most gains less one. MLX adds the one when it transposes the convolution."""
    convolutions = [tensor for name, tensor in tensors.items() if name.endswith("ssm_conv1d.weight")]
    is_from_mlx = any(tensor.shape[-1:] == (1,) for tensor in convolutions)
    converted = {}
    for name, tensor in tensors.items():
        shape, floats = tensor.shape, tensor.weight.to_floats
        if name.endswith("ssm_conv1d.weight") and len(shape) == 3 and shape[2 if is_from_mlx else 1] == 1:
            tensor = tensor.holding(floats().reshape(shape[0], -1))
        elif name.endswith("ssm_a") and len(shape) == 1:
            with np.errstate(over="ignore"):
                tensor = tensor.holding(-np.exp(floats()[0]))
        elif name.endswith("norm.weight") and len(shape) == 1 and not (is_from_mlx or "ssm_norm" in name):
            tensor = tensor.holding(floats()[0] + 1)
        converted[name.replace("ffn_norm", "post_attention_norm")] = tensor
    return converted
