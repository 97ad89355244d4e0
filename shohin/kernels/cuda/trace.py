"""A network's forward pass as a list of operations, each knowing in what form its result is wanted."""

from dataclasses import dataclass

from shohin.errors import BackendError
from shohin.kernels.backend import Network
from shohin.kernels.layers import Attention, Linear
from shohin.kernels.weights import Weight


@dataclass(eq=False)
class Node:
    """An operation and the tensor that it makes."""

    layer: Weight | Linear | Attention | None  # None keeps the drawn rows
    width: int
    source: "Node | None" = None
    residual: "Node | None" = None
    drawn: bool = False  # it has a row for each draw, not for each token
    wants_values: bool = False  # as float32
    reader: Linear | None = None  # whose operands it is


def trace(network: Network, *, all_drawn: bool) -> list[Node]:
    """With `all_drawn`, every token has a draw, as in decoding, and no rows need picking out."""
    tracer = _Tracer(all_drawn)
    network.forward(tracer).wants_values = True
    return tracer.nodes


class _Tracer:
    def __init__(self, all_drawn: bool) -> None:
        self.nodes: list[Node] = []
        self._all_drawn = all_drawn

    def embed(self, table: Weight) -> Node:
        return self._add(Node(table, table.columns))

    def linear(self, x: Node, layer: Linear, residual: Node | None = None) -> Node:
        _require(x.reader is None, "one tensor feeds two linear layers")
        _require(layer.norm is None or not isinstance(x.layer, Attention), "a norm follows attention")
        x.reader = layer
        if residual is not None:
            _require(not layer.gated, "a gated layer has a residual")
            residual.wants_values = True
        return self._add(Node(layer, layer.rows, x, residual, x.drawn))

    def attend(self, qkv: Node, layer: Attention) -> Node:
        qkv.wants_values = True
        return self._add(Node(layer, layer.heads * layer.head_size, qkv))

    def keep_drawn(self, x: Node) -> Node:
        if self._all_drawn:
            return x
        x.wants_values = True
        return self._add(Node(None, x.width, x, drawn=True))

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise BackendError(f"the CUDA back end cannot run a network in which {problem}")
