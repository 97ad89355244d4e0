"""The memory that a network will take beside its pool: its weights as they are repacked, and a step's arrays.

The arrays can only be estimated, since MLX decides when each is freed.
"""

from collections.abc import Sequence

from shohin.kernels.backend import Footprint, Network
from shohin.kernels.batch import Limits
from shohin.kernels.kv import PAGE_TOKENS, KvShape
from shohin.kernels.layers import Attention, Linear
from shohin.kernels.mlx.attention import FUSED_HEAD_SIZES, TILE_SCORES
from shohin.kernels.mlx.device import MlxDevice
from shohin.kernels.mlx.linear import activation_type, packing_for, stacks_of
from shohin.kernels.mlx.matrices import MLX_TYPES
from shohin.kernels.trace import Node, trace
from shohin.kernels.weights import Coding, Layout, Weight

_LIVE_ROWS = 4  # arrays of float32 as wide as the widest
_LIVE_LOGITS = 2
_LIVE_STATES = 3  # before a step, after it, and after the step that runs ahead


def footprint(device: MlxDevice, network: Network, limits: Limits, beside: Network | None) -> Footprint:
    nodes = trace(network)
    activations = activation_type(device, [weight for node in nodes for weight in node.weights])
    stacks = _stacks(nodes) - _stacks(trace(beside) if beside else ())
    weights = sum(
        weight.rows * weight.columns * _bits(device, weight.in_bit_planes().layout, activations) / 8
        for stack in stacks
        for weight in stack
    )
    rows = _LIVE_ROWS * limits.tokens * max(node.width for node in nodes[:-1])
    logits = _LIVE_LOGITS * limits.draws * network.vocab_size
    kv = network.kv_shape
    return Footprint(int(weights), 4 * (rows + logits + _scores(nodes, limits)) + _state_bytes(kv, limits))


def _stacks(nodes: Sequence[Node]) -> set[tuple[Weight, ...]]:
    stacks = {stack for node in nodes if isinstance(node.layer, Linear) for stack in stacks_of(node.layer)}
    return stacks | {(node.layer,) for node in nodes if isinstance(node.layer, Weight)}


def _bits(device: MlxDevice, layout: Layout, activations: Coding) -> float:
    """For each weight, its share of the scales included."""
    if not layout.block:
        return layout.bits
    if packing := packing_for(device, layout, activations):
        return packing.bits + 2 * 8 * MLX_TYPES[packing.factor_type].size / packing.group
    scales = 8 * MLX_TYPES[layout.scale_type].size / layout.block + (layout.group and 8 / layout.group)
    return layout.bits + (1 + layout.has_offsets) * scales


def _scores(nodes: Sequence[Node], limits: Limits) -> int:
    layers = [node.layer for node in nodes if isinstance(node.layer, Attention)]
    heads = max((layer.heads for layer in layers if layer.head_size not in FUSED_HEAD_SIZES), default=0)
    return min(heads * limits.tokens * limits.context, TILE_SCORES)


def _state_bytes(kv: KvShape, limits: Limits) -> int:
    """A step's own keys and values, one layer's gathered and joined to them, and the slots that it runs."""
    fresh = limits.tokens * kv.page_bytes // PAGE_TOKENS
    gathered = 2 * min(limits.kv_bytes, limits.context * kv.page_bytes // PAGE_TOKENS) // kv.layers
    running = min(limits.spans, max(1, limits.kv_bytes // kv.sequence_bytes(1)))
    return fresh + gathered + _LIVE_STATES * running * kv.slot.pieces * kv.slot.committed_bytes
