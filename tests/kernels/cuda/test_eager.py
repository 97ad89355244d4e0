"""What is particular to the GPU's eager products. tests/kernels/test_eager.py has the formulas."""

from contextlib import closing

import numpy as np
import pytest

from shohin.errors import BackendError, ModelError
from shohin.kernels.cuda import CudaBackend, eager
from shohin.kernels.layers import Linear
from tests.kernels.cuda.emulator import Emulator
from tests.kernels.cuda.layouts import LAYOUTS
from tests.support.networks import random_weight

pytestmark = pytest.mark.cuda

RNG = np.random.default_rng(0)
PACKED, DENSE = (random_weight(RNG, LAYOUTS[name], 37, 256) for name in ("Q2_0", "F16"))
X = RNG.standard_normal((7, 256), np.float32)


def product(backend, layer, x):
    with closing(backend.load_layers([layer])) as ops:
        return ops.download(ops.linear(ops.upload(x), layer))


def assert_close(actual, expected):
    assert (np.linalg.norm(actual - expected, axis=1) <= 4e-3 * np.linalg.norm(expected, axis=1)).all()


def test_rows_may_be_zero_or_far_outside_half_precision(backend):
    x = X * np.array([0, 1e-12, 1e-6, 1, 1e5, 1e9, 1e14], np.float32)[:, None]
    assert_close(product(backend, Linear((PACKED,)), x), x.astype(float) @ PACKED.to_floats().T)


def test_matrices_may_differ_in_layout_and_rows_come_in_bands(backend, monkeypatch):
    monkeypatch.setattr(eager, "BAND_ROWS", 3)
    first, second = X @ PACKED.to_floats().T, X @ DENSE.to_floats().T
    bias = np.arange(74, dtype=np.float32) / 74
    assert_close(product(backend, Linear((PACKED, DENSE), bias=bias), X), np.hstack([first, second]) + bias)
    assert_close(
        product(backend, Linear((PACKED, DENSE), gated=True), X), first / (1 + np.exp(-first)) * second
    )


def test_hopper_s_instructions_serve_a_long_band_and_change_no_bit(using, monkeypatch):
    monkeypatch.setattr(eager, "BAND_ROWS", 67)
    x, layer = np.resize(X, (70, 256)), Linear((PACKED,))
    assert np.array_equal(product(using("wgmma"), layer, x), product(using("f16"), layer, x))


def test_rows_of_another_width_never_reach_the_kernel(backend):
    with pytest.raises(ModelError, match="expects 256 columns and gets 128"):
        product(backend, Linear((PACKED,)), X[:, :128])


def test_the_memory_comes_back_on_closing_and_after_a_failed_load():
    device, small, large = Emulator(memory=10_000), Linear((PACKED,)), Linear((DENSE,))
    with pytest.raises(BackendError, match="full"):
        CudaBackend(device).load_layers([small, large])
    ops = CudaBackend(device).load_layers([small])
    assert device.memory < 10_000
    ops.close()
    assert device.memory == 10_000
    with pytest.raises(BackendError, match="closed"):
        ops.linear(ops.upload(X), small)
