"""Choosing a back end by name."""

import warnings
from collections.abc import Callable
from importlib.util import find_spec

from shohin.errors import BackendError
from shohin.kernels.backend import Backend
from shohin.kernels.cpu import CpuBackend
from shohin.kernels.cuda import CudaBackend
from shohin.kernels.formats import FORMATS
from shohin.kernels.probe import QUICK_STEPS, probe
from shohin.kernels.reference import ReferenceBackend

BACKEND_NAMES = ("auto", "cpu", "cuda", "reference")


def open_backend(
    name: str = "auto", threads: int | None = None, notify: Callable[[str], None] = warnings.warn
) -> Backend:
    """`threads` bounds the CPU back end, and defaults to the cores that this process may use.

    A GPU must first pass a quick probe. "auto" tries the GPU wherever CuPy is installed, and if that fails,
    tells `notify` why and takes the CPU.
    """
    if name == "auto" and find_spec("cupy"):
        try:
            return open_backend("cuda")
        except BackendError as error:
            notify(f"Using the CPU, because {error}.")
    backend = open_unchecked("cpu" if name == "auto" else name, threads)
    if name == "cuda":
        probe(backend, FORMATS["Q1_0"], QUICK_STEPS)
    return backend


def open_unchecked(name: str, threads: int | None = None) -> Backend:
    match name:
        case "cpu":
            return CpuBackend(threads)
        case "cuda":
            return CudaBackend()
        case "reference":
            return ReferenceBackend()
        case "auto":
            return open_backend(name, threads)
    raise BackendError(f"unknown back end {name!r}; choose from {', '.join(BACKEND_NAMES)}")
