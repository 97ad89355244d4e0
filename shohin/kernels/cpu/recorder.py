"""Turns a traced forward pass into kernel calls, to be replayed at every step."""

from shohin.kernels.batch import Limits
from shohin.kernels.cpu import abi
from shohin.kernels.cpu.abi import Address, Kernel, Rows
from shohin.kernels.cpu.balance import balanced_norms
from shohin.kernels.cpu.calls import SPARE_COLUMNS, SPARE_ROWS, Call, Parameters, Tensor, linear_calls
from shohin.kernels.cpu.memory import Arena
from shohin.kernels.cpu.pages import row_layout
from shohin.kernels.cpu.step import Step
from shohin.kernels.cpu.team import Program
from shohin.kernels.kv import PENDING_TOKENS, KvShape
from shohin.kernels.layers import Attention, DeltaNet, Linear
from shohin.kernels.trace import Node, TakeHidden, hidden_node
from shohin.kernels.weights import Weight


class Recorder:
    def __init__(
        self, parameters: Parameters, limits: Limits, kv: KvShape, pool: Address, arena: Arena | None = None
    ) -> None:
        self._threads, self._limits, self._kv, self._pool = parameters.threads, limits, kv, pool
        self._scratch = arena or Arena(huge_pages=False)
        self._workspaces: dict[tuple[str, int, int], Rows] = {}
        self.step = Step(limits, self._scratch, self._threads)
        self.parameters = parameters
        self.calls: list[Call] = []
        self.taken: Tensor | None = None  # where the hidden states that spans bring are to go

    def record(self, nodes: list[Node]) -> None:
        """Add the calls of the forward pass and of sampling."""
        for node in nodes:
            x, y = self._tensor(node.source or node), self._tensor(node)
            match node.layer:
                case Weight():
                    self._embed(node.layer, y)
                    self.embedded, self.embedding_calls = y, len(self.calls)
                case TakeHidden():
                    self.taken = y
                case Linear():
                    self._linear(x, node.layer, y, adds=node.residual is not None)
                case Attention():
                    self._attend(x, node.layer, y)
                case DeltaNet():
                    self._recur(x, node.layer, y)
                case None:
                    arguments = abi.GatherArguments(self.step.draws, x.rows, x.columns, y.rows)
                    self.calls.append(Call(Kernel("rows.make_gather"), arguments, y.counter))
        self.hidden, self.logits = self._tensor(hidden_node(nodes)), y
        self._sample(y)

    def link(self, code: dict[Kernel, Address]) -> Program:
        operations, upcoming = [], (0, 0, 0)
        self.arguments = [self._scratch.keep(abi.pack(call.arguments)) for call in self.calls]
        for call, arguments in zip(reversed(self.calls), reversed(self.arguments), strict=True):
            operation = abi.Operation(
                code[call.kernel], arguments, call.counter, call.batch, call.items, *upcoming
            )
            operations.append(abi.pack(operation))
            if call.matrix:
                upcoming = *call.matrix.streams, call.matrix.tiling.isa.streams
        return Program(self._scratch.keep(b"".join(reversed(operations))), len(operations))

    def _embed(self, table: Weight, y: Tensor) -> None:
        matrix = self.parameters.matrices[table]
        arguments = abi.EmbedArguments(self.step.tokens, matrix.streams, table.columns, y.rows)
        self.calls.append(Call(Kernel("embedding.make_embed", (matrix.tiling,)), arguments, y.counter))
        if rotation := table.rotation:
            unrotate = abi.UnrotateArguments(y.rows, y.columns, self.parameters.signs(rotation))
            self.calls.append(Call(Kernel("hadamard.make_unrotate", (rotation.block,)), unrotate, y.counter))

    def _linear(self, x: Tensor, layer: Linear, y: Tensor, *, adds: bool) -> None:
        def workspace(number: int, row_bytes: int) -> Rows:
            return self._workspace(f"operands {number}", self._limits.tokens + SPARE_ROWS, row_bytes)

        self.calls += linear_calls(self.parameters, x, layer, y, workspace, adds=adds)

    def _attend(self, qkv: Tensor, layer: Attention, y: Tensor) -> None:
        size, sharing, step = layer.head_size, layer.heads // layer.kv_heads, self.step
        step.fit_runs(layer)
        cache = abi.Cache(self._pool, layer.layer, layer.kv_heads, sharing)
        queries = self._workspace("queries", layer.kv_heads, 4 * size * self._limits.tokens * sharing)
        query_norm, key_norm = balanced_norms(layer)
        norms = *self.parameters.norm(query_norm), *self.parameters.norm(key_norm)
        rope = step.rope_table(layer.rope)
        store = abi.StoreArguments(cache, step.tokens, qkv.counter, qkv.rows, rope, *norms, queries)
        kernel = Kernel("cache.make_store", (size, len(layer.rope.frequencies), layer.gated))
        self.calls.append(Call(kernel, store, qkv.counter, layer.kv_heads))

        rows, layout = max(abi.ATTENTION_ROWS, sharing), row_layout(size)
        scratch = self._workspace("attention", self._threads, (rows + SPARE_ROWS) * layout.size)
        segment_count = -(-self._limits.context // abi.SEGMENT_TOKENS)
        segments = self._workspace("segments", segment_count, layer.kv_heads * rows * layout.mix_bytes)
        gated = qkv.rows if layer.gated else Rows(0, 0)
        attend = abi.AttendArguments(
            cache, step.runs, step.run_count, step.piece_count, queries, scratch, segments, gated, y.rows
        )
        for factory, counter in ("make_attend", step.piece_count), ("make_join", step.split_run_count):
            self.calls.append(Call(Kernel(f"attention.{factory}", (size,)), attend, counter, layer.kv_heads))

    def _recur(self, x: Tensor, layer: DeltaNet, y: Tensor) -> None:
        step, taps = self.step, layer.taps.shape[1]
        pieces = b"".join(abi.pack(self._piece(layer, head)) for head in range(layer.key_heads))
        rows = taps + PENDING_TOKENS + self._limits.tokens
        arguments = abi.RecurArguments(
            self._pool,
            step.slots,
            step.slot_count,
            self._scratch.keep(pieces),
            layer.key_heads,
            x.rows,
            *self.parameters.norm(layer.norm),
            self._workspace("records", self._threads, 4 * rows * layer.record_size),
            y.rows,
        )
        sizes = abi.DeltaSizes(layer.key_size, layer.value_size, layer.sharing, taps, layer.record_size)
        self.calls.append(
            Call(Kernel("delta.make_recur", (sizes,)), arguments, step.slot_count, layer.key_heads)
        )

    def _piece(self, layer: DeltaNet, head: int) -> abi.Piece:
        number, members = layer.layer * layer.key_heads + head, layer.value_heads_by_key[head]
        channels = layer.record_columns(head)[: -2 * layer.sharing]
        vectors = layer.taps[channels].T.ravel(), layer.decay_rates[members], layer.decay_biases[members]
        taps, rates, biases = (
            self.parameters.vector((layer, head, i), each) for i, each in enumerate(vectors)
        )
        places = *self._kv.place(number, pending=False), *self._kv.place(number, pending=True)
        return abi.Piece(*places, members[0], layer.key_heads if layer.tiled else 1, taps, rates, biases)

    def _sample(self, logits: Tensor) -> None:
        scores_and_heap = self._workspace("sampling", self._threads, 8 * (logits.columns + abi.SAMPLE_LANES))
        arguments = abi.SampleArguments(
            self.step.draws, logits.rows, logits.columns, scores_and_heap, self.step.picks
        )
        self.calls.append(Call(Kernel("sampling.make_sample"), arguments, logits.counter))

    def _tensor(self, node: Node) -> Tensor:
        limits, step = self._limits, self.step
        count, counter = (limits.draws, step.draw_count) if node.drawn else (limits.tokens, step.token_count)
        rows = self._workspace(f"tensor {node.buffer}", count + SPARE_ROWS, 4 * (node.width + SPARE_COLUMNS))
        return Tensor(rows, node.width, counter)

    def _workspace(self, purpose: str, count: int, size: int) -> Rows:
        if (purpose, count, size) not in self._workspaces:
            self._workspaces[purpose, count, size] = self._scratch.rows(count, size)
        return self._workspaces[purpose, count, size]
