"""Running steps: one evaluation each, and in steady decoding the next is queued before this one ends."""

from collections.abc import Sequence
from contextlib import suppress

import mlx.core as mx
import numpy as np

from shohin.errors import BackendError
from shohin.kernels.backend import Network, Progress
from shohin.kernels.batch import NO_TOKEN, Limits, Span, check_batch, check_moves
from shohin.kernels.dense import require_text
from shohin.kernels.lookahead import RunAhead
from shohin.kernels.mlx.device import MlxDevice, failure, queue
from shohin.kernels.mlx.forward import Computation, LoadedNetwork
from shohin.kernels.weights import Floats

_PATIENCE = 4  # before running ahead, since a wrong forecast wastes a whole step


class MlxExecutor:
    def __init__(self, device: MlxDevice, network: Network, limits: Limits, progress: Progress) -> None:
        self._device, self._limits = device, limits
        self._kv, self._vocab_size = network.kv_shape, network.vocab_size
        self._loaded: LoadedNetwork | None = LoadedNetwork(device, network, limits.kv_bytes, progress)
        self._logits: mx.array | None = None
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
        self._check(spans)
        loaded, self._computed = self._open(), None
        self._ahead.forget()
        with suppress(Exception):  # `draw` then runs the whole step, and deals with the fault
            step = loaded.forward(spans)
            queue(step.logits if any(span.draws for span in spans) else None, step.layers)
            self._computed = step

    def draw(self, spans: Sequence[Span]) -> list[int]:
        self._check(spans)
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
        assert self._logits is not None
        return np.array(self._logits[range(len(self._drawn))[draw]].astype(mx.float32))

    def hidden(self, draw: int) -> Floats:
        raise BackendError("the MLX back end keeps no hidden states")

    def move_pages(self, moves: Sequence[tuple[int, int]]) -> None:
        check_moves(moves, self._limits, self._kv)
        for source, destination in moves:
            self._ahead.forget()
            self._open().pool.move(source, destination)

    def close(self) -> None:
        mx.synchronize()
        self._loaded = self._logits = self._computed = None
        self._ahead.forget()
        mx.clear_cache()

    def _open(self) -> LoadedNetwork:
        if self._loaded is None:
            raise BackendError("the executor is closed")
        return self._loaded

    def _check(self, spans: Sequence[Span]) -> None:
        check_batch(spans, self._limits, self._kv, self._vocab_size)
        require_text(spans, "MLX")

    def _start(self, spans: Sequence[Span], after: Computation | None) -> Computation:
        step = self._open().step(spans, after)
        queue(step.tokens, step.layers)
        return step

    def _run(self, loaded: LoadedNetwork, spans: Sequence[Span]) -> list[int]:
        computed, self._computed = self._computed, None
        step = loaded.with_tokens(computed, spans) if computed else self._ahead.start(spans, self._drawn)
        drawn = step.drawn()
        if loaded.linears.dtype == mx.float16 and (ruin := _ruin(step, drawn)):
            step = self._widened(loaded, spans, ruin) or step
            drawn = step.drawn()
        self._logits, self._drawn = step.logits, drawn
        loaded.pool.write([spans[index] for index in step.order], step.layers)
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


def _ruin(step: Computation, drawn: list[int]) -> int:
    return step.ruined_tokens() + drawn.count(NO_TOKEN)
