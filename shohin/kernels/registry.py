"""Choosing a back end by name."""

import platform
import warnings
from collections.abc import Callable
from importlib.util import find_spec

from shohin.errors import BackendError
from shohin.kernels.backend import Backend
from shohin.kernels.cpu import CpuBackend
from shohin.kernels.cuda import CudaBackend
from shohin.kernels.formats import FORMATS
from shohin.kernels.mlx import open_mlx
from shohin.kernels.probe import QUICK_STEPS, probe
from shohin.kernels.reference import ReferenceBackend
from shohin.kernels.turns import Turns

BACKEND_NAMES = ("auto", "cpu", "cuda", "mlx", "reference")


def open_backend(
    name: str = "auto",
    threads: int | None = None,
    notify: Callable[[str], None] = warnings.warn,
    turns: Turns | None = None,
) -> Backend:
    """`threads` bounds the CPU back end, and defaults to the cores that this process may use.

    A GPU must first pass a quick probe. "auto" tries Metal on Apple Silicon, and CUDA wherever CuPy is
    installed. If that fails, it tells `notify` why and takes the CPU.
    """
    if name in ("cuda", "mlx"):
        return _probed(open_unchecked(name, threads, notify))
    if name == "auto":
        try:
            if is_apple_silicon():
                return _probed(open_mlx(notify, needs_metal=True))
            if find_spec("cupy"):
                return _probed(CudaBackend())
        except BackendError as error:
            notify(f"Using the CPU, because {error}.")
    return CpuBackend(threads, turns=turns) if name in ("auto", "cpu") else open_unchecked(name)


def open_unchecked(
    name: str, threads: int | None = None, notify: Callable[[str], None] = warnings.warn
) -> Backend:
    match name:
        case "cpu":
            return CpuBackend(threads)
        case "cuda":
            return CudaBackend()
        case "mlx":
            return open_mlx(notify)
        case "reference":
            return ReferenceBackend()
        case "auto":
            return open_backend(name, threads, notify)
    raise BackendError(f"unknown back end {name!r}; choose from {', '.join(BACKEND_NAMES)}")


def is_apple_silicon() -> bool:
    return (platform.system(), platform.machine()) == ("Darwin", "arm64")


def _probed(backend: Backend) -> Backend:
    probe(backend, FORMATS["Q1_0"], QUICK_STEPS)
    return backend
