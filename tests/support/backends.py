"""Every back end, for tests that each of them must pass."""

import pytest

from shohin.kernels.registry import open_unchecked

BACKENDS = [
    "reference",
    "cpu",
    pytest.param("cuda", marks=pytest.mark.cuda),
    pytest.param("mlx", marks=pytest.mark.mlx),
]


def open_for_test(name, threads=2):
    """CUDA runs in the emulator where there is no GPU. So does "metal": MLX with its custom kernels."""
    if name == "metal":
        from tests.kernels.mlx.shim import open_metal

        return open_metal()
    if name == "cuda":
        from tests.kernels.cuda.conftest import open_cuda

        return open_cuda()
    if name == "mlx":
        pytest.importorskip("mlx.core")  # an extra, which `pytest -m image` should not require
    return open_unchecked(name, threads, pytest.fail)
