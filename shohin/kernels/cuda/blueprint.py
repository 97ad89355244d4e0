"""From a network and a step's shape to the kernel launches that compute it."""

import ctypes
import math
from collections.abc import Iterator
from typing import NamedTuple

from shohin.errors import BackendError
from shohin.kernels.backend import Network, Progress
from shohin.kernels.batch import Limits
from shohin.kernels.cuda import tiling
from shohin.kernels.cuda.device import CudaDevice, Queue
from shohin.kernels.cuda.kernels import Launch, ceil_div, record, round_up
from shohin.kernels.cuda.parameters import Matrix, Parameters, all_matrices, matrices
from shohin.kernels.cuda.scratch import forms_of, square_parts, with_copies
from shohin.kernels.cuda.step import Shape, StepWriter, sections
from shohin.kernels.cuda.tiles import TILE_ROWS
from shohin.kernels.dense import require_dense
from shohin.kernels.layers import Attention, Linear
from shohin.kernels.trace import Node, trace
from shohin.kernels.weights import Weight

_ATTENTION_BLOCKS = 4  # for each multiprocessor, beyond which contexts are not split further
_MOST_SPLITS = 32


class Results(NamedTuple):
    """The addresses at which a step leaves what the host may ask for."""

    logits: int
    tokens: int  # in shared memory


def check(network: Network) -> None:
    nodes = trace(network)
    require_dense((node.layer for node in nodes), "CUDA")
    if len({node.layer.heads for node in nodes if isinstance(node.layer, Attention)}) != 1:
        raise BackendError("the CUDA back end needs the same number of heads in every layer")


