"""Finding MLX, and saying what to install if it is missing."""

import importlib
import re
import sys
from collections.abc import Callable

from shohin.errors import BackendError
from shohin.kernels.backend import Backend

_OLDEST = (0, 32, 4)  # the first with Metal kernels for 1-bit weights
_REMEDY = "run: pip install --upgrade " + ("mlx" if sys.platform == "darwin" else '"mlx[cpu]"')


def open_mlx(notify: Callable[[str], None], *, needs_metal: bool = False) -> Backend:
    """Raises BackendError, with the reason, if there is no MLX to use."""
    try:
        return _open(notify, needs_metal)
    except (RuntimeError, OSError) as error:  # as in a sandbox or a virtual machine that hides the GPU
        raise BackendError(f"MLX cannot start ({_one_line(error)})") from error


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:200]


def _open(notify: Callable[[str], None], needs_metal: bool) -> Backend:
    try:
        mx = importlib.import_module("mlx.core")
    except ImportError as error:
        missing = error.name in ("mlx", "mlx.core")
        reason = "is not installed" if missing else f"cannot be imported ({_one_line(error)})"
        raise BackendError(f"MLX {reason}; {_REMEDY}") from error
    if tuple(map(int, re.findall(r"\d+", mx.__version__)[:3])) < _OLDEST:
        raise BackendError(f"MLX {mx.__version__} is older than {'.'.join(map(str, _OLDEST))}; {_REMEDY}")

    on_gpu = mx.default_device() == mx.gpu
    if on_gpu and not mx.metal.is_available():
        raise BackendError("MLX's CUDA build is not supported; use the cuda back end")
    if needs_metal and not on_gpu:
        raise BackendError("MLX finds no Metal device")

    from shohin.kernels.mlx.backend import MlxBackend
    from shohin.kernels.mlx.device import MlxDevice

    return MlxBackend(MlxDevice(notify, mx.fast.metal_kernel if on_gpu else None))
