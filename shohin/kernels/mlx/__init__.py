"""The back end for Apple Silicon. MLX itself is imported only when the back end is opened."""

from shohin.kernels.mlx.opening import open_mlx

__all__ = ["open_mlx"]
