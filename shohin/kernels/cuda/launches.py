"""From a network and a step's shape to the kernel launches that compute it."""

import ctypes
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from shohin.kernels.cuda import tiling
from shohin.kernels.cuda.blueprint import ATTENTION_BLOCKS, Blueprint
from shohin.kernels.cuda.kernels import Launch, ceil_div, record, round_up
from shohin.kernels.cuda.parameters import Matrix, Parameters, matrices
from shohin.kernels.cuda.scratch import copies_squares, square_parts
from shohin.kernels.cuda.step import Shape, sections
from shohin.kernels.cuda.tiles import TILE_ROWS
from shohin.kernels.cuda.tiling import PLAIN, Finishing
from shohin.kernels.layers import Attention, DeltaNet, Linear
from shohin.kernels.trace import Node, TakeHidden, hidden_node
from shohin.kernels.weights import Weight

_MOST_SPLITS = 32


@dataclass(frozen=True)
class Launches:
    """Those of one shape of step, whose results go to one side."""

    blueprint: Blueprint
    parameters: Parameters
    addresses: Mapping[
        object, int
    ]  # of the blueprint's buffers, the pool, and each side's tokens on the host
    shape: Shape
    side: int

    def forward(self) -> Iterator[Launch]:
        for node in self._nodes:
            if node.drawn and not self.shape.draws:
                continue
            match node.layer:
                case Weight():
                    yield self._embed(node, node.layer)
                case TakeHidden():
                    yield self._gather(node, node, self._output(node), self._finishing(node))
                case Linear():
                    yield from self._linear(node, node.layer)
                case Attention():
                    yield from self._attend(node, node.layer)
                case DeltaNet():
                    yield self._recur(node, node.layer)
                case None:
                    yield self._gather(node, node.inputs[0], self._output(node), self._finishing(node))

    def sampling(self) -> Iterator[Launch]:
        if not (draws := self.shape.draws):
            return
        vocab_size = self.blueprint.vocab_size
        arguments = record("Sample")(
            count=self._count("draws"),
            draws=self._section("draws"),
            logits=self.addresses["logits", self.side],
            vocab_size=vocab_size,
            drawn_on_host=self.addresses["tokens", self.side],
            **self._named("scores", "chunks", "drawn"),
        )
        block_logits = tiling.SUMMARISE.threads // 32 * tiling.CHUNK
        yield Launch(tiling.SUMMARISE, (ceil_div(vocab_size, block_logits), draws, 1), arguments)
        yield Launch(tiling.CHOOSE, (draws, 1, 1), arguments)

    def whole(self) -> Iterator[Launch]:
        yield from self.forward()
        yield from self.sampling()

    @property
    def _nodes(self) -> list[Node]:
        return self.blueprint.traces[self.shape.all_drawn]

    def _named(self, *names: str) -> dict[str, int]:
        return {name: self.addresses[name] for name in names}

    def _count(self, name: str) -> int:
        return self.addresses["step"] + 4 * Shape._fields.index(name)

    def _section(self, name: str) -> int:
        start: int = getattr(sections(self.shape), name)
        return self.addresses["step"] + start

    def _rows(self, node: Node) -> tuple[int, int]:
        """The bound on them, and the address of their true count."""
        return (
            (self.shape.draws, self._count("draws"))
            if node.drawn
            else (self.shape.tokens, self._count("tokens"))
        )

    def _buffer(self, node: Node | None, form: str) -> int:
        head = self._nodes[-1]
        if form == "values" and node in (head, hidden_node(self._nodes)):  # these outlive the step
            return self.addresses["logits" if node is head else "hidden", self.side]
        buffer = self.blueprint.forms[node].buffers.get(form) if node else None
        return self.addresses[buffer] if buffer else 0

    def _finishing(self, node: Node) -> Finishing:
        return self.blueprint.forms[node].finishing

    def _output(self, node: Node) -> ctypes.Structure:
        _, norm, finishing = self.blueprint.forms[node]
        return record("Output")(
            **{form: self._buffer(node, form) for form in ("values", "operands", "squares", "finished")},
            gain=self.parameters.factors(norm, None),
            factors=self.parameters.factors(norm, finishing.rotation),
            tallies=self.addresses["tallies"],
            width=node.width,
            parts=round_up(square_parts(node), 4),
            in_slabs=self._in_slabs(node),
        )

    def _in_slabs(self, node: Node) -> bool:
        return self.parameters.takes_slabs(self._rows(node)[0], node.width)

    def _embed(self, node: Node, table: Weight) -> Launch:
        matrix = Matrix((table,))
        arguments = record("Embed")(
            tokens=self._count("tokens"),
            ids=self._section("ids"),
            drawn=self.addresses["drawn"],
            weights=self.parameters.matrix(matrix),
            signs=self.parameters.factors(None, table.rotation),
            output=self._output(node),
        )
        kernel = tiling.embed_kernel(matrix.format, table.rotation, self._finishing(node))
        return Launch(kernel, (self.shape.tokens, 1, 1), arguments)

    def _linear(self, node: Node, layer: Linear) -> Iterator[Launch]:
        source, (tokens, count), gates = node.inputs[0], self._rows(node), self._buffer(node, "gates")
        column = part = 0
        for index, matrix in enumerate(matrices(layer)):
            wanted = matrix.finishing(self.blueprint.arithmetic.products)
            form = self.blueprint.forms[source].form_of(wanted)
            if form == "refinished":
                yield self._refinish(source, wanted)
            is_gates = gates and not index
            launch = self.parameters.product(
                matrix,
                tokens,
                PLAIN if is_gates else self._finishing(node),
                tokens=count,
                operands=self._buffer(source, form),
                bias=self.parameters.bias(layer),
                residual=self._buffer(node.residual, "values"),
                first_column=0 if gates else column,
                first_part=part,
                output=record("Output")(values=gates, width=node.width) if is_gates else self._output(node),
                gates=gates if index else 0,
            )
            if layer.norm is not None:
                arguments = launch.arguments
                arguments.squares = self._buffer(source, "squares")
                arguments.parts = round_up(square_parts(source), 4)
                arguments.inverse_width = 1 / layer.columns
                arguments.epsilon = layer.norm.epsilon
                arguments.gain_scale = self.parameters.gain_scale(layer.norm)
            yield launch
            column, part = column + matrix.rows, part + ceil_div(matrix.rows, TILE_ROWS)

    def _refinish(self, node: Node, finishing: Finishing) -> Launch:
        output = record("Output")(
            values=self._buffer(node, "values"),
            finished=self._buffer(node, "refinished"),
            factors=self.parameters.factors(self.blueprint.forms[node].norm, finishing.rotation),
            width=node.width,
            in_slabs=self._in_slabs(node),
        )
        return self._gather(node, node, output, finishing)

    def _attend(self, node: Node, layer: Attention) -> Iterator[Launch]:
        blueprint, shape, parameters = self.blueprint, self.shape, self.parameters

        def arguments(pieces: str) -> ctypes.Structure:
            return record("Attend")(
                count=self._count(pieces),
                pieces=self._section(pieces),
                pages=self._section("pages"),
                layer=layer.layer,
                qkv=self._buffer(node.source, "values"),
                query_gain=parameters.gain(layer.query_norm),
                key_gain=parameters.gain(layer.key_norm),
                query_epsilon=layer.query_norm.epsilon if layer.query_norm else 0,
                key_epsilon=layer.key_norm.epsilon if layer.key_norm else 0,
                turns=parameters.turns(layer.rope),
                magnitude=layer.rope.magnitude,
                score_scale=math.log2(math.e) / math.sqrt(layer.head_size),
                most_segments=blueprint.most_segments,
                output=self._output(node),
                **self._named("pool", "partials", "arrivals"),
            )

        order = blueprint.arithmetic.order
        short, store, long = tiling.attention_kernels(blueprint.kv, layer, order, self._finishing(node))
        if shape.long_pieces:
            yield Launch(store, (layer.kv_heads, shape.long_pieces, 2), arguments("long_pieces"))
            yield Launch(long, (layer.kv_heads, shape.long_pieces, 1), arguments("long_pieces"))
        if shape.short_pieces:
            room = (
                ATTENTION_BLOCKS * blueprint.device.multiprocessors // (shape.short_pieces * layer.kv_heads)
            )
            grid = layer.kv_heads, shape.short_pieces, max(1, min(room, _MOST_SPLITS))
            yield Launch(short, grid, arguments("short_pieces"))

    def _recur(self, node: Node, layer: DeltaNet) -> Launch:
        kv, constants = self.blueprint.kv, ("taps", "decay_rates", "decay_biases")
        arguments = record("Recur")(
            count=self._count("passages"),
            passages=self._section("passages"),
            pages=self._section("pages"),
            layer=layer.layer,
            committed_pages=kv.committed_pages,
            committed_per_page=kv.page_bytes // kv.slot.committed_bytes,
            pending_per_page=kv.page_bytes // kv.slot.pending_bytes,
            inputs=self._buffer(node.source, "values"),
            gain=self.parameters.gain(layer.norm),
            epsilon=layer.norm.epsilon,
            output=self._output(node),
            **{name: self.parameters.floats((layer, name), getattr(layer, name)) for name in constants},
            **self._named("pool", "arrivals"),
        )
        kernel = tiling.recur_kernel(layer, self._finishing(node))
        return Launch(kernel, (self.shape.passages, layer.value_heads, 1), arguments)

    def _gather(self, node: Node, source: Node, output: ctypes.Structure, finishing: Finishing) -> Launch:
        """Pick out the drawn rows, or copy them all."""
        rows, count = self._rows(node)
        arguments = record("Gather")(
            count=count,
            rows=0 if node.drawn == source.drawn else self._section("drawn_rows"),
            values=self._buffer(source, "values"),
            squares=self._buffer(source, "squares") if copies_squares(node) else 0,
            output=output,
        )
        return Launch(tiling.gather_kernel(finishing), (rows, 1, 1), arguments)
