"""Loading a network onto the CPU, and running its steps."""

from collections.abc import Sequence
from ctypes import c_int64
from functools import cached_property
from importlib.metadata import version
from itertools import combinations

import numpy as np
from llvmlite import binding

from shohin import host
from shohin.errors import BackendError
from shohin.kernels.backend import HostBackend, Network, Progress, no_progress
from shohin.kernels.batch import Limits, Span, check_batch, check_copies, check_moves, hidden_of
from shohin.kernels.cpu import abi
from shohin.kernels.cpu.abi import Kernel
from shohin.kernels.cpu.calls import Parameters, Tensor
from shohin.kernels.cpu.eager import CpuOps
from shohin.kernels.cpu.isa import Isa, choose_isa
from shohin.kernels.cpu.library import load_kernels
from shohin.kernels.cpu.memory import address_of, reserve
from shohin.kernels.cpu.recorder import Recorder
from shohin.kernels.cpu.stacking import stack_weights
from shohin.kernels.cpu.team import HELP, LEAD, Team
from shohin.kernels.cpu.tuning import read_tuning
from shohin.kernels.kv import KvPrecision, page_offset, page_precision
from shohin.kernels.layers import Linear
from shohin.kernels.trace import trace
from shohin.kernels.turns import Turns
from shohin.kernels.weights import Bytes, Floats

_SCAN = Kernel("team.make_scan")
_SCAN_ROW_BYTES = 1 << 20


