"""A network on a GPU: each step is one upload and one graph, and only token ids come back."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shohin.errors import BackendError
from shohin.kernels.backend import Network, Progress
from shohin.kernels.batch import Limits, Span, check_batch, check_moves
from shohin.kernels.cuda.blueprint import Blueprint, Results
from shohin.kernels.cuda.device import CudaDevice
from shohin.kernels.cuda.kernels import Launch, record, round_up
from shohin.kernels.cuda.step import Shape, StepWriter
from shohin.kernels.cuda.tiling import compress_kernel
from shohin.kernels.dense import require_text
from shohin.kernels.kv import PAGE_ALIGNMENT, KvPrecision, page_offset, page_precision
from shohin.kernels.lookahead import RunAhead
from shohin.kernels.weights import Bytes, Floats

_GRAPHS_KEPT = 256
_SPARE_PAGES = 4
_PATIENCE = 8  # before running ahead; drafting, which keeps breaking the pattern, never gets there


class _Side(NamedTuple):
    """What a step has to itself. There are two, since a step may be queued before the last is read."""

    staging: Bytes
    tokens: Bytes
    results: Results


class _Running(NamedTuple):
    side: int
    wait: Callable[[], None]


class CudaExecutor:
    def __init__(self, device: CudaDevice, network: Network, limits: Limits, progress: Progress) -> None:
        self._device = device
        self._limits = limits
        self._kv, self._vocab_size = network.kv_shape, network.vocab_size
        self._blueprint = Blueprint(device, network, limits)
        self._graph = lru_cache(_GRAPHS_KEPT)(self._capture)
        self._side = 0  # of the last run
        self._drawn: list[int] = []
        self._queue = device.open_queue()
        try:
            self._load(progress)
        except BaseException:
            self._queue.close()
            raise

    def run(self, spans: Sequence[Span]) -> list[int]:
        self._check(spans)
        return self._finish(self._ahead.start(spans, self._drawn), spans)

    def compute(self, spans: Sequence[Span]) -> None:
        self._check(spans)
        self._ahead.forget()
        self._graph(Blueprint.forward, self._writer.send(spans, self._sides[0].staging), 0)()

    def draw(self, spans: Sequence[Span]) -> list[int]:
        self._check(spans)
        shape = self._writer.send(spans, self._sides[1].staging)  # the first may not have been read yet
        if shape.draws:
            self._graph(Blueprint.sampling, shape, 0)()
        return self._finish(_Running(0, self._queue.mark()), spans)

    def logits(self, draw: int) -> Floats:
        logits = np.empty(self._vocab_size, np.float32)
        row = range(len(self._drawn))[draw]
        self._queue.download(logits, self._sides[self._side].results.logits + row * logits.nbytes)
        return logits

    def hidden(self, draw: int) -> Floats:
        raise BackendError("the CUDA back end keeps no hidden states")

    def move_pages(self, moves: Sequence[tuple[int, int]]) -> None:
        check_moves(moves, self._limits, self._kv)
        for source, destination in moves:
            self._ahead.forget()
            self._move(source, destination)

    def close(self) -> None:
        self._queue.close()
        self._graph.cache_clear()
        self._sides.clear()

    def _load(self, progress: Progress) -> None:
        queue, limits, blueprint = self._queue, self._limits, self._blueprint
        first_spare = round_up(limits.kv_bytes, PAGE_ALIGNMENT)
        pool_bytes = first_spare + _SPARE_PAGES * self._kv.page_bytes
        self._ahead = RunAhead(
            self._start,
            patience=_PATIENCE,
            context=limits.context,
            spare_pages=range(first_spare, pool_bytes, self._kv.page_bytes),
            discard=lambda running: running.wait(),  # its side is about to be reused
            move=self._move,
        )
        side_draws = limits.draws, min(limits.draws, limits.spans)
        self._check_room(
            blueprint.scratch_bytes + pool_bytes - limits.kv_bytes + 4 * self._vocab_size * sum(side_draws)
        )

        self._pool = queue.allocate(pool_bytes, zeroed=False)
        self._writer = StepWriter(queue, limits, self._vocab_size, blueprint.sharing)
        self._sides = []
        for draws in side_draws:
            tokens = queue.allocate_shared(4 * max(1, draws))
            results = Results(queue.allocate(4 * self._vocab_size * draws, zeroed=False), tokens.ctypes.data)
            self._sides.append(_Side(queue.allocate_shared(self._writer.capacity), tokens, results))
        blueprint.load(queue, self._writer, self._pool, progress)
        self._compile(progress)
        queue.mark()()

    def _check_room(self, working_bytes: int) -> None:
        needs = {
            "weights": self._blueprint.weight_bytes,
            "KV cache": self._limits.kv_bytes,
            "buffers": working_bytes,
        }
        if sum(needs.values()) > (free := self._device.free_memory()):
            sizes = ", ".join(f"{size / 2**20:,.0f} MiB of {name}" for name, size in needs.items())
            raise BackendError(
                f"the model does not fit on {self._device.name}: {sizes}; {free / 2**20:,.0f} MiB is free"
            )

    def _compile(self, progress: Progress) -> None:
        """Compile every kernel that a step can need, so that no request waits for the compiler."""
        kernels = {compress_kernel(self._kv, target) for target in (KvPrecision.Q8, KvPrecision.Q4)}
        for power in range(3, max(8, self._limits.tokens - 1).bit_length() + 1):
            tokens = min(1 << power, self._limits.tokens)
            shape = Shape.holding(tokens, min(tokens, self._limits.draws), 1, True, self._blueprint.sharing)
            launches = self._blueprint.whole(shape._replace(all_drawn=False), self._sides[0].results)
            kernels.update(launch.kernel for launch in launches)
        self._device.compile(kernels, progress)

    def _check(self, spans: Sequence[Span]) -> None:
        check_batch(spans, self._limits, self._kv, self._vocab_size)
        require_text(spans, "CUDA")

    def _start(self, spans: Sequence[Span], after: _Running | None) -> _Running:
        side = 1 - after.side if after else 0
        self._graph(Blueprint.whole, self._writer.send(spans, self._sides[side].staging), side)()
        return _Running(side, self._queue.mark())

    def _finish(self, running: _Running, spans: Sequence[Span]) -> list[int]:
        running.wait()
        self._side, draws = running.side, sum(len(span.draws) for span in spans)
        self._drawn = self._sides[running.side].tokens.view(np.int32)[:draws].tolist()
        return list(self._drawn)

    def _capture(
        self, part: Callable[[Blueprint, Shape, Results], list[Launch]], shape: Shape, side: int
    ) -> Callable[[], None]:
        return self._queue.capture(part(self._blueprint, shape, self._sides[side].results))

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
