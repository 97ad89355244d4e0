"""Turns one forward pass into a flat list of kernel calls, to be replayed at every step."""

import weakref
from collections import defaultdict

from shohin.errors import ModelError
from shohin.kernels.batch import Limits
from shohin.kernels.cpu import abi
from shohin.kernels.cpu.abi import Address, Kernel, Rows
from shohin.kernels.cpu.calls import (
    SPARE_COLUMNS,
    SPARE_ROWS,
    Call,
    Parameters,
    Tensor,
    check_width,
    linear_calls,
)
from shohin.kernels.cpu.isa import Isa
from shohin.kernels.cpu.memory import Arena
from shohin.kernels.cpu.step import Step
from shohin.kernels.cpu.team import Program
from shohin.kernels.cpu.tiling import Activations, row_stride
from shohin.kernels.kv import PAGE_TOKENS, KvShape, pages_for
from shohin.kernels.layers import Attention, Linear
from shohin.kernels.weights import Weight


class Recorder:
    """The CPU's `Ops`."""

    def __init__(self, isa: Isa, threads: int, limits: Limits, kv: KvShape, pool: Address) -> None:
        self._threads, self._limits, self._kv, self._pool = threads, limits, kv, pool
        self._scratch = Arena(huge_pages=False)
        self._unused: defaultdict[tuple[int, int], list[Rows]] = defaultdict(list)
        self._workspaces: dict[tuple[str, int, int], Rows] = {}
        self.step = Step(limits, self._scratch)
        self.parameters = Parameters(isa)
        self.calls: list[Call] = []

    def embed(self, table: Weight) -> Tensor:
        matrix, y = self.parameters.matrix(table), self._tensor(table.columns, self.step.token_count)
        arguments = abi.EmbedArguments(self.step.tokens, matrix.strips, table.columns, y.rows)
        self.calls.append(Call(Kernel("rows.make_embed", (matrix.tiling,)), arguments, y.counter))
        return y

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        def workspace(form: Activations) -> Rows:
            return self._workspace(repr(form), self._limits.tokens + SPARE_ROWS, form.row_bytes(x.columns))

        y = residual or self._tensor(layer.rows, x.counter)
        self.calls += linear_calls(self.parameters, x, layer, y, workspace, adds=residual is not None)
        return y

    def attend(self, qkv: Tensor, layer: Attention) -> Tensor:
        check_width(qkv, layer.columns)
        size, sharing, step = layer.head_size, layer.heads // layer.kv_heads, self.step
        if (layer.kv_heads, size) != (
            self._kv.heads,
            self._kv.head_size,
        ) or not 0 <= layer.layer < self._kv.layers:
            raise ModelError("a layer's attention does not fit the KV cache")
        step.fit_runs(sharing)
        cache = abi.Cache(self._pool, layer.layer, layer.kv_heads, sharing)
        queries = self._workspace(
            "queries", layer.kv_heads, 4 * size * (self._limits.tokens * sharing + SPARE_ROWS)
        )
        norms = *self.parameters.norm(layer.query_norm), *self.parameters.norm(layer.key_norm)
        rope = step.rope_table(layer.rope)
        store = abi.StoreArguments(cache, step.tokens, qkv.counter, qkv.rows, rope, *norms, queries)
        self.calls.append(Call(Kernel("cache.make_store", (size,)), store, qkv.counter, layer.kv_heads))

        rows = max(abi.ATTENTION_ROWS, sharing) + SPARE_ROWS
        score_stride = row_stride(4 * (pages_for(self._limits.context) * PAGE_TOKENS + 1))
        spare = self._workspace("spare", self._threads, 4 * SPARE_ROWS * (size + PAGE_TOKENS))
        mixed = self._workspace("mixed", self._threads, 4 * rows * size)
        scores = self._workspace("scores", self._threads, rows * score_stride)
        y = self._tensor(layer.heads * size, qkv.counter)
        attend = abi.AttendArguments(
            cache, step.runs, step.run_count, queries, spare, mixed, scores, score_stride, y.rows
        )
        self.calls.append(
            Call(Kernel("attention.make_attend", (size,)), attend, step.run_count, layer.kv_heads)
        )
        return y

    def keep_drawn(self, x: Tensor) -> Tensor:
        y = self._tensor(x.columns, self.step.draw_count)
        arguments = abi.GatherArguments(self.step.draws, x.rows, x.columns, y.rows)
        self.calls.append(Call(Kernel("rows.make_gather"), arguments, y.counter))
        return y

    def sample(self, logits: Tensor) -> None:
        scores_and_heap = self._workspace("sampling", self._threads, 8 * (logits.columns + abi.SAMPLE_LANES))
        arguments = abi.SampleArguments(
            self.step.draws, logits.rows, logits.columns, scores_and_heap, self.step.picks
        )
        self.calls.append(Call(Kernel("sampling.make_sample"), arguments, logits.counter))

    def link(self, code: dict[Kernel, Address]) -> Program:
        operations, upcoming = [], (0, 0)
        for call in reversed(self.calls):
            arguments = self._scratch.keep(abi.pack(call.arguments))
            operation = abi.Operation(
                code[call.kernel], arguments, call.counter, call.batch, call.items, *upcoming
            )
            operations.append(abi.pack(operation))
            if call.matrix:
                upcoming = call.matrix.strips.start, len(call.matrix.memory)
        return Program(self._scratch.keep(b"".join(reversed(operations))), len(operations))

    def _tensor(self, columns: int, counter: Address) -> Tensor:
        """Its memory is recycled once the forward pass lets go of it, since calls replay in order."""
        count = self._limits.draws if counter == self.step.draw_count else self._limits.tokens
        unused = self._unused[count, columns]
        size = 4 * (columns + SPARE_COLUMNS)
        rows = unused.pop() if unused else self._scratch.rows(count + SPARE_ROWS, size)
        tensor = Tensor(rows, columns, counter)
        weakref.finalize(tensor, unused.append, rows)
        return tensor

    def _workspace(self, purpose: str, count: int, size: int) -> Rows:
        if (purpose, count, size) not in self._workspaces:
            self._workspaces[purpose, count, size] = self._scratch.rows(count, size)
        return self._workspaces[purpose, count, size]
