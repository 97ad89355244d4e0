"""A network on a GPU: each step is one upload and one graph, and only token ids come back."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shohin.errors import BackendError
from shohin.kernels.backend import Network, Progress, no_progress
from shohin.kernels.batch import Limits, Span, check_batch, check_copies, check_moves, hidden_of
from shohin.kernels.cuda.blueprint import Blueprint
from shohin.kernels.cuda.kernels import Launch, record
from shohin.kernels.cuda.launches import Launches
from shohin.kernels.cuda.parameters import Matrix, Parameters
from shohin.kernels.cuda.step import Shape, StepWriter, check_inputs
from shohin.kernels.cuda.tiling import compress_kernel
from shohin.kernels.kv import KvPrecision, page_offset, page_precision
from shohin.kernels.lookahead import RunAhead
from shohin.kernels.weights import Bytes, Floats

_GRAPHS_KEPT = 256
_PATIENCE = 8  # before running ahead; drafting, which keeps breaking the pattern, never gets there


class _Side(NamedTuple):
    """The shared memory that a step has to itself."""

    staging: Bytes
    tokens: Bytes


class _Running(NamedTuple):
    side: int
    wait: Callable[[], None]


class CudaExecutor:
    def __init__(
        self, blueprint: Blueprint, progress: Progress, lender: "CudaExecutor | None" = None
    ) -> None:
        self._blueprint, device = blueprint, blueprint.device
        self._limits, self._kv = blueprint.limits, blueprint.kv
        self.arithmetic = ", ".join(["cuda", device.name, device.versions, *blueprint.arithmetic])
        self._graph = lru_cache(_GRAPHS_KEPT)(self._capture)
        self._side = 0  # of the last run
        self._drawn: list[int] = []
        self._hidden_rows = 0
        self._lent_pool: int | None = lender._pool if lender and lender._kv == self._kv else None
        self._check_room()
        self._queue = device.open_queue()
        try:
            self._load(progress, lender._parameters.matrices if lender else {})
        except BaseException:
            self._queue.close()
            raise

    def run(self, spans: Sequence[Span]) -> list[int]:
        self._check(spans)
        return self._finish(self._ahead.start(spans, self._drawn), spans)

    def compute(self, spans: Sequence[Span]) -> None:
        self._check(spans)
        self._ahead.forget()
        self._put_rows(spans)
        self._graph(Launches.forward, self._writer.send(spans, self._sides[0].staging), 0)()

    def draw(self, spans: Sequence[Span]) -> list[int]:
        self._check(spans)
        shape = self._writer.send(spans, self._sides[1].staging)  # the first may not have been read yet
        if shape.draws:
            self._graph(Launches.sampling, shape, 0)()
        return self._finish(_Running(0, self._queue.mark()), spans)

    def logits(self, draw: int) -> Floats:
        logits, row = np.empty(self._blueprint.vocab_size, np.float32), range(len(self._drawn))[draw]
        self._queue.download(logits, self._addresses["logits", self._side] + row * logits.nbytes)
        return logits

    def hidden(self) -> Floats:
        rows = np.empty((self._hidden_rows, self._blueprint.hidden.width), np.float32)
        self._queue.download(rows, self._addresses["hidden", self._side])
        return rows

    def load_beside(
        self, network: Network, limits: Limits, progress: Progress = no_progress
    ) -> "CudaExecutor":
        own, lent = self._blueprint, self._parameters.matrices
        return CudaExecutor(
            Blueprint(own.device, own.arithmetic, network, limits, own.stored, lent), progress, self
        )

    def move_pages(self, moves: Sequence[tuple[int, int]]) -> None:
        check_moves(moves, self._limits, self._kv)
        self._ahead.overwriting([destination for _, destination in moves])
        for source, destination in moves:
            self._move(source, destination)

    def read_pages(self, pages: Sequence[int]) -> Bytes:
        check_copies(pages, self._limits, self._kv)
        data = np.empty((len(pages), self._kv.page_bytes), np.uint8)
        self._queue.mark()()
        for page, row in zip(pages, data, strict=True):
            self._queue.download(row, self._pool + page)
        return data

    def write_pages(self, pages: Sequence[int], data: Bytes) -> None:
        check_copies(pages, self._limits, self._kv, data)
        self._ahead.overwriting(pages)
        for page, row in zip(pages, data, strict=True):
            self._queue.upload(self._pool + page, np.ascontiguousarray(row))

    def close(self) -> None:
        self._queue.close()
        self._graph.cache_clear()
        self._sides.clear()

    def _check_room(self) -> None:
        blueprint, device = self._blueprint, self._blueprint.device
        needs = {
            "weights": blueprint.weight_bytes,
            "KV cache": 0 if self._lent_pool else self._limits.kv_bytes,
            "buffers": blueprint.buffer_bytes,
        }
        if sum(needs.values()) > (free := device.free_memory()):
            sizes = ", ".join(f"{size / 2**20:,.0f} MiB of {name}" for name, size in needs.items())
            raise BackendError(
                f"the model does not fit on {device.name}: {sizes}; {free / 2**20:,.0f} MiB is free"
            )

    def _load(self, progress: Progress, lent: dict[Matrix, int]) -> None:
        queue, blueprint = self._queue, self._blueprint
        self._ahead = RunAhead(
            self._start,
            patience=_PATIENCE,
            context=self._limits.context,
            spare_pages=blueprint.spare_pages,
            discard=lambda running: running.wait(),  # its side is about to be reused
            move=self._move,
        )
        self._addresses = {key: queue.allocate(size) for key, size in blueprint.buffers.items()}
        self._pool: int = self._lent_pool or queue.allocate(blueprint.spare_pages.stop, zeroed=False)
        self._addresses["pool"] = self._pool
        self._writer = StepWriter(queue, self._addresses["step"], blueprint.geometry, blueprint.vocab_size)
        self._sides = []
        for side, draws in enumerate(blueprint.side_draws):
            tokens = queue.allocate_shared(4 * max(1, draws))
            self._addresses["tokens", side] = tokens.ctypes.data
            self._sides.append(_Side(queue.allocate_shared(blueprint.buffers["step"]), tokens))
        multiprocessors = blueprint.device.multiprocessors
        self._parameters = Parameters(
            queue, multiprocessors, blueprint.matrices, progress, blueprint.arithmetic
        )
        self._parameters.matrices |= lent
        self._compile(progress)
        queue.mark()()

    def _compile(self, progress: Progress) -> None:
        """Compile every kernel that a step can need, so that no request waits for the compiler."""
        limits = self._limits
        kernels = {compress_kernel(self._kv, target) for target in (KvPrecision.Q8, KvPrecision.Q4)}
        for power in range(3, max(8, limits.tokens - 1).bit_length() + 1):
            tokens = min(1 << power, limits.tokens)
            shape = self._blueprint.geometry.shape(tokens, min(tokens, limits.draws), 1, True, 1)
            for all_drawn in {False, shape.all_drawn}:
                launches = self._launches(shape._replace(all_drawn=all_drawn), 0).whole()
                kernels.update(launch.kernel for launch in launches)
        self._blueprint.device.compile(kernels, progress)

    def _check(self, spans: Sequence[Span]) -> None:
        check_batch(spans, self._limits, self._kv, self._blueprint.vocab_size)
        for span in spans:
            if span.inputs:
                check_inputs(span, span.inputs, self._blueprint.embedded.width)

    def _start(self, spans: Sequence[Span], after: _Running | None) -> _Running:
        side = 1 - after.side if after else 0
        self._put_rows(spans)
        self._graph(Launches.whole, self._writer.send(spans, self._sides[side].staging), side)()
        return _Running(side, self._queue.mark())

    def _put_rows(self, spans: Sequence[Span]) -> None:
        """Those that spans bring go straight to where the kernels would have written them."""
        if taken := self._blueprint.taken:
            self._queue.upload(self._addresses[taken], hidden_of(spans, taken.width))
        first, embedded = 0, self._blueprint.embedded
        for span in spans:
            for index, row in span.inputs.rows.items() if span.inputs else ():
                address = self._addresses[embedded] + 4 * embedded.width * (first + index)
                self._queue.upload(address, np.ascontiguousarray(row, np.float32))
            first += len(span.tokens)

    def _finish(self, running: _Running, spans: Sequence[Span]) -> list[int]:
        running.wait()
        self._side, draws = running.side, sum(len(span.draws) for span in spans)
        self._drawn = self._sides[running.side].tokens.view(np.int32)[:draws].tolist()
        self._hidden_rows = draws if self._blueprint.hidden.drawn else sum(len(span.tokens) for span in spans)
        return list(self._drawn)

    def _launches(self, shape: Shape, side: int) -> Launches:
        return Launches(self._blueprint, self._parameters, self._addresses, shape, side)

    def _capture(
        self, part: Callable[[Launches], Iterator[Launch]], shape: Shape, side: int
    ) -> Callable[[], None]:
        return self._queue.capture(list(part(self._launches(shape, side))))

    def _move(self, source: int, destination: int) -> None:
        kv, precision = self._kv, page_precision(destination)
        if precision is page_precision(source):
            addresses = self._pool + page_offset(destination), self._pool + page_offset(source)
            self._queue.copy(*addresses, kv.bytes_at(precision))
        else:
            arguments = record("Compress")(pool=self._pool, source=source, destination=destination)
            self._queue.launch(
                Launch(compress_kernel(kv, precision), (kv.layers * kv.heads, 1, 1), arguments)
            )
