"""Opening a GPU, and loading networks onto it."""

from collections.abc import Sequence
from contextlib import closing

from shohin import host
from shohin.errors import BackendError
from shohin.kernels.backend import Footprint, Network, Progress, no_progress
from shohin.kernels.batch import Limits
from shohin.kernels.cuda import blueprint
from shohin.kernels.cuda.arithmetic import Arithmetic, Products, choose_arithmetic
from shohin.kernels.cuda.device import CudaDevice
from shohin.kernels.cuda.eager import CudaOps
from shohin.kernels.cuda.executor import CudaExecutor
from shohin.kernels.cuda.parameters import all_matrices
from shohin.kernels.cuda.tiles import with_scales_merged
from shohin.kernels.layers import Linear
from shohin.kernels.trace import trace

_PROBE_COPIES = 8  # enough that starting and waiting hardly count
_MARGIN = 256 << 20  # for the kernels' code and stacks, graphs, vectors of gains, and masks
_BORROWERS_MARGIN = 32 << 20  # it has one block's graphs, and shares the stacks and most kernels
_SMALL_POOL = 2 << 30  # a larger one leaves a fifth of the room to other programs


class CudaBackend:
    name = "cuda"
    step_tokens = 2048
    in_main_memory = False

    def __init__(self, device: CudaDevice | None = None, arithmetic: Arithmetic | None = None) -> None:
        """Raises BackendError, with the reason, if there is no GPU to use."""
        self.device = device or _open_gpu()
        self.arithmetic = products, order = arithmetic or choose_arithmetic(self.device)
        card = f"{self.device.name}, {self.device.multiprocessors} multiprocessors"
        self.description = f"{card}, {products} products in {order} order"

    def free_memory(self) -> int:
        return self.device.free_memory()

    def footprint(
        self, network: Network, limits: Limits, file_bytes: int, beside: Network | None = None
    ) -> Footprint:
        lent = all_matrices(trace(beside)) if beside else ()
        plan = blueprint.Blueprint(self.device, self.arithmetic, network, limits, lent=lent)
        return Footprint(plan.weight_bytes, plan.buffer_bytes + (_BORROWERS_MARGIN if beside else _MARGIN))

    def pool_share(self, spare: int, context_bytes: int) -> int:
        return max(spare * 4 // 5, min(spare, _SMALL_POOL))

    def bandwidth(self) -> float:
        """Bytes read and written in a second by a copy within the device."""
        size = min(host.BANDWIDTH_PROBE_BYTES, self.free_memory() // 4)
        with closing(self.device.open_queue()) as queue:
            source, destination = queue.allocate(size), queue.allocate(size)

            def copy() -> None:
                for _ in range(_PROBE_COPIES):
                    queue.copy(destination, source, size)
                queue.mark()()

            return 2 * _PROBE_COPIES * size / host.fastest(copy)

    def load(self, network: Network, limits: Limits, progress: Progress = no_progress) -> CudaExecutor:
        stored = with_scales_merged if self.arithmetic.products is Products.INT8 else blueprint.as_given
        plan = blueprint.Blueprint(self.device, self.arithmetic, network, limits, stored)
        return CudaExecutor(plan, progress)

    def load_layers(self, layers: Sequence[Linear], progress: Progress = no_progress) -> CudaOps:
        if any(weight.rotation for layer in layers for weight in layer.weights):
            raise BackendError("the CUDA back end runs rotated weights only in language models")
        return CudaOps(self.device, self.arithmetic.products, layers, progress)


def _open_gpu() -> CudaDevice:
    try:
        from shohin.kernels.cuda.gpu import Gpu
    except ImportError as error:
        missing = error.name == "cupy"
        reason = (
            "is not installed" if missing else f"cannot be imported ({' '.join(str(error).split())[:200]})"
        )
        remedy = 'in a clone of Shohin, run: pip install ".[cuda12]" or ".[cuda13]"'
        raise BackendError(f"CuPy {reason}; {remedy}") from error
    return Gpu()