class Blueprint:
    """Knows what memory a network needs. Once `load` has filled it, it can lay out a step of any shape."""

    def __init__(self, device: CudaDevice, network: Network, limits: Limits) -> None:
        self._device = device
        self._limits = limits
        self._vocab_size = network.vocab_size
        self._traces = {flag: with_copies(trace(network, all_drawn=flag)) for flag in (False, True)}
        self._forms = {node: forms_of(node, limits) for nodes in self._traces.values() for node in nodes}
        heads = next(node.layer.heads for node in self._traces[True] if isinstance(node.layer, Attention))
        self._kv = kv = network.kv_shape
        self.sharing = heads // kv.heads
        self._attend_short, self._store, self._attend_long = tiling.attention_kernels(kv, heads)

        chunks = limits.draws * ceil_div(network.vocab_size, tiling.CHUNK)
        teams = _ATTENTION_BLOCKS * device.multiprocessors
        self._sizes: dict[object, int] = {
            "scores": 4 * chunks * tiling.CHUNK,
            "chunks": chunks * ctypes.sizeof(record("Chunk")),
            "drawn": 4 * limits.draws,
            "partials": 4 * teams * tiling.SHORT_PIECE_ROWS * (kv.head_size + 2),
            "arrivals": 4 * teams,
        }
        self._sizes.update(
            (each, each.size) for forms in self._forms.values() for each in forms.buffers.values()
        )

    @property
    def weight_bytes(self) -> int:
        return sum(matrix.size for matrix in all_matrices(self._traces[True]))

    @property
    def scratch_bytes(self) -> int:
        return sum(self._sizes.values())

    def load(self, queue: Queue, writer: StepWriter, pool: int, progress: Progress) -> None:
        self._step, self._pool = writer.address, pool
        self._addresses = {key: queue.allocate(size) for key, size in self._sizes.items()}
        wanted = all_matrices(self._traces[True])
        self._parameters = Parameters(queue, self._device.multiprocessors, wanted, progress)

    def forward(self, shape: Shape, results: Results) -> list[Launch]:
        launches: list[Launch] = []
        for node in self._traces[shape.all_drawn]:
            if node.drawn and not shape.draws:
                continue
            output = self._output(node, results)
            match node.layer:
                case Weight():
                    launches.append(self._embed(node.layer, output, shape))
                case Linear():
                    launches += self._linear(node, node.layer, output, shape)
                case Attention():
                    launches += self._attend(node, node.layer, output, shape)
                case None:
                    launches.append(self._gather(node, output, shape))
        return launches

    def sampling(self, shape: Shape, results: Results) -> list[Launch]:
        if not shape.draws:
            return []
        arguments = record("Sample")(
            count=self._count("draws"),
            draws=self._step + sections(shape).draws,
            logits=results.logits,
            vocab_size=self._vocab_size,
            drawn_on_host=results.tokens,
            **{name: self._addresses[name] for name in ("scores", "chunks", "drawn")},
        )
        block_logits = tiling.SUMMARISE.threads // 32 * tiling.CHUNK
        grid = ceil_div(self._vocab_size, block_logits), shape.draws, 1
        return [
            Launch(tiling.SUMMARISE, grid, arguments),
            Launch(tiling.CHOOSE, (shape.draws, 1, 1), arguments),
        ]

    def whole(self, shape: Shape, results: Results) -> list[Launch]:
        return self.forward(shape, results) + self.sampling(shape, results)

    def _count(self, name: str) -> int:
        return self._step + 4 * Shape._fields.index(name)

    def _buffer(self, node: Node | None, form: str) -> int:
        buffer = self._forms[node].buffers.get(form) if node else None
        return self._addresses[buffer] if buffer else 0

    def _output(self, node: Node, results: Results) -> ctypes.Structure:
        if node is self._traces[False][-1] or node is self._traces[True][-1]:
            return record("Output")(values=results.logits, width=node.width)
        norm = self._forms[node].norm
        return record("Output")(
            **{form: self._buffer(node, form) for form in ("values", "operands", "squares")},
            gain=self._parameters.operand_gain(norm) if norm else 0,
            width=node.width,
            parts=round_up(square_parts(node), 4),
        )

    def _embed(self, table: Weight, output: ctypes.Structure, shape: Shape) -> Launch:
        matrix = Matrix((table,))
        arguments = record("Embed")(
            tokens=self._count("tokens"),
            ids=self._step + sections(shape).ids,
            drawn=self._addresses["drawn"],
            weights=self._parameters.matrix(matrix),
            output=output,
        )
        return Launch(tiling.embed_kernel(matrix.format), (shape.tokens, 1, 1), arguments)

    def _linear(self, node: Node, layer: Linear, output: ctypes.Structure, shape: Shape) -> Iterator[Launch]:
        assert node.source is not None
        count = "draws" if node.drawn else "tokens"
        tokens, gates = getattr(shape, count), self._buffer(node, "gates")
        column = part = 0
        for index, matrix in enumerate(matrices(layer)):
            launch = self._parameters.product(
                matrix,
                tokens,
                tokens=self._count(count),
                operands=self._buffer(node.source, "operands"),
                bias=self._parameters.bias(layer),
                residual=self._buffer(node.residual, "values"),
                first_column=0 if gates else column,
                first_part=part,
                output=record("Output")(values=gates, width=node.width) if gates and not index else output,
                gates=gates if index else 0,
            )
            if layer.norm is not None:
                arguments = launch.arguments
                arguments.squares = self._buffer(node.source, "squares")
                arguments.parts = round_up(square_parts(node.source), 4)
                arguments.inverse_width = 1 / layer.columns
                arguments.epsilon = layer.norm.epsilon
                arguments.gain_scale = self._parameters.gain_scale(layer.norm)
            yield launch
            column, part = column + matrix.rows, part + ceil_div(matrix.rows, TILE_ROWS)

    def _attend(
        self, node: Node, layer: Attention, output: ctypes.Structure, shape: Shape
    ) -> Iterator[Launch]:
        at = sections(shape)

        def arguments(pieces: str) -> ctypes.Structure:
            return record("Attend")(
                count=self._count(pieces),
                pieces=self._step + getattr(at, pieces),
                pages=self._step + at.pages,
                pool=self._pool,
                layer=layer.layer,
                qkv=self._buffer(node.source, "values"),
                query_gain=self._parameters.gain(layer.query_norm),
                key_gain=self._parameters.gain(layer.key_norm),
                query_epsilon=layer.query_norm.epsilon if layer.query_norm else 0,
                key_epsilon=layer.key_norm.epsilon if layer.key_norm else 0,
                turns=self._parameters.turns(layer.rope),
                magnitude=layer.rope.magnitude,
                score_scale=math.log2(math.e) / math.sqrt(layer.head_size),
                partials=self._addresses["partials"],
                arrivals=self._addresses["arrivals"],
                output=output,
            )

        if shape.long_pieces:
            yield Launch(self._store, (shape.long_pieces, layer.kv_heads, 2), arguments("long_pieces"))
            yield Launch(self._attend_long, (shape.long_pieces, layer.kv_heads, 1), arguments("long_pieces"))
        if shape.short_pieces:
            room = _ATTENTION_BLOCKS * self._device.multiprocessors // (shape.short_pieces * layer.kv_heads)
            grid = shape.short_pieces, layer.kv_heads, max(1, min(room, _MOST_SPLITS))
            yield Launch(self._attend_short, grid, arguments("short_pieces"))

    def _gather(self, node: Node, output: ctypes.Structure, shape: Shape) -> Launch:
        """Pick out the drawn rows, or copy them all."""
        assert node.source is not None
        count = "draws" if node.drawn else "tokens"
        arguments = record("Gather")(
            count=self._count(count),
            rows=0 if node.drawn == node.source.drawn else self._step + sections(shape).drawn_rows,
            values=self._buffer(node.source, "values"),
            output=output,
        )
        return Launch(tiling.GATHER, (getattr(shape, count), 1, 1), arguments)
