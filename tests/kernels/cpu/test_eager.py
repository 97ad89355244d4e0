"""What is particular to the CPU's eager operations. tests/kernels/test_eager.py has the formulas."""

import threading
from contextlib import closing

import numpy as np
import psutil
import pytest

from shohin.errors import BackendError, ModelError
from shohin.kernels.cpu import CpuBackend, memory
from shohin.kernels.eager import Gelu, GroupNorm, Heads
from shohin.kernels.formats import FORMATS
from shohin.kernels.layers import Linear, Norm
from shohin.kernels.reference import ReferenceBackend
from tests.support.networks import random_weight

HEADS = Heads(2, 1, 32)
RNG = np.random.default_rng(0)
MIX, NARROW = (
    Linear(tuple(random_weight(RNG, FORMATS["F32"].layout, count, HEADS.columns) for count in rows))
    for rows in ([5, 123], [21])
)


def every_operation(backend, rows):
    """A chain of them, at sizes that fill no tile, band or block."""
    rng = np.random.default_rng(rows)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    with closing(backend.load_layers([MIX, NARROW])) as ops:
        x, norm = ops.upload(normal(rows, HEADS.columns)), Norm(normal(32), 1e-6)
        qkv = ops.rotate(ops.linear(x, MIX, residual=x), HEADS, norm, norm, ops.upload(normal(rows, 32)))
        visible = rng.integers(1, rows, rows, np.int32, endpoint=True)
        lengths = np.diff(np.unique([0, rows // 3, rows // 2, rows])).astype(np.int32)
        mixed = ops.join([ops.attend(qkv, HEADS, lengths=lengths), ops.attend(qkv, HEADS, visible)])
        y = ops.linear(ops.take(mixed, rng.integers(-1, 2 * rows, (rows + 2, 2), np.int32)), NARROW)
        z = ops.group_norm(y, GroupNorm(3, normal(21), normal(21), 1e-6), silu=True)
        z = ops.add_gated(ops.gelu(z, Gelu.EXACT), ops.modulate(y, normal(21), normal(21), 1e-6), normal(21))
        return ops.download(ops.take(z, rng.integers(-1, rows, (rows, 3), np.int32, endpoint=True)))


@pytest.mark.tier
@pytest.mark.parametrize("rows", [1, 49, 301])
def test_odd_sizes_match_the_reference_and_are_the_same_on_any_threads(rows):
    alone = every_operation(CpuBackend(threads=1), rows)
    np.testing.assert_allclose(alone, every_operation(ReferenceBackend(), rows), atol=2e-4)
    assert np.array_equal(every_operation(CpuBackend(threads=3), rows), alone)


@pytest.mark.tier
def test_rounding_is_fine_at_any_scale_and_cannot_overflow():
    """The largest sums come from a row that is parallel to one of the matrix's."""
    weights = np.vstack([np.ones(4096), np.eye(1, 4096), RNG.standard_normal((33, 4096))]).astype(np.float32)
    matrix = FORMATS["F32"].weight(*weights.shape, lambda start, stop: weights[start:stop].view(np.uint8))
    x, layer = (
        weights * np.geomspace(1e-8, 1e8, 35, dtype=np.float32)[:, None],
        Linear((matrix,), may_round=True),
    )
    with closing(CpuBackend(threads=2).load_layers([layer])) as ops:
        y, blank, last = (ops.download(ops.linear(ops.upload(each), layer)) for each in (x, 0 * x, x[-1:]))
    lengths = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(weights, axis=1))
    assert np.abs((y - x.astype(float) @ weights.T) / lengths).max() < 1e-4
    assert np.array_equal(y[-1:], last) and not blank.any()


def test_what_recycled_memory_held_does_not_matter(monkeypatch):
    clean, lend = every_operation(CpuBackend(threads=2), 101), memory.Pool.lend

    def lend_nans(pool, size):
        loan = lend(pool, size)
        loan[:] = 0xFF
        return loan

    monkeypatch.setattr(memory.Pool, "lend", lend_nans)
    assert np.array_equal(every_operation(CpuBackend(threads=2), 101), clean)


MISFITS = {
    "-1 to 3": lambda ops, x: ops.take(x, np.array([[4]], np.int32)),
    "1 to 4": lambda ops, x: ops.attend(x, HEADS, np.array([1, 2, 0, 4], np.int32)),
    "have 5 rows": lambda ops, x: ops.attend(x, HEADS, lengths=np.array([2, 3], np.int32)),
    "expects 96 columns": lambda ops, x: ops.attend(x, Heads(1, 1, 32)),
    "expects 4 rows": lambda ops, x: ops.linear(x, MIX, ops.join([x, x])),
    "gets 256": lambda ops, x: ops.join([x, ops.take(x, np.zeros((1, 2), np.int32))]),
    "does not fit 128": lambda ops, x: ops.add_gated(x, x, np.ones(5, np.float32)),
    "not loaded": lambda ops, x: ops.linear(x, NARROW),
}


@pytest.mark.parametrize("message", MISFITS)
def test_a_misfit_never_reaches_a_kernel(message):
    with (
        closing(CpuBackend(threads=1).load_layers([MIX])) as ops,
        pytest.raises((ValueError, ModelError, BackendError), match=message),
    ):
        MISFITS[message](ops, ops.upload(np.zeros((4, HEADS.columns), np.float32)))


def test_memory_is_reused_only_once_it_is_let_go():
    pool = memory.Pool()
    first, second = pool.lend(4096), pool.lend(4096)
    first[:], second[:] = 1, 2
    del first
    assert (pool.lend(4096) == 1).all() and (second == 2).all()


def test_idle_memory_is_bounded_and_closing_returns_it_with_the_threads(monkeypatch):
    def resident():
        return psutil.Process().memory_info().rss >> 20

    monkeypatch.setattr(memory, "_IDLE_BYTES", 32 << 20)
    threads, ops = threading.active_count(), CpuBackend(threads=3).load_layers([MIX])
    x, before = ops.upload(np.ones((1, 1 << 14), np.float32)), resident()
    for rows in range(512, 520):  # 32 MiB each, and none fits another's memory
        ops.take(x, np.zeros((rows, 1), np.int32))
    assert resident() < before + 100
    ops.close()
    assert resident() < before + 16
    assert threading.active_count() == threads
    with pytest.raises(BackendError, match="closed"):
        ops.join([x])
