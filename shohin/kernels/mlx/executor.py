"""Running steps: one evaluation each, and in steady decoding the next is queued before this one ends."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from shohin.errors import BackendError
from shohin.kernels.backend import Network, Progress
from shohin.kernels.batch import Limits, Span, check_batch, check_moves
from shohin.kernels.lookahead import Guess
from shohin.kernels.mlx.device import Device, failure, queue
from shohin.kernels.mlx.forward import LoadedNetwork, Step
from shohin.kernels.weights import Floats

_RIGHT_GUESSES_NEEDED = 4  # in a row, since a wrong one wastes a whole step


class MlxExecutor:
    def __init__(self, device: Device, network: Network, limits: Limits, progress: Progress) -> None:
        self._device, self._limits = device, limits
        self._kv, self._vocab_size = network.kv_shape, network.vocab_size
        self._loaded: LoadedNetwork | None = LoadedNetwork(device, network, limits.kv_bytes, progress)
        self._logits: mx.array | None = None
        self._drawn: list[int] = []
        self._guess: Guess | None = None
        self._ahead: Step | None = None
        self._right_guesses = 0

    def run(self, spans: Sequence[Span]) -> list[int]:
        check_batch(spans, self._limits, self._kv, self._vocab_size)
        loaded, device = self._open(), self._device
        try:
            return self._run(loaded, spans)
        except Exception as error:
            if not device.custom_kernels:
                raise
            fault = failure(error)
        # A step changes nothing until it succeeds, so it can be tried again on stock operations.
        device.custom_kernels, self._guess = False, None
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

    def move_pages(self, moves: Sequence[tuple[int, int]]) -> None:
        check_moves(moves, self._limits, self._kv)
        for source, destination in moves:
            self._guess = None
            self._open().pool.move(source, destination)

    def close(self) -> None:
        mx.synchronize()
        self._loaded = self._logits = self._ahead = None
        mx.clear_cache()

    def _open(self) -> LoadedNetwork:
        if self._loaded is None:
            raise BackendError("the executor is closed")
        return self._loaded

    def _run(self, loaded: LoadedNetwork, spans: Sequence[Span]) -> list[int]:
        step = self._take_ahead(spans) or _start(loaded.step(spans))
        # A step writes no page itself, so the guess needs no real spare ones.
        self._guess = Guess.after(spans, self._limits.context, spare_pages=[0] * len(spans))
        if self._guess and self._right_guesses >= _RIGHT_GUESSES_NEEDED:
            self._ahead = _start(loaded.step(self._guess.spans, step))
        mx.eval(step.tokens, step.layers)
        if loaded.linears.dtype == mx.float16 and step.has_overflowed():
            self._device.notify("Using float32, which is slower, because the model overflows float16.")
            loaded.widen()
            self._guess = None
            return self._run(loaded, spans)
        self._logits, self._drawn = step.logits, [] if step.tokens is None else np.array(step.tokens).tolist()
        if step.layers:
            loaded.pool.write([spans[index] for index in step.order], step.layers)
        self._device.trim_cache()
        return list(self._drawn)

    def _take_ahead(self, spans: Sequence[Span]) -> Step | None:
        """The step that is running already, if it is this one."""
        ahead, self._ahead = self._ahead, None
        is_right = self._guess is not None and self._guess.matches(spans, self._drawn)
        self._right_guesses = self._right_guesses + 1 if is_right else 0
        return ahead if is_right else None


def _start(step: Step) -> Step:
    queue(step.tokens, step.layers)
    return step