class CpuBackend(HostBackend):
    name = "cpu"

    def __init__(
        self, threads: int | None = None, isa: Isa | None = None, turns: Turns | None = None
    ) -> None:
        tuning = read_tuning(untuned := isa or choose_isa())
        self.threads = threads or tuning.threads
        self.isa = isa or tuning.applied(untuned)
        self.turns = turns or Turns()
        self._team: Team | None = None
        self._users = 0

    @property
    def description(self) -> str:
        return f"{self.isa.name}, {self.threads} thread{'s' * (self.threads > 1)}"

    def bandwidth(self) -> float:
        code = load_kernels([_SCAN], self.isa, no_progress)
        memory = reserve(host.BANDWIDTH_PROBE_BYTES, huge_pages=True)
        memory[:] = 1
        rows = abi.Rows(address_of(memory), _SCAN_ROW_BYTES)
        team = self.join_team()
        try:
            return len(memory) / host.fastest(
                lambda: team.call(code[_SCAN], rows, len(memory) // rows.stride)
            )
        finally:
            self.leave_team()

    def load(self, network: Network, limits: Limits, progress: Progress = no_progress) -> "CpuExecutor":
        return CpuExecutor(self, network, limits, progress)

    def load_layers(self, layers: Sequence[Linear], progress: Progress = no_progress) -> CpuOps:
        return CpuOps(self, layers, progress)

    def join_team(self) -> Team:
        """Executors share one team, or an idle one's helpers would spin on a busy one's cores."""
        self._team = self._team or Team(self.threads, load_kernels([LEAD, HELP], self.isa, no_progress))
        self._users += 1
        return self._team

    def leave_team(self) -> None:
        self._users -= 1
        if self._team and not self._users:
            self._team.close()
            self._team = None


class CpuExecutor:
    def __init__(
        self,
        backend: CpuBackend,
        network: Network,
        limits: Limits,
        progress: Progress,
        lender: "CpuExecutor | None" = None,
    ) -> None:
        self._limits, self._kv, self._vocab_size = limits, network.kv_shape, network.vocab_size
        self._pool: Bytes = (
            lender._pool if lender and lender._kv == self._kv else reserve(limits.kv_bytes, huge_pages=True)
        )
        nodes, lent = trace(network), lender._open().parameters.matrices if lender else {}
        stack_weights(nodes)
        weights = [weight for node in nodes for weight in node.weights if weight not in lent]
        parameters = Parameters(backend.isa, backend.threads, weights, progress)
        parameters.matrices |= lent
        recorder = Recorder(parameters, limits, self._kv, address_of(self._pool))
        recorder.record(nodes)

        kernels = [call.kernel for call in recorder.calls]
        kernels += [self._compressor(*pair) for pair in combinations(KvPrecision, 2)]
        self._code = load_kernels([*kernels, LEAD, HELP], backend.isa, progress)
        self._program = recorder.link(self._code)
        self._recorder: Recorder | None = recorder  # it owns the memory that the program points into
        self._drawn = 0
        self._backend, self._team = backend, backend.join_team()

    @cached_property
    def arithmetic(self) -> str:
        """The processor counts, since makers round their approximate instructions differently."""
        compilers = f"Numba {version('numba')}, llvmlite {version('llvmlite')}"
        return f"cpu, {self._backend.isa.name}, {binding.get_host_cpu_name()}, {compilers}"

    def run(self, spans: Sequence[Span]) -> list[int]:
        return self._replay(spans, 0, self._program.length)

    def compute(self, spans: Sequence[Span]) -> None:
        self._replay(spans, 0, self._program.length - 1)

    def draw(self, spans: Sequence[Span]) -> list[int]:
        return self._replay(spans, self._program.length - 1, self._program.length)

    def logits(self, draw: int) -> Floats:
        return self._open().logits.row(range(self._drawn)[draw]).copy()

    def hidden(self) -> Floats:
        tensor = self._open().hidden
        rows = [tensor.row(index) for index in range(c_int64.from_address(tensor.counter).value)]
        return np.array(rows, np.float32).reshape(-1, tensor.columns)

    def load_beside(
        self, network: Network, limits: Limits, progress: Progress = no_progress
    ) -> "CpuExecutor":
        return CpuExecutor(self._backend, network, limits, progress, self)

    def move_pages(self, moves: Sequence[tuple[int, int]]) -> None:
        self._open()
        check_moves(moves, self._limits, self._kv)
        for source, target in moves:
            old, new = self._pool[page_offset(source) :], self._pool[page_offset(target) :]
            precisions = page_precision(source), page_precision(target)
            if precisions[0] == precisions[1]:
                size = self._kv.bytes_at(precisions[0])
                new[:size] = old[:size]
            else:
                arguments = abi.CompressArguments(address_of(old), address_of(new))
                self._team.call(
                    self._code[self._compressor(*precisions)], arguments, self._kv.layers * self._kv.heads
                )

    def read_pages(self, pages: Sequence[int]) -> Bytes:
        self._open()
        check_copies(pages, self._limits, self._kv)
        return np.stack([self._pool[page:][: self._kv.page_bytes] for page in pages])

    def write_pages(self, pages: Sequence[int], data: Bytes) -> None:
        self._open()
        check_copies(pages, self._limits, self._kv, data)
        for page, row in zip(pages, data, strict=True):
            self._pool[page:][: len(row)] = row

    def close(self) -> None:
        if self._recorder is not None:
            self._recorder, self._pool = None, np.empty(0, np.uint8)
            self._backend.leave_team()

    def _replay(self, spans: Sequence[Span], start: int, stop: int) -> list[int]:
        recorder = self._open()
        check_batch(spans, self._limits, self._kv, self._vocab_size)
        recorder.step.write(spans)
        if taken := recorder.taken:
            for index, values in enumerate(hidden_of(spans, taken.columns)):
                taken.row(index)[:] = values
        if not start and any(span.inputs for span in spans):
            self._team.run(self._program.part(0, start := recorder.embedding_calls))
            _put_rows(spans, recorder.embedded)
        self._team.run(self._program.part(start, stop))
        tokens = recorder.step.picked()
        self._drawn = len(tokens)
        return tokens

    def _open(self) -> Recorder:
        if self._recorder is None:
            raise BackendError("the executor is closed")
        return self._recorder

    def _compressor(self, source: KvPrecision, target: KvPrecision) -> Kernel:
        return Kernel("cache.make_compress", (self._kv.head_size, source, target))


def _put_rows(spans: Sequence[Span], embedded: Tensor) -> None:
    first = 0
    for span in spans:
        rows = range(first, first := first + len(span.tokens))
        for index, values in span.inputs.rows.items() if span.inputs else ():
            embedded.row(rows[index])[:] = values
