"""All the memory that a network needs on the device, worked out before any of it is taken."""

import ctypes
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cache

from shohin.errors import BackendError
from shohin.kernels.backend import Network
from shohin.kernels.batch import Limits
from shohin.kernels.cuda import tiling
from shohin.kernels.cuda.arithmetic import Arithmetic
from shohin.kernels.cuda.device import CudaDevice
from shohin.kernels.cuda.kernels import ceil_div, record, round_up
from shohin.kernels.cuda.parameters import Matrix, all_matrices
from shohin.kernels.cuda.scratch import forms_of, with_copies
from shohin.kernels.cuda.step import Geometry
from shohin.kernels.cuda.tiles import TILE_COLUMNS
from shohin.kernels.kv import PAGE_ALIGNMENT, pages_for
from shohin.kernels.layers import Attention, DeltaNet, Linear
from shohin.kernels.trace import TakeHidden, embedding_of, hidden_node, trace
from shohin.kernels.weights import Weight

Stored = Callable[[Weight], Weight]  # gives the same matrix in the layout that the device is to hold

ATTENTION_BLOCKS = 4  # for each multiprocessor, beyond which contexts are not split further
_SPARE_PAGES = 4  # for steps that run ahead
_GRANULE = 2 << 20  # in which the driver hands out memory


def as_given(weight: Weight) -> Weight:
    return weight


class Blueprint:
    """There are two sides of results, since a step may be queued before the last one's are read."""

    def __init__(
        self,
        device: CudaDevice,
        arithmetic: Arithmetic,
        network: Network,
        limits: Limits,
        stored: Stored = as_given,
        lent: Collection[Matrix] = (),
    ) -> None:
        self.device, self.arithmetic, self.limits = device, arithmetic, limits
        self.kv, self.vocab_size = network.kv_shape, network.vocab_size
        self.traces = {flag: with_copies(trace(network, all_drawn=flag)) for flag in (False, True)}
        self.stored = stored = cache(stored)
        for node in (*self.traces[False], *self.traces[True]):
            if isinstance(node.layer, Weight):
                node.layer = stored(node.layer)
            elif isinstance(node.layer, Linear):
                node.layer = replace(node.layer, weights=tuple(map(stored, node.layer.weights)))
        self.forms = {
            node: forms_of(node, limits, arithmetic.products)
            for nodes in self.traces.values()
            for node in nodes
        }
        self.matrices = [matrix for matrix in all_matrices(self.traces[True]) if matrix not in lent]
        heads = {node.layer.heads for node in self.traces[True] if isinstance(node.layer, Attention)}
        if len(heads) != 1:
            raise BackendError("the CUDA back end needs the same number of heads in every layer")
        self.geometry = Geometry(heads.pop() // self.kv.heads, self.kv.slot_pages)
        self.most_segments = tiling.segments(pages_for(limits.context))
        self.side_draws = limits.draws, min(limits.draws, limits.spans)
        first, embedding = self.traces[True][0], embedding_of(self.traces[True])
        self.embedded = self.forms[embedding].buffers["values"]
        self.taken = self.forms[first].buffers["values"] if isinstance(first.layer, TakeHidden) else None
        self.hidden = hidden_node(self.traces[False])
        first_spare, page_bytes = round_up(limits.kv_bytes, PAGE_ALIGNMENT), self.kv.page_bytes
        self.spare_pages = range(first_spare, first_spare + _SPARE_PAGES * page_bytes, page_bytes)
        self.buffers = dict(self._buffers())

    @property
    def weight_bytes(self) -> int:
        return sum(matrix.size for matrix in self.matrices)

    @property
    def buffer_bytes(self) -> int:
        """With what the driver adds to each, and to the weights and the pool."""
        spare_bytes = self.spare_pages.stop - self.limits.kv_bytes
        return sum(round_up(size, _GRANULE) for size in (*self.buffers.values(), spare_bytes)) + 2 * _GRANULE

    def _buffers(self) -> Iterator[tuple[object, int]]:
        limits, nodes = self.limits, self.traces[True]
        yield from ((each, each.size) for forms in self.forms.values() for each in forms.buffers.values())
        yield "step", self.geometry.step_bytes(limits)
        yield "tallies", 4 * limits.tokens * ceil_div(max(node.width for node in nodes[:-1]), TILE_COLUMNS)

        split_teams = ATTENTION_BLOCKS * self.device.multiprocessors // 2
        key_heads = max(node.layer.key_heads if isinstance(node.layer, DeltaNet) else 0 for node in nodes)
        partial_rows = split_teams * self.most_segments * tiling.SHORT_PIECE_ROWS
        yield "partials", 4 * partial_rows * (self.kv.head_size + 2)
        yield "arrivals", 4 * max(split_teams, limits.spans * key_heads)

        chunks = limits.draws * ceil_div(self.vocab_size, tiling.CHUNK)
        yield "scores", 4 * chunks * tiling.CHUNK
        yield "chunks", chunks * ctypes.sizeof(record("Chunk"))
        yield "drawn", 4 * limits.draws
        for side, draws in enumerate(self.side_draws):
            yield ("logits", side), 4 * draws * self.vocab_size
            rows = draws if side or self.hidden.drawn else limits.tokens  # a step ahead draws for every token
            yield ("hidden", side), 4 * rows * self.hidden.width
