"""The CPU back end: SIMD kernels written in Numba, replayed from a recorded list by a team of threads."""

from shohin.kernels.cpu.executor import CpuBackend

__all__ = ["CpuBackend"]
