"""The NumPy back end: slow, obvious, and the oracle for the others."""

from shohin.kernels.reference.executor import ReferenceBackend

__all__ = ["ReferenceBackend"]
