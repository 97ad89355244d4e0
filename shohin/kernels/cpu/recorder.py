"""Turns one forward pass into a flat list of kernel calls, to be replayed at every step."""

import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shohin.errors import ModelError
from shohin.kernels.batch import Limits
from shohin.kernels.cpu import abi
from shohin.kernels.cpu.abi import Address, Finish, Kernel, Rows
from shohin.kernels.cpu.isa import Isa
from shohin.kernels.cpu.memory import Arena, address_of
from shohin.kernels.cpu.step import Step
from shohin.kernels.cpu.team import Program
from shohin.kernels.cpu.tiling import Activations, Tiling, row_stride
from shohin.kernels.kv import PAGE_TOKENS, KvShape, pages_for
from shohin.kernels.layers import Attention, Linear, Norm
from shohin.kernels.weights import Bytes, Floats, Weight

_SPARE_ROWS, _SPARE_COLUMNS = 8, 64  # the most by which a tile overhangs a tensor
_BATCH_BYTES = 192 << 10  # of activations, which stay in a core's L2 cache while strips stream past
_SMALLEST_BATCH, _LARGEST_BATCH = 16, 128


@dataclass(frozen=True, eq=False)
class Tensor:
    rows: Rows
    columns: int
    counter: Address  # where the step's number of rows stands


class Matrix(NamedTuple):
    tiling: Tiling
    memory: Bytes  # empty until the executor packs the weight into it
    strips: Rows


class Call(NamedTuple):
    kernel: Kernel
    arguments: tuple[Any, ...]
    counter: Address
    items: int = 1
    batch: int = 1
    matrix: Matrix | None = None


