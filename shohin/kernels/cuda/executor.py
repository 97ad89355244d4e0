"""A network on a GPU: each step is one upload and one graph, and only token ids come back."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shohin.errors import BackendError
from shohin.kernels.backend import Network, Progress
from shohin.kernels.batch import Limits, Span, check_batch, check_moves
from shohin.kernels.cuda.device import Device
from shohin.kernels.cuda.kernels import Launch, record, round_up
from shohin.kernels.cuda.planner import Planner, Results
from shohin.kernels.cuda.step import Shape, StepWriter
from shohin.kernels.cuda.tiling import compress_kernel
from shohin.kernels.kv import PAGE_ALIGNMENT, KvPrecision, page_offset, page_precision
from shohin.kernels.lookahead import Guess
from shohin.kernels.weights import Bytes, Floats

_GRAPHS_KEPT = 256
_SPARE_PAGES = 4
_RIGHT_GUESSES_NEEDED = (
    8  # before running ahead; drafting, which keeps breaking the pattern, never gets there
)


class _Slot(NamedTuple):
    """What a step has to itself. There are two, since a step may be queued before the last is read."""

    staging: Bytes
    tokens: Bytes
    results: Results


class _Running(NamedTuple):
    slot: int
    wait: Callable[[], None]


class CudaExecutor:
    def __init__(self, device: Device, network: Network, limits: Limits, progress: Progress) -> None:
        self._device = device
        self._limits = limits
        self._kv, self._vocab_size = network.kv_shape, network.vocab_size
        self._planner = Planner(device, network, limits)
        self._graph = lru_cache(_GRAPHS_KEPT)(self._capture)
        self._slot = 0  # of the last run
        self._drawn: list[int] = []
        self._guess: Guess | None = None
        self._ahead: _Running | None = None
        self._right_guesses = 0
        self._queue = device.open_queue()
        try:
            self._load(progress)
        except BaseException:
            self._queue.close()
            raise

    def run(self, spans: Sequence[Span]) -> list[int]:
        check_batch(spans, self._limits, self._kv, self._vocab_size)
        running = self._take_ahead(spans) or self._start(spans, slot=0)
        self._guess = Guess.after(spans, self._limits.context, self._spare_pages)
        if self._guess and self._right_guesses >= _RIGHT_GUESSES_NEEDED:
            self._ahead = self._start(self._guess.spans, 1 - running.slot)
        running.wait()
        self._slot, draws = running.slot, sum(len(span.draws) for span in spans)
        self._drawn = self._slots[running.slot].tokens.view(np.int32)[:draws].tolist()
        return list(self._drawn)

    def logits(self, draw: int) -> Floats:
        logits = np.empty(self._vocab_size, np.float32)
        row = range(len(self._drawn))[draw]
        self._queue.download(logits, self._slots[self._slot].results.logits + row * logits.nbytes)
        return logits

    def move_pages(self, moves: Sequence[tuple[int, int]]) -> None:
        check_moves(moves, self._limits, self._kv)
        for source, destination in moves:
            self._guess = None
            self._move(source, destination)

    def close(self) -> None:
        self._queue.close()
        self._graph.cache_clear()
        self._slots.clear()

    def _load(self, progress: Progress) -> None:
        queue, limits, planner = self._queue, self._limits, self._planner
        first_spare = round_up(limits.kv_bytes, PAGE_ALIGNMENT)
        pool_bytes = first_spare + _SPARE_PAGES * self._kv.page_bytes
        self._spare_pages = range(first_spare, pool_bytes, self._kv.page_bytes)
        slot_draws = limits.draws, min(limits.draws, limits.spans)
        self._check_room(
            planner.scratch_bytes + pool_bytes - limits.kv_bytes + 4 * self._vocab_size * sum(slot_draws)
        )

        self._pool = queue.allocate(pool_bytes, zeroed=False)
        self._writer = StepWriter(queue, limits, self._vocab_size, planner.sharing)
        self._slots = []
        for draws in slot_draws:
            tokens = queue.allocate_shared(4 * max(1, draws))
            results = Results(queue.allocate(4 * self._vocab_size * draws, zeroed=False), tokens.ctypes.data)
            self._slots.append(_Slot(queue.allocate_shared(self._writer.capacity), tokens, results))
        planner.load(queue, self._writer, self._pool, progress)
        self._compile(progress)
        queue.mark()()

    def _check_room(self, working_bytes: int) -> None:
        needs = {
            "weights": self._planner.weight_bytes,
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
            shape = Shape.holding(tokens, min(tokens, self._limits.draws), 1, True, self._planner.sharing)
            launches = self._planner.launches(shape._replace(all_drawn=False), self._slots[0].results)
            kernels.update(launch.kernel for launch in launches)
        self._device.compile(kernels, progress)

    def _take_ahead(self, spans: Sequence[Span]) -> _Running | None:
        """The step that is running already, if it is this one."""
        guess, ahead, self._ahead = self._guess, self._ahead, None
        if guess is None or not guess.matches(spans, self._drawn):
            self._right_guesses = 0
            if ahead:
                ahead.wait()  # its slot is about to be reused
            return None
        self._right_guesses += 1
        if ahead:
            for spare, page in guess.new_pages(spans):
                self._move(spare, page)
        return ahead

    def _start(self, spans: Sequence[Span], slot: int) -> _Running:
        self._graph(self._writer.send(spans, self._slots[slot].staging), slot)()
        return _Running(slot, self._queue.mark())

    def _capture(self, shape: Shape, slot: int) -> Callable[[], None]:
        return self._queue.capture(self._planner.launches(shape, self._slots[slot].results))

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
