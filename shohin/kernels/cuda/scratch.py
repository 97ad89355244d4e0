"""The forms in which tensors pass between kernels, and their buffers, which serve steps of every shape."""

from collections.abc import Iterator
from typing import NamedTuple

from shohin.kernels.batch import Limits
from shohin.kernels.cuda.arithmetic import Products
from shohin.kernels.cuda.kernels import ceil_div, round_up
from shohin.kernels.cuda.parameters import matrices
from shohin.kernels.cuda.tiles import TILE_COLUMNS, TILE_ROWS
from shohin.kernels.cuda.tiling import MAX_BLOCK_TOKENS, PLAIN, Finishing
from shohin.kernels.layers import Attention, DeltaNet, Linear, Norm
from shohin.kernels.trace import Node


class Buffer(NamedTuple):
    """Tensors share a buffer only if they have the same form and width, so its padding stays zero."""

    form: str  # a field of `Output` in activations.cuh, or "gates" or "refinished"
    width: int
    size: int
    number: int  # the trace's


class Forms(NamedTuple):
    """What is written of one tensor."""

    buffers: dict[str, Buffer]
    norm: Norm | None = None  # that its operands are made for
    finishing: Finishing = PLAIN  # that the kernel which writes it does

    def form_of(self, finishing: Finishing) -> str:
        """A second finishing costs a launch before each product that wants it."""
        if finishing == PLAIN:
            return "operands"
        return "finished" if finishing == self.finishing else "refinished"


def with_copies(nodes: list[Node]) -> list[Node]:
    """The same trace, changed so that the kernel which writes a tensor can write all of its operands.

    Where it cannot, a linear layer reads a copy, at the price of a launch. A decoder's blocks need none.
    """
    result, spare = [], 1 + max(node.buffer for node in nodes)
    for node in nodes:
        if (source := node.source) and _needs_copy(node, source):
            node.source = copy = Node(None, source.width, source, None, source.drawn, spare)
            copy.readers = [node]
            source.readers = [copy, *(each for each in source.readers if source in each.inputs)]
            result.append(copy)
        result.append(node)
    return result


def forms_of(node: Node, limits: Limits, products: Products) -> Forms:
    """The logits, which no node reads, get no buffer here: they outlive the step."""
    rows = round_up(limits.draws if node.drawn else limits.tokens, MAX_BLOCK_TOKENS)
    buffers = {}

    def need(form: str, width: int, row_bytes: int) -> None:
        buffers[form] = Buffer(form, width, rows * row_bytes, node.buffer)

    layers = list(_products(node))
    wanted = [matrix.finishing(products) for layer in layers for matrix in matrices(layer)]
    first = next((each for each in wanted if each != PLAIN), PLAIN)
    forms = Forms(buffers, layers[0].norm if layers else None, first)
    is_read = any(each.residual is node or not isinstance(each.layer, Linear) for each in node.readers)
    if is_read or forms.finishing != PLAIN or node.source is None:  # an embedding starts as values
        need("values", node.width, 4 * node.width)
    if isinstance(node.layer, Linear) and node.layer.gated and len(matrices(node.layer)) > 1:
        need("gates", node.width, 4 * node.width)
    for finishing in wanted:
        need(forms.form_of(finishing), node.width, 2 * round_up(node.width, TILE_COLUMNS))
    if forms.norm or any(copies_squares(each) and _is_normed(each) for each in node.readers):
        need("squares", square_parts(node), 4 * round_up(square_parts(node), 4))
    return forms


def square_parts(node: Node) -> int:
    """How many partial sums of squares the node's kernels write for a token."""
    if isinstance(node.layer, Linear):
        return sum(ceil_div(matrix.rows, TILE_ROWS) for matrix in matrices(node.layer))
    return square_parts(node.inputs[0]) if copies_squares(node) else node.width // 32


def copies_squares(node: Node) -> bool:
    """Rows that are picked out of a product keep its sums, since new ones would round otherwise."""
    return node.layer is None and isinstance(node.inputs[0].layer, Linear)


def _is_normed(node: Node) -> bool:
    return any(layer.norm for layer in _products(node))


def _products(node: Node) -> Iterator[Linear]:
    return (each.layer for each in node.readers if each.source is node and isinstance(each.layer, Linear))


def _needs_copy(node: Node, source: Node) -> bool:
    if not isinstance(node.layer, Linear):
        return False
    sums_no_squares = isinstance(source.layer, Attention | DeltaNet)
    return (
        node.layer.norm is not next(_products(source)).norm  # operands carry the gains of one norm
        or (node.layer.norm is not None and sums_no_squares)
        or node.residual is source  # it would overwrite the operands that it reads
    )
