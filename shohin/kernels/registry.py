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

    "auto" takes the GPU wherever CuPy is installed. If that GPU cannot be used, it tells `notify` why.
    """
    if name == "auto" and find_spec("cupy"):
        try:
            return _open_cuda()
        except BackendError as error:
            notify(f"Using the CPU, because {error}.")
    if name in ("auto", "cpu"):
        return CpuBackend(threads)
    if name == "cuda":
        return _open_cuda()
    if name == "reference":
        return ReferenceBackend()
    raise BackendError(f"unknown back end {name!r}; choose from {', '.join(BACKEND_NAMES)}")


def _open_cuda() -> Backend:
    backend = CudaBackend()
    probe(backend, FORMATS["Q1_0"], QUICK_STEPS)
    return backend
