"""Loading networks onto MLX's device."""

from collections.abc import Sequence
from importlib.metadata import version

import mlx.core as mx

from shohin import host
from shohin.kernels.backend import Footprint, Network, Progress, no_progress
from shohin.kernels.batch import Limits
from shohin.kernels.dense import require_dense
from shohin.kernels.layers import Linear
from shohin.kernels.mlx.device import MlxDevice
from shohin.kernels.mlx.eager import MlxOps
from shohin.kernels.mlx.executor import MlxExecutor
from shohin.kernels.trace import trace

_LARGEST_POOL = 32 << 30


class MlxBackend:
    name = "mlx"
    step_tokens = 2048
    in_main_memory = True

    def __init__(self, device: MlxDevice) -> None:
        self.device = device
        self.description = (
            f"{device.name}, MLX {version('mlx')} on {'Metal' if device.is_metal else 'the CPU'}"
        )

    def free_memory(self) -> int:
        return self.device.free_memory()

    def footprint(self, network: Network, limits: Limits, file_bytes: int) -> Footprint:
        return Footprint(file_bytes, 0)

    def pool_share(self, spare: int, context_bytes: int) -> int:
        """The pool is in main memory, which has other users, and is all taken at the start."""
        return min(max(spare // 8, context_bytes), spare // 2, _LARGEST_POOL)

    def check(self, network: Network) -> None:
        require_dense((node.layer for node in trace(network)), "MLX")

    def bandwidth(self) -> float:
        size = min(host.BANDWIDTH_PROBE_BYTES, self.free_memory() // 4)
        buffer = mx.ones(size // 4, mx.uint32)
        mx.eval(buffer)
        return 4 * buffer.size / host.fastest(lambda: mx.eval(buffer.max()))

    def load(self, network: Network, limits: Limits, progress: Progress = no_progress) -> MlxExecutor:
        self.check(network)
        with self.device.loading():
            return MlxExecutor(self.device, network, limits, progress)

    def load_layers(self, layers: Sequence[Linear], progress: Progress = no_progress) -> MlxOps:
        require_dense(layers, "MLX")
        with self.device.loading():
            return MlxOps(self.device, layers, progress)
