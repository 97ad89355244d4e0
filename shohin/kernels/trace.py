"""A network's forward pass as the flat list that every back end reads."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count
from weakref import ref

from shohin.errors import ModelError
from shohin.kernels.backend import Network
from shohin.kernels.kv import KvShape
from shohin.kernels.layers import Attention, DeltaNet, Linear
from shohin.kernels.weights import Weight


class TakeHidden:
    """In a layer's place, where a node's rows are those that the spans bring."""


@dataclass(eq=False)
class Node:
    """An operation, and the tensor that it makes."""

    # A weight embeds, and None keeps the drawn rows.
    layer: Weight | TakeHidden | Linear | Attention | DeltaNet | None
    width: int
    source: "Node | None" = None
    residual: "Node | None" = None
    drawn: bool = False  # it has a row for each draw, not for each token
    buffer: int = 0  # shared by tensors of one shape that are never needed together, and with the residual
    _readers: "list[ref[Node]]" = field(default_factory=list, repr=False)

    @property
    def readers(self) -> "list[Node]":
        """In order; the last one frees it. Held weakly, as a cycle would keep a closed model's file open."""
        return [node for each in self._readers if (node := each())]

    @readers.setter
    def readers(self, nodes: "list[Node]") -> None:
        self._readers = list(map(ref, nodes))

    @property
    def inputs(self) -> "list[Node]":
        return list(dict.fromkeys(node for node in (self.source, self.residual) if node))

    @property
    def weights(self) -> tuple[Weight, ...]:
        if isinstance(self.layer, Linear):
            return self.layer.weights
        return (self.layer,) if isinstance(self.layer, Weight) else ()


def trace(network: Network, *, all_drawn: bool = False) -> list[Node]:
    """The last node is the logits. With `all_drawn`, every token has a draw and no rows need picking out.

    Kernels take raw addresses, so this raises ModelError wherever two layers do not fit together.
    """
    tracer = _Tracer(network.kv_shape, all_drawn)
    logits = network.forward(tracer)
    if logits.width != network.vocab_size:
        raise ModelError(f"the head has {logits.width} rows for {network.vocab_size} tokens")
    _share_buffers(tracer.nodes)
    return tracer.nodes


def embedding_of(nodes: list[Node]) -> Node:
    return next(node for node in nodes if isinstance(node.layer, Weight))


def hidden_node(nodes: list[Node]) -> Node:
    """The last block's result, which nothing overwrites before the next step."""
    node = nodes[-1].inputs[0]
    while node.layer is None:
        node = node.inputs[0]
    return node


class _Tracer:
    def __init__(self, kv: KvShape, all_drawn: bool) -> None:
        self.nodes: list[Node] = []
        self._kv, self._all_drawn = kv, all_drawn

    def embed(self, table: Weight) -> Node:
        return self._add(Node(table, table.columns))

    def take_hidden(self, width: int) -> Node:
        assert not self.nodes, "its rows are written before a step, so no other node may use its buffer first"
        return self._add(Node(TakeHidden(), width))

    def linear(self, x: Node, layer: Linear, residual: Node | None = None) -> Node:
        if residual:
            _check_width(residual, layer.rows)
            if layer.gated:
                raise ModelError("a gated layer cannot add a residual")
        return self._apply(layer, x, residual)

    def attend(self, qkv: Node, layer: Attention) -> Node:
        kv = self._kv
        if (layer.kv_heads, layer.head_size) != (kv.heads, kv.head_size) or not 0 <= layer.layer < kv.layers:
            raise ModelError("a layer's attention does not fit the KV cache")
        return self._apply(layer, qkv)

    def recur(self, x: Node, layer: DeltaNet) -> Node:
        layers = self._kv.slot.pieces // layer.key_heads
        if layer.slot_shape(layers) != self._kv.slot or not 0 <= layer.layer < layers:
            raise ModelError("a recurrent layer does not fit the slot")
        return self._apply(layer, x)

    def keep_drawn(self, x: Node) -> Node:
        return x if self._all_drawn else self._add(Node(None, x.width, x, drawn=True))

    def _apply(self, layer: Linear | Attention | DeltaNet, x: Node, residual: Node | None = None) -> Node:
        _check_width(x, layer.columns)
        return self._add(Node(layer, layer.rows, x, residual, x.drawn))

    def _add(self, node: Node) -> Node:
        for read in node.inputs:
            read.readers += [node]
        self.nodes.append(node)
        return node


def _check_width(node: Node, columns: int) -> None:
    if node.width != columns:
        raise ModelError(f"a layer expects {columns} columns and gets {node.width}")


def _share_buffers(nodes: list[Node]) -> None:
    unused: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
    numbers = count()
    for node in nodes:
        if node.residual:
            if node.residual.readers[-1] is not node:
                raise ModelError("a residual is read again after a layer has added to it")
            node.buffer = node.residual.buffer
        else:
            fitting = unused[node.width, node.drawn]
            node.buffer = fitting.pop() if fitting else next(numbers)
        if (source := node.source) and source.readers[-1] is node and source is not node.residual:
            unused[source.width, source.drawn].append(source.buffer)
