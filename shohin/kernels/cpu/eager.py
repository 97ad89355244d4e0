"""The CPU's `EagerOps`. Each operation checks its shapes, since kernels take raw addresses."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from time import perf_counter
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shohin.errors import BackendError, ModelError
from shohin.kernels.backend import Progress
from shohin.kernels.cpu import abi
from shohin.kernels.cpu.abi import Kernel, Rows
from shohin.kernels.cpu.calls import (
    SPARE_ROWS,
    Parameters,
    Tensor,
    linear_calls,
    linear_kernels,
    padded,
)
from shohin.kernels.cpu.isa import Isa
from shohin.kernels.cpu.library import load_kernels
from shohin.kernels.cpu.memory import Pool, address_of
from shohin.kernels.cpu.rounded import RoundedLayers, is_rounded, rounded_kernels
from shohin.kernels.cpu.team import HELP, LEAD, Team
from shohin.kernels.cpu.tiling import CACHE_LINE, row_stride
from shohin.kernels.eager import Gelu, GroupNorm, Heads, Indices
from shohin.kernels.layers import Linear, Norm
from shohin.kernels.turns import Turns
from shohin.kernels.weights import Bytes, Floats

_PART_SECONDS = 0.02  # for which a step of another model may have to wait
_KEPT_BYTES = 32 << 20  # between stages: what a batch of a small encoder needs
_MOST_GROWTH = 4  # from one part to the next, since the first items may be the cheapest
_NO_NORM = -1.0  # as the epsilon of a rotation
_ATTEND, _PART = Kernel("flash.make_attend"), Kernel("team.make_part")
_BANDED = [
    Kernel(f"bands.make_{name}") for name in ("take", "scale", "modulate", "moments", "gelu", "rotate")
]
_TAKE, _SCALE, _MODULATE, _MOMENTS, _GELU, _ROTATE = _BANDED


class Host(Protocol):
    """The back end, which lends its team."""

    isa: Isa
    threads: int
    turns: Turns

    def join_team(self) -> Team: ...

    def leave_team(self) -> None: ...


@dataclass(frozen=True, eq=False)
class HeldTensor(Tensor):
    count: int
    memory: Bytes  # a cache line for the counter, and then the rows

    @property
    def values(self) -> Floats:
        lines = self.memory[CACHE_LINE:][: self.count * self.rows.stride].view(np.float32)
        return lines.reshape(-1, self.rows.stride // 4)[:, : self.columns]


class CpuOps:
    def __init__(self, host: Host, layers: Sequence[Linear], progress: Progress) -> None:
        rounded = [layer for layer in layers if is_rounded(layer, host.isa)]
        weights = [weight for layer in layers if layer not in rounded for weight in layer.weights]
        parameters = host.turns.aside(partial(Parameters, host.isa, host.threads, weights, progress))
        tilings = {weight: matrix.tiling for weight, matrix in parameters.matrices.items()}
        products = [
            each for weight, tiling in tilings.items() for each in linear_kernels(tiling, weight.rotation)
        ]
        kernels = [_ATTEND, *products, *_BANDED, _PART, LEAD, HELP]
        kernels += rounded_kernels(host.isa) if rounded else ()
        self._code = host.turns.aside(partial(load_kernels, kernels, host.isa, progress))
        self._rounded = host.turns.aside(partial(RoundedLayers, rounded, host.isa, progress))
        self._parameters: Parameters | None = parameters
        self._layers, self._pool = set(layers), Pool()
        self._spare_columns = max(
            [abi.ROW_LANES, host.isa.tile.lanes, *(tiling.shape.lanes for tiling in tilings.values())]
        )
        self._host, self._team = host, host.join_team()

    def upload(self, values: Floats) -> HeldTensor:
        x = self._tensor(*values.shape)
        x.values[:] = values
        return x

    def download(self, x: HeldTensor) -> Floats:
        self._pool.trim(_KEPT_BYTES)  # a stage of the work has ended, and the next may be another network's
        return x.values.copy()

    def wait(self, x: HeldTensor) -> None:
        """Every operation has finished when it returns."""

    def take(self, x: HeldTensor, rows: Indices) -> HeldTensor:
        _check_range(rows, -1, x.count - 1)
        y = self._tensor(len(rows), rows.shape[1] * x.columns)
        self._take(x, rows, y.rows)
        return y

    def join(self, parts: Sequence[HeldTensor]) -> HeldTensor:
        y = self._tensor(sum(part.count for part in parts), parts[0].columns)
        start, stride = y.rows
        for part in parts:
            _check_width(part, y.columns)
            self._take(part, np.arange(part.count, dtype=np.int32)[:, None], Rows(start, stride))
            start += part.count * stride
        return y

    def linear(self, x: HeldTensor, layer: Linear, residual: HeldTensor | None = None) -> HeldTensor:
        parameters, loans = self._open(), []
        if layer not in self._layers:
            raise BackendError("the layer was not loaded")
        if layer.gated and residual:  # a matmul can gate or add, but not both
            return self.add_gated(residual, self.linear(x, layer), np.ones(layer.rows, np.float32))

        def workspace(number: int, stride: int) -> Rows:
            loans.append(self._lend((x.count + SPARE_ROWS) * stride))
            return Rows(address_of(loans[-1]), stride)

        _check_width(x, layer.columns)
        y = residual or self._tensor(x.count, layer.rows)
        _check_shape(y, x.count, layer.rows)
        calls = self._rounded.calls if layer in self._rounded else partial(linear_calls, parameters)
        for call in calls(x, layer, y, workspace, adds=residual is not None):
            self._run(call.kernel, call.arguments, call.items * -(-x.count // call.batch))
        return y

    def add_gated(self, x: HeldTensor, y: HeldTensor, gate: Floats) -> HeldTensor:
        _check_shape(y, x.count, x.columns)
        gate = _vector(gate, x.columns)
        self._by_bands(
            _SCALE, abi.ScaleArguments(x.count, y.rows, x.columns, address_of(gate), x.rows, 0, x.rows)
        )
        return x

    def modulate(self, x: HeldTensor, gain: Floats, bias: Floats, epsilon: float) -> HeldTensor:
        gain, bias, y = _vector(gain, x.columns), _vector(bias, x.columns), self._tensor(x.count, x.columns)
        vectors = address_of(gain), address_of(bias)
        self._by_bands(
            _MODULATE, abi.ModulateArguments(x.count, x.rows, x.columns, *vectors, epsilon, y.rows)
        )
        return y

    def group_norm(self, x: HeldTensor, norm: GroupNorm, silu: bool) -> HeldTensor:
        mean, variance = self._moments(x, norm.groups)
        factors = norm.gain / np.sqrt(variance + norm.epsilon)
        gain, bias = _vector(factors, x.columns), _vector(norm.bias - mean * factors, x.columns)
        y, shared = self._tensor(x.count, x.columns), Rows(address_of(bias), 0)
        self._by_bands(
            _SCALE, abi.ScaleArguments(x.count, x.rows, x.columns, address_of(gain), shared, silu, y.rows)
        )
        return y

    def gelu(self, x: HeldTensor, kind: Gelu) -> HeldTensor:
        coefficients = np.array((0,) * (abi.GELU_TERMS - len(kind.value)) + kind.value, np.float32)
        self._by_bands(_GELU, abi.GeluArguments(x.count, x.rows, x.columns, address_of(coefficients)))
        return x

    def rotate(
        self, qkv: HeldTensor, heads: Heads, query_norm: Norm | None, key_norm: Norm | None, table: HeldTensor
    ) -> HeldTensor:
        _check_width(qkv, heads.columns)
        _check_shape(table, qkv.count, heads.size)
        for first, count, norm in (0, heads.count, query_norm), (heads.count, heads.kv_count, key_norm):
            x = Rows(qkv.rows.start + 4 * first * heads.size, qkv.rows.stride)
            gain = _vector(norm.gain if norm else np.ones(heads.size, np.float32), heads.size)
            shape, normalising = (count, heads.size), (address_of(gain), norm.epsilon if norm else _NO_NORM)
            self._by_bands(_ROTATE, abi.RotateArguments(qkv.count, x, *shape, *normalising, table.rows))
        return qkv

    def attend(
        self, qkv: HeldTensor, heads: Heads, visible: Indices | None = None, lengths: Indices | None = None
    ) -> HeldTensor:
        _check_width(qkv, heads.columns)
        lengths = np.array([qkv.count], np.int32) if lengths is None else lengths
        blocks, seen = _query_blocks(qkv.count, visible, lengths)
        stride = 4 * abi.BLOCK_QUERIES * (3 + abi.BLOCK_KEYS + 2 * heads.size)
        scratch, y = (
            self._pool.lend(self._host.threads * stride),
            self._tensor(qkv.count, heads.count * heads.size),
        )
        shape = heads.count, heads.kv_count, heads.size
        arguments = abi.FlashArguments(
            address_of(blocks),
            len(blocks),
            qkv.rows,
            *shape,
            address_of(seen),
            Rows(address_of(scratch), stride),
            y.rows,
        )
        self._run(_ATTEND, arguments, heads.count * len(blocks))
        return y

    def close(self) -> None:
        if self._parameters is not None:
            self._pool.trim()
            self._parameters, self._layers, self._pool = None, set(), Pool()
            self._rounded.clear()
            self._host.leave_team()

    def _open(self) -> Parameters:
        if self._parameters is None:
            raise BackendError("the layers are closed")
        return self._parameters

    def _tensor(self, count: int, columns: int) -> HeldTensor:
        stride = row_stride(4 * (columns + self._spare_columns))
        memory = self._lend(CACHE_LINE + (count + SPARE_ROWS) * stride)
        memory.view(np.int64)[0], start = count, address_of(memory)
        return HeldTensor(Rows(start + CACHE_LINE, stride), columns, start, count, memory)

    def _lend(self, size: int) -> Bytes:
        """Small loans come in few sizes, so that batches of different row counts reuse them."""
        return self._pool.lend(1 << size.bit_length() if size < _KEPT_BYTES // 4 else size)

    def _run(self, kernel: Kernel, arguments: tuple[Any, ...], items: int) -> None:
        self._open()
        if self._host.turns.is_shared:
            self._run_in_parts(kernel, arguments, items)
        else:
            self._team.call(self._code[kernel], arguments, items)

    def _run_in_parts(self, kernel: Kernel, arguments: tuple[Any, ...], items: int) -> None:
        """One product can take seconds, so steps get the team in between its parts."""
        packed, first, each = array("q", abi.pack(arguments)), 0, 1.0
        while first < items:
            began, count = perf_counter(), min(items - first, round(each) * self._host.threads)
            self._team.call(
                self._code[_PART], abi.Part(self._code[kernel], packed.buffer_info()[0], first), count
            )
            seconds = max(perf_counter() - began, _PART_SECONDS / _MOST_GROWTH)
            first, each = first + count, max(1, each * _PART_SECONDS / seconds)
            self._host.turns.give_way()

    def _by_bands(self, kernel: Kernel, arguments: Any) -> None:
        self._run(kernel, arguments, -(-arguments.row_count // abi.BAND_ROWS))

    def _take(self, x: HeldTensor, rows: Indices, y: Rows) -> None:
        picks = np.ascontiguousarray(rows, np.int32)
        self._by_bands(
            _TAKE, abi.TakeArguments(len(picks), x.rows, x.columns, address_of(picks), picks.shape[1], y)
        )

    def _moments(self, x: HeldTensor, groups: int) -> tuple[Floats, Floats]:
        """For each column, the mean and the variance of its group."""
        sizes = np.diff([*range(0, x.count, abi.MOMENT_ROWS), x.count])[:, None, None]
        results = np.zeros((2, len(sizes), x.columns + abi.ROW_LANES), np.float32)
        targets = (Rows(address_of(part), part.strides[0]) for part in results)
        self._run(_MOMENTS, abi.MomentArguments(x.count, x.rows, x.columns, *targets), len(sizes))
        means, squares = results[..., : x.columns].astype(np.float64).reshape(2, len(sizes), groups, -1)
        width = x.columns // groups
        mean = (sizes * means).sum(axis=(0, 2)) / (x.count * width)
        variance = (squares + sizes * (means - mean[:, None]) ** 2).sum(axis=(0, 2)) / (x.count * width)
        return mean.repeat(width), variance.repeat(width)


def _query_blocks(rows: int, visible: Indices | None, lengths: Indices) -> tuple[NDArray[np.int64], Indices]:
    """The records of the blocks, and how many keys each of their queries sees, padded to whole blocks."""
    _check_range(lengths, 1, rows)
    if lengths.sum() != rows:
        raise ValueError(f"the segments have {lengths.sum()} rows, not {rows}")
    limits = lengths.repeat(lengths)
    if visible is not None:
        _check_range(visible, 1, rows)
        limits = np.minimum(limits, visible)
    blocks = np.array(
        [
            (row, min(abi.BLOCK_QUERIES, stop - row), start)
            for start, stop in pairwise([0, *lengths.cumsum().tolist()])
            for row in range(start, stop, abi.BLOCK_QUERIES)
        ],
        np.int64,
    )
    queries = blocks[:, :1] + np.minimum(np.arange(abi.BLOCK_QUERIES), blocks[:, 1:2] - 1)
    return blocks, limits[queries].astype(np.int32)


def _vector(values: Floats, length: int) -> Floats:
    if values.shape != (length,):
        raise ModelError(f"a vector of shape {values.shape} does not fit {length} columns")
    return padded(values)


def _check_width(x: HeldTensor, columns: int) -> None:
    if x.columns != columns:
        raise ModelError(f"a layer expects {columns} columns and gets {x.columns}")


def _check_shape(x: HeldTensor, count: int, columns: int) -> None:
    _check_width(x, columns)
    if x.count != count:
        raise ModelError(f"an operation expects {count} rows and gets {x.count}")


def _check_range(rows: Indices, lowest: int, highest: int) -> None:
    if rows.size and not lowest <= rows.min() <= rows.max() <= highest:
        raise ValueError(f"a row number is out of the range {lowest} to {highest}")
