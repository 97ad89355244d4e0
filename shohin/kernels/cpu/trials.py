"""Timing the candidates of tuning.py against the defaults, in turns, on random weights."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from statistics import geometric_mean, median
from time import perf_counter, sleep
from typing import NamedTuple

import numpy as np

from shohin.errors import BackendError
from shohin.kernels.backend import Executor, Ops, Progress, Tensor
from shohin.kernels.batch import Draw, Limits, Sampler, Span
from shohin.kernels.cpu.calls import linear_kernels
from shohin.kernels.cpu.executor import CpuBackend
from shohin.kernels.cpu.isa import Isa
from shohin.kernels.cpu.library import load_kernels
from shohin.kernels.cpu.tiling import tilings_of
from shohin.kernels.cpu.tuning import Tuning, candidates, thread_counts
from shohin.kernels.formats import FORMATS
from shohin.kernels.kv import KvShape
from shohin.kernels.layers import Linear, Norm

STEPS = (1, 4, 32)  # tokens: decoding, checking a draft, and prefill
LEAST_GAIN = 1.03  # less is noise
_NETWORK_BYTES = 128 << 20  # more than most processors' caches
_WIDTH, _ROUNDS = 2048, 7
_TEAM_SLEEPS_SECONDS = 0.003


class Trial(NamedTuple):
    name: str
    gains: list[float]  # over the default, for each of STEPS

    @property
    def gain(self) -> float:
        return geometric_mean(self.gains)


class _Stack:
    """Square matrices of one format, one after another."""

    vocab_size = _WIDTH
    kv_shape = KvShape(1, 1, 128)

    def __init__(self, name: str) -> None:
        form = FORMATS[name]
        values = np.random.default_rng(0).standard_normal((_WIDTH, _WIDTH), np.float32)
        stored = form.encode(values)
        norm, count = Norm(np.ones(_WIDTH, np.float32), 1e-6), -(-_NETWORK_BYTES // stored.nbytes)
        self.weights = [form.weight(_WIDTH, _WIDTH, lambda *rows: stored[slice(*rows)]) for _ in range(count)]
        self._layers = [Linear((weight,), norm) for weight in self.weights]

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        x = ops.embed(self.weights[0])
        for layer in self._layers[1:]:
            x = ops.linear(x, layer)
        return ops.linear(ops.keep_drawn(x), self._layers[0])


def tune(isa: Isa, progress: Progress) -> tuple[Tuning, list[Trial]]:
    """Each candidate is tried alone, and then the thread counts with all that won."""
    offered, (threads, *other_counts) = candidates(isa), thread_counts()
    stacks = {name: _Stack(name) for name in dict.fromkeys(each.weights for each in offered)}
    variants = [(stacks[each.weights], tried) for each in offered for tried in (isa, each.applied(isa))]
    tilings = [tilings_of(stack.weights[0], tried)[0] for stack, tried in variants]
    load_kernels([kernel for tiling in tilings for kernel in linear_kernels(tiling, None)], isa, progress)

    trials: list[Trial] = []

    def run(name: str, stack: _Stack, default: CpuBackend, other: CpuBackend) -> Trial:
        trials.append(Trial(name, _gains(name, stack, default, other)))
        progress("Timing", len(trials), len(offered) + len(other_counts))
        return trials[-1]

    winners: dict[str, Trial] = {}
    for each in offered:
        trial = run(
            each.name, stacks[each.weights], CpuBackend(threads, isa), CpuBackend(threads, each.applied(isa))
        )
        if trial.gain > (winners[each.field].gain if each.field in winners else LEAST_GAIN):
            winners[each.field] = trial
    names = [trial.name for trial in winners.values()]
    best = Tuning(1, threads, names).applied(isa)
    gains = {threads: LEAST_GAIN} | {
        count: run(
            f"threads={count}", stacks["Q2_0_G128"], CpuBackend(threads, best), CpuBackend(count, best)
        ).gain
        for count in other_counts
    }
    return Tuning(1, max(gains, key=gains.__getitem__), names), trials


def _gains(name: str, stack: _Stack, default: CpuBackend, other: CpuBackend) -> list[float]:
    limits = Limits(max(STEPS), 1, 1, max(STEPS), stack.kv_shape.sequence_bytes(max(STEPS)))
    with ExitStack() as exits:
        first, second = (exits.enter_context(closing(each.load(stack, limits))) for each in (default, other))
        gains = []
        for tokens in STEPS:
            spans = [Span.alone(stack.kv_shape, range(tokens), 0, [Draw(Sampler())])]
            gains.append(median(_seconds(first, spans) / _seconds(second, spans) for _ in range(_ROUNDS)))
            if not np.array_equal(first.logits(0), second.logits(0)):
                raise BackendError(f"{name} changes the kernels' results, which is a fault in Shohin")
        return gains


def _seconds(executor: Executor, spans: Sequence[Span]) -> float:
    sleep(_TEAM_SLEEPS_SECONDS)  # or the other's threads would still be spinning
    began = perf_counter()
    executor.run(spans)
    return perf_counter() - began
