"""The networks that the GPU back ends run: attention of the plain kind, and matrices that are not rotated."""

from collections.abc import Iterator

from shohin.errors import BackendError
from shohin.kernels.backend import Network
from shohin.kernels.layers import Attention, DeltaNet, Linear
from shohin.kernels.trace import Node, trace
from shohin.kernels.weights import Weight


def dense_trace(network: Network, backend: str) -> list[Node]:
    nodes = trace(network)
    if lacking := dict.fromkeys(feature for node in nodes for feature in _beyond_dense(node.layer)):
        raise BackendError(f"the {backend} back end cannot run this model's {', '.join(lacking)}")
    return nodes


def _beyond_dense(layer: Weight | Linear | Attention | DeltaNet | None) -> Iterator[str]:
    match layer:
        case Weight() if layer.rotation:
            yield "rotated weights"
        case Linear():
            for weight in layer.weights:
                yield from _beyond_dense(weight)
        case Attention():
            if layer.gated:
                yield "gated attention"
            if 2 * len(layer.rope.frequencies) < layer.head_size:
                yield "partial rope"
        case DeltaNet():
            yield "recurrent layers"
