"""The NVIDIA back end. CuPy is imported only when a GPU is opened."""

from shohin.kernels.cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
