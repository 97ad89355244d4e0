"""Choosing a back end by name."""

from shohin.errors import BackendError
from shohin.kernels.backend import Backend
from shohin.kernels.cpu import CpuBackend
from shohin.kernels.reference import ReferenceBackend

BACKEND_NAMES = ("auto", "cpu", "reference")


def open_backend(name: str = "auto", threads: int | None = None) -> Backend:
    """`threads` bounds the CPU back end, and defaults to the cores that this process may use."""
    if name in ("auto", "cpu"):
        return CpuBackend(threads)
    if name == "reference":
        return ReferenceBackend()
    raise BackendError(f"unknown back end {name!r}; choose from {', '.join(BACKEND_NAMES)}")
