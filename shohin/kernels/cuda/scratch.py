"""The buffers that tensors pass through. They are allotted once, and serve steps of every shape."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shohin.kernels.batch import Limits
from shohin.kernels.cuda.kernels import ceil_div, round_up
from shohin.kernels.cuda.parameters import matrices
from shohin.kernels.cuda.tiles import TILE_COLUMNS, TILE_ROWS
from shohin.kernels.cuda.tiling import MAX_BLOCK_TOKENS
from shohin.kernels.cuda.trace import Node
from shohin.kernels.layers import Linear


class Buffer(NamedTuple):
    """Tensors share a buffer only if they have the same form and width, so its padding stays zero."""

    form: str  # "values", "operands" or "squares" as in activations.cuh, or "gates"
    width: int
    size: int
    number: int = 0


def square_parts(node: Node) -> int:
    """How many partial sums of squares the node's kernels write for a token."""
    if isinstance(node.layer, Linear):
        return sum(ceil_div(matrix.rows, TILE_ROWS) for matrix in matrices(node.layer))
    return node.width // 32


def allot(nodes: Sequence[Node], limits: Limits) -> dict[Node, dict[str, Buffer]]:
    """The buffers of each node by form, reusing those that have been read for the last time.

    The last node, the logits, gets none: they outlive the step.
    """
    last_reader = {read: node for node in nodes for read in (node.source, node.residual)}
    free: defaultdict[Buffer, list[Buffer]] = defaultdict(list)
    made: Counter[Buffer] = Counter()
    allotted: dict[Node, dict[str, Buffer]] = {nodes[-1]: {}}
    for node in nodes[:-1]:
        allotted[node] = {}
        for kind in _needs(node, round_up(limits.tokens, MAX_BLOCK_TOKENS)):
            if not free[kind]:
                free[kind].append(kind._replace(number=made[kind]))
                made[kind] += 1
            allotted[node][kind.form] = free[kind].pop()
        for read in node.source, node.residual:
            if read is not None and last_reader.get(read) is node:
                del last_reader[read]
                for buffer in allotted[read].values():
                    free[buffer._replace(number=0)].append(buffer)
    return allotted


def _needs(node: Node, rows: int) -> list[Buffer]:
    needs = []
    if node.wants_values:
        needs.append(Buffer("values", node.width, 4 * rows * node.width))
    if isinstance(node.layer, Linear) and node.layer.gated and len(matrices(node.layer)) > 1:
        needs.append(Buffer("gates", node.width, 4 * rows * node.width))
    if node.reader is not None:
        needs.append(Buffer("operands", node.width, 2 * rows * round_up(node.width, TILE_COLUMNS)))
        if node.reader.norm is not None:
            parts = square_parts(node)
            needs.append(Buffer("squares", parts, 4 * rows * round_up(parts, 4)))
    return needs
