"""All that the back end asks of a GPU. Tests put an emulator in its place."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from shohin.kernels.backend import Progress
from shohin.kernels.cuda.kernels import Kernel, Launch
from shohin.kernels.weights import Bytes, Floats


class Queue(Protocol):
    """Work that runs in the order given, and the memory that it uses. Addresses are plain integers."""

    def allocate(self, size: int, *, zeroed: bool = True) -> int:
        """Raises BackendError if the device is full."""

    def allocate_shared(self, size: int) -> Bytes:
        """Pinned host memory, which kernels can address too."""

    def free(self, address: int) -> None:
        """Wait for the work so far, and free what `allocate` gave."""

    def upload(self, address: int, array: NDArray[Any]) -> None:
        """Shared memory is read when the copy's turn comes; any other array may be reused at once."""

    def download(self, array: NDArray[Any], address: int) -> None:
        """Copy at once, without waiting for the work in the queue."""

    def copy(self, destination: int, source: int, size: int) -> None: ...

    def launch(self, launch: Launch) -> None: ...

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A function that queues all the launches for the price of one."""

    def mark(self) -> Callable[[], None]:
        """A function that waits for the work queued so far."""

    def close(self) -> None:
        """Wait, and free everything."""


class ArrayQueue(Queue, Protocol):
    """A queue whose work is ordered with that of an array module, and may address its arrays."""

    @property
    def xp(self) -> Any: ...

    def address(self, array: Any) -> int: ...

    def to_host(self, array: Any) -> Floats:
        """Wait for the array, and copy it."""


class CudaDevice(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def multiprocessors(self) -> int: ...

    @property
    def capability(self) -> tuple[int, int]: ...

    @property
    def versions(self) -> str:
        """Of the driver and the libraries."""

    def free_memory(self) -> int: ...

    def compile(self, kernels: Collection[Kernel], progress: Progress) -> None:
        """Get kernels ready, which their first launch would otherwise do."""

    def open_queue(self) -> Queue:
        """A queue for use on the calling thread."""

    def open_array_queue(self) -> ArrayQueue: ...
