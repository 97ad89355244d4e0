"""Loading networks onto MLX's device."""

from collections.abc import Sequence

import mlx.core as mx

from shohin import host
from shohin.kernels.backend import Footprint, Network, Progress, no_progress
from shohin.kernels.batch import Limits
from shohin.kernels.layers import Linear
from shohin.kernels.mlx.device import MlxDevice
from shohin.kernels.mlx.eager import MlxOps
from shohin.kernels.mlx.executor import MlxExecutor
from shohin.kernels.mlx.footprint import footprint

_LARGEST_POOL = 32 << 30


class MlxBackend:
    name = "mlx"
    step_tokens = 2048
    in_main_memory = True

    def __init__(self, device: MlxDevice) -> None:
        self.device = device
        self.description = device.description

    def free_memory(self) -> int:
        return self.device.free_memory()

    def footprint(
        self, network: Network, limits: Limits, file_bytes: int, beside: Network | None = None
    ) -> Footprint:
        with self.device.loading():  # a probe may decide how 1-bit weights are stored
            return footprint(self.device, network, limits, beside)

    def pool_share(self, spare: int, context_bytes: int) -> int:
        """The pool is in main memory, which has other users, and is all taken at the start."""
        return min(max(spare // 8, context_bytes), spare // 2, _LARGEST_POOL)

    def bandwidth(self) -> float:
        size = min(host.BANDWIDTH_PROBE_BYTES, self.free_memory() // 4)
        buffer = mx.ones(size // 4, mx.uint32)
        mx.eval(buffer)
        return 4 * buffer.size / host.fastest(lambda: mx.eval(buffer.max()))

    def load(self, network: Network, limits: Limits, progress: Progress = no_progress) -> MlxExecutor:
        with self.device.loading():
            executor = MlxExecutor(self.device, network, limits, progress)
        self.device.wire(executor)
        return executor

    def load_layers(self, layers: Sequence[Linear], progress: Progress = no_progress) -> MlxOps:
        with self.device.loading():
            ops = MlxOps(self.device, layers, progress)
        self.device.wire(ops)
        return ops
