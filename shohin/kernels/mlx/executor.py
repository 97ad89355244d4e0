"""Running steps: one evaluation each, and in steady decoding the next is queued before this one ends."""

import platform
from collections.abc import Sequence
from contextlib import suppress

import mlx.core as mx
import numpy as np
from msgspec.structs import replace

from shohin.errors import BackendError
from shohin.kernels.backend import Network, Progress, no_progress
from shohin.kernels.batch import NO_TOKEN, Limits, Slot, Span, check_batch, check_copies, check_moves
from shohin.kernels.lookahead import RunAhead
from shohin.kernels.mlx.device import MlxDevice, failure, queue
from shohin.kernels.mlx.forward import Computation, LoadedNetwork
from shohin.kernels.mlx.matrices import on_host
from shohin.kernels.mlx.pool import Pool
from shohin.kernels.weights import Bytes, Floats

_PATIENCE = 4  # before running ahead, since a wrong forecast wastes a whole step


class MlxExecutor:
    def __init__(
        self,
        device: MlxDevice,
        network: Network,
        limits: Limits,
        progress: Progress,
        lender: LoadedNetwork | None = None,
    ) -> None:
        self._device, self._limits = device, limits
        self._kv, self._vocab_size = network.kv_shape, network.vocab_size
        self._loaded: LoadedNetwork | None = LoadedNetwork(device, network, limits.kv_bytes, progress, lender)
        # Metal's compiler comes with the system. A probe that fails later is another model's.
        self._fixed_arithmetic = ", ".join([device.description, platform.release(), *device.failed_probes])
        self._results: tuple[mx.array, ...] = ()  # the last step's hidden states and logits
        self._hidden_rows: Sequence[int] = ()
        self._computed: Computation | None = None  # and not yet drawn from
        self._drawn: list[int] = []
        spare_pages = [0] * limits.spans  # a step writes no page itself, so they need not be real
        self._ahead = RunAhead(
            self._start, patience=_PATIENCE, context=limits.context, spare_pages=spare_pages
        )

    def run(self, spans: Sequence[Span]) -> list[int]:
        self._computed = None
        return self.draw(spans)

    def compute(self, spans: Sequence[Span]) -> None:
        check_batch(spans, self._limits, self._kv, self._vocab_size)
        loaded, self._computed = self._open(), None
        self._ahead.forget()
        with suppress(Exception):  # `draw` then runs the whole step, and deals with the fault
            step = loaded.forward(spans)
            queue(step.logits if any(span.draws for span in spans) else None, step.stored)
            self._computed = step

    def draw(self, spans: Sequence[Span]) -> list[int]:
        check_batch(spans, self._limits, self._kv, self._vocab_size)
        loaded, device = self._open(), self._device
        try:
            return self._run(loaded, spans)
        except Exception as error:
            if not device.custom_kernels:
                raise
            fault = failure(error)
        # A step changes nothing until it succeeds, so it can be tried again on stock operations.
        device.custom_kernels = False
        self._ahead.forget()
        try:
            drawn = self._run(loaded, spans)
        except Exception:
            device.custom_kernels = True  # they were not to blame
            raise
        device.notify(f"Using stock operations, because a step with custom Metal kernels {fault}.")
        return drawn

    def logits(self, draw: int) -> Floats:
        return np.array(self._results[1][range(len(self._drawn))[draw]].astype(mx.float32))

    def hidden(self) -> Floats:
        mx.eval(rows := self._results[0])  # a step with no draw has not needed them
        return on_host(rows).take(self._hidden_rows, axis=0).astype(np.float32)

    def load_beside(
        self, network: Network, limits: Limits, progress: Progress = no_progress
    ) -> "MlxExecutor":
        with self._device.loading():
            return MlxExecutor(self._device, network, limits, progress, self._open())

    def move_pages(self, moves: Sequence[tuple[int, int]]) -> None:
        check_moves(moves, self._limits, self._kv)
        pool = self._pool_for([source for source, _ in moves], [destination for _, destination in moves])
        for move in moves:
            pool.move(*move)

    def read_pages(self, pages: Sequence[int]) -> Bytes:
        check_copies(pages, self._limits, self._kv)
        pool = self._pool_for(read=pages, written=())
        words = np.array([pool.page(page) for page in pages], np.uint16)
        return words.view(np.uint8).reshape(len(pages), self._kv.page_bytes)

    def write_pages(self, pages: Sequence[int], data: Bytes) -> None:
        check_copies(pages, self._limits, self._kv, data)
        pool = self._pool_for(read=(), written=pages)
        for page, row in zip(pages, data, strict=True):
            pool.page(page).view(np.uint8)[:] = row

    @property
    def arithmetic(self) -> str:
        kernels = "custom" if self._device.custom_kernels else "stock"
        return f"{self._fixed_arithmetic}, {self._open().linears.dtype}, {kernels} kernels"

    def close(self) -> None:
        mx.synchronize()
        self._loaded, self._computed, self._results = None, None, ()
        self._ahead.forget()
        self._device.release(self)

    def _pool_for(self, read: Sequence[int], written: Sequence[int]) -> Pool:
        """Ready for the host to copy from some pages and to others."""
        loaded = self._open()
        loaded.slots.make_way(read, written)
        self._ahead.overwriting(written)
        return loaded.pool

    def _open(self) -> LoadedNetwork:
        if self._loaded is None:
            raise BackendError("the executor is closed")
        return self._loaded

    def _start(self, spans: Sequence[Span], after: Computation | None) -> Computation:
        if after:
            spans = [_committing(*each) for each in zip(spans, after.slots, strict=True)]
        step = self._open().step(spans, after)
        queue(step.tokens, step.stored)
        return step

    def _queued(self, spans: Sequence[Span]) -> Computation:
        """A step that ran ahead has committed its tokens, and is of no use if one is to stay pending."""
        step = self._ahead.start(spans, self._drawn)
        slots = zip(step.slots, (spans[index].slot for index in step.order), strict=True)
        if any(made and asked and made.commits != asked.commits for made, asked in slots):
            self._ahead.forget()
            step = self._ahead.start(spans, self._drawn)
        return step

    def _run(self, loaded: LoadedNetwork, spans: Sequence[Span]) -> list[int]:
        computed, self._computed = self._computed, None
        step = loaded.with_tokens(computed, spans) if computed else self._queued(spans)
        drawn = step.drawn()
        if loaded.linears.dtype == mx.float16 and (ruin := _ruin(step, drawn)):
            step = self._widened(loaded, spans, ruin) or step
            drawn = step.drawn()
        loaded.commit(step, spans)
        self._results, self._hidden_rows, self._drawn = (step.hidden, step.logits), step.hidden_rows, drawn
        self._device.trim_cache()
        return list(drawn)

    def _widened(self, loaded: LoadedNetwork, spans: Sequence[Span], ruin: int) -> Computation | None:
        """The step in float32, which then stays, unless that mends nothing: a bad weight is no overflow."""
        loaded.compute_in(mx.float32)
        step = loaded.step(spans)
        if _ruin(step, step.drawn()) >= ruin:
            loaded.compute_in(mx.float16)
            return None
        self._device.notify("Using float32, which is slower, because the model overflows float16.")
        self._ahead.forget()
        return step


def _committing(span: Span, before: Slot | None) -> Span:
    """A step ahead overwrites no state here. So it need not hold its token back, nor take effect in vain."""
    return replace(span, slot=Slot(before.pages, before.commits, span.start + 1)) if before else span


def _ruin(step: Computation, drawn: list[int]) -> int:
    return step.ruined_tokens() + drawn.count(NO_TOKEN)
