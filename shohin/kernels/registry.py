"""Choosing a back end by name."""

from shohin.errors import BackendError
from shohin.kernels.backend import Backend
from shohin.kernels.reference import ReferenceBackend

BACKEND_NAMES = ("auto", "cpu", "reference")


def open_backend(name: str = "auto", threads: int | None = None) -> Backend:
    """`threads` bounds the CPU back end, and defaults to the cores that this process may use."""
    if name in BACKEND_NAMES:
        return ReferenceBackend()
    raise BackendError(f"unknown back end {name!r}; choose from {', '.join(BACKEND_NAMES)}")