class Recorder:
    """The CPU's `Ops`."""

    def __init__(self, isa: Isa, threads: int, limits: Limits, kv: KvShape, pool: Address) -> None:
        self._isa, self._threads, self._limits, self._kv, self._pool = isa, threads, limits, kv, pool
        self._weights, self._scratch = Arena(huge_pages=True), Arena(huge_pages=False)
        self._unused: defaultdict[tuple[int, int], list[Rows]] = defaultdict(list)
        self._workspaces: dict[tuple[str, int, int], Rows] = {}
        self.step = Step(limits, self._scratch)
        self.matrices: dict[Weight, Matrix] = {}
        self.calls: list[Call] = []

    def embed(self, table: Weight) -> Tensor:
        matrix, y = self._matrix(table), self._tensor(table.columns, self.step.token_count)
        arguments = abi.EmbedArguments(self.step.tokens, matrix.strips, table.columns, y.rows)
        self.calls.append(Call(Kernel("rows.make_embed", (matrix.tiling,)), arguments, y.counter))
        return y

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        _check_width(x, layer.columns)
        y = residual or self._tensor(layer.rows, x.counter)
        _check_width(y, layer.rows)
        if layer.gated and residual:
            raise ModelError("a gated layer cannot add a residual")
        prepared: dict[Activations, Rows] = {}
        first_row = 0
        for index, weight in enumerate(layer.weights):
            matrix = self._matrix(weight)
            tiling, form = matrix.tiling, matrix.tiling.activations
            if form not in prepared:
                prepared[form] = self._prepare(x, layer.norm, form)
            strips, tallest = tiling.strips(weight), tiling.shape.heights[-1]
            fitting = min(max(_BATCH_BYTES // prepared[form].stride, _SMALLEST_BATCH), _LARGEST_BATCH)
            batch = fitting // tallest * tallest
            bias = None if layer.bias is None else layer.bias[first_row : first_row + weight.rows]
            finish = (
                (Finish.SILU, Finish.MULTIPLY)[index]
                if layer.gated
                else Finish.ADD
                if residual
                else Finish.STORE
            )
            # A last strip's overhang adds zeros, or is overwritten by the next weight's results.
            target = Rows(y.rows.start + 4 * first_row, y.rows.stride)
            arguments = abi.MatmulArguments(
                matrix.strips,
                strips,
                x.columns,
                prepared[form],
                x.counter,
                batch,
                self._vector(bias),
                finish,
                target,
            )
            self.calls.append(
                Call(Kernel("matmul.make_matmul", (tiling,)), arguments, x.counter, strips, batch, matrix)
            )
            first_row += 0 if layer.gated else weight.rows
        return y

    def attend(self, qkv: Tensor, layer: Attention) -> Tensor:
        _check_width(qkv, layer.columns)
        size, sharing, step = layer.head_size, layer.heads // layer.kv_heads, self.step
        if (layer.kv_heads, size) != (
            self._kv.heads,
            self._kv.head_size,
        ) or not 0 <= layer.layer < self._kv.layers:
            raise ModelError("a layer's attention does not fit the KV cache")
        step.fit_runs(sharing)
        cache = abi.Cache(self._pool, layer.layer, layer.kv_heads, sharing)
        queries = self._workspace(
            "queries", layer.kv_heads, 4 * size * (self._limits.tokens * sharing + _SPARE_ROWS)
        )
        norms = *self._norm(layer.query_norm), *self._norm(layer.key_norm)
        rope = step.rope_table(layer.rope)
        store = abi.StoreArguments(cache, step.tokens, qkv.counter, qkv.rows, rope, *norms, queries)
        self.calls.append(Call(Kernel("cache.make_store", (size,)), store, qkv.counter, layer.kv_heads))

        rows = max(abi.ATTENTION_ROWS, sharing) + _SPARE_ROWS
        score_stride = row_stride(4 * (pages_for(self._limits.context) * PAGE_TOKENS + 1))
        spare = self._workspace("spare", self._threads, 4 * _SPARE_ROWS * (size + PAGE_TOKENS))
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

    def _prepare(self, x: Tensor, norm: Norm | None, form: Activations) -> Rows:
        y = self._workspace(repr(form), self._limits.tokens + _SPARE_ROWS, form.row_bytes(x.columns))
        arguments = abi.PrepareArguments(x.rows, x.columns, *self._norm(norm), y)
        self.calls.append(Call(Kernel("activations.make_prepare", (form,)), arguments, x.counter))
        return y

    def _matrix(self, weight: Weight) -> Matrix:
        if weight not in self.matrices:
            tiling = Tiling(weight.layout, self._isa)
            memory = self._weights.take(tiling.strips(weight) * tiling.strip_bytes(weight))
            self.matrices[weight] = Matrix(
                tiling, memory, Rows(address_of(memory), tiling.strip_bytes(weight))
            )
        return self.matrices[weight]

    def _tensor(self, columns: int, counter: Address) -> Tensor:
        """Its memory is recycled once the forward pass lets go of it, since calls replay in order."""
        count = self._limits.draws if counter == self.step.draw_count else self._limits.tokens
        unused = self._unused[count, columns]
        size = 4 * (columns + _SPARE_COLUMNS)
        rows = unused.pop() if unused else self._scratch.rows(count + _SPARE_ROWS, size)
        tensor = Tensor(rows, columns, counter)
        weakref.finalize(tensor, unused.append, rows)
        return tensor

    def _workspace(self, purpose: str, count: int, size: int) -> Rows:
        if (purpose, count, size) not in self._workspaces:
            self._workspaces[purpose, count, size] = self._scratch.rows(count, size)
        return self._workspaces[purpose, count, size]

    def _norm(self, norm: Norm | None) -> tuple[Address, float]:
        return (0, 0.0) if norm is None else (self._vector(norm.gain), norm.epsilon)

    def _vector(self, values: Floats | None) -> Address:
        if values is None:
            return 0
        return self._scratch.keep(np.pad(values.astype(np.float32), (0, _SPARE_COLUMNS)).tobytes())


def _check_width(tensor: Tensor, columns: int) -> None:
    if tensor.columns != columns:
        raise ModelError(f"a layer expects {columns} columns and gets {tensor.columns}")
