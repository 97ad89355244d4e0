"""A real GPU, through CuPy. Importing this module needs CuPy."""

import ctypes
import sys
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import cupy
import numpy as np
from cupy.cuda import nvrtc, runtime
from numpy.typing import NDArray

from shohin import host
from shohin.errors import BackendError
from shohin.kernels.backend import Progress
from shohin.kernels.cuda.kernels import CUPY_OPTIONS, OPTIONS, Kernel, Launch
from shohin.kernels.weights import Bytes, Floats

_OLDEST_IN_CUDA_13, _CUDA_13_DRIVER = (7, 5), 13000
_OVERLAP_CAPABILITY, _OVERLAP_DRIVER = (9, 0), 12030  # for programmatic dependent launch inside a graph
_MOST_DYNAMIC_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


class _Attribute(ctypes.Structure):
    """CUlaunchAttribute."""

    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_int * 16))


class _Config(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


_OVERLAP = _Attribute(6, (1,))  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION


class Gpu:
    """The first device that CUDA_VISIBLE_DEVICES leaves visible."""

    def __init__(self) -> None:
        try:
            properties = runtime.getDeviceProperties(0)
        except runtime.CUDARuntimeError as error:
            raise BackendError(f"no NVIDIA GPU with a recent enough driver was found ({error})") from error
        self.name: str = properties["name"].decode()
        self.multiprocessors: int = properties["multiProcessorCount"]
        self.capability: tuple[int, int] = properties["major"], properties["minor"]
        driver, (major, minor) = runtime.driverGetVersion(), _compiler_version()
        self.versions = f"driver {driver}, NVRTC {major}.{minor}, CuPy {cupy.__version__}"
        if major >= 13 and (self.capability < _OLDEST_IN_CUDA_13 or driver < _CUDA_13_DRIVER):
            culprit = self.name if self.capability < _OLDEST_IN_CUDA_13 else "the NVIDIA driver"
            raise BackendError(
                f"{culprit} is too old for CUDA 13, whose compiler is installed; "
                'in a new environment and a clone of Shohin, run: pip install ".[cuda12]"'
            )
        self.overlaps = self.capability >= _OVERLAP_CAPABILITY and driver >= _OVERLAP_DRIVER
        # CuPy's own launch cannot carry attributes, so launches go to the driver.
        self._driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        self._functions: dict[Kernel, Any] = {}

    def free_memory(self) -> int:
        _enter_context()
        return int(runtime.memGetInfo()[0])

    def compile(self, kernels: Collection[Kernel], progress: Progress) -> None:
        missing = [kernel for kernel in kernels if kernel not in self._functions]
        with ThreadPoolExecutor(host.usable_cores(), initializer=_enter_context) as pool:
            for done, _ in enumerate(pool.map(self._function, missing), 1):
                progress("Compiling kernels", done, len(missing))

    def open_queue(self) -> "GpuQueue":
        _enter_context()
        return GpuQueue(self, cupy.cuda.Stream(non_blocking=True))

    def open_array_queue(self) -> "GpuArrayQueue":
        _enter_context()
        return GpuArrayQueue(self, cupy.cuda.get_current_stream())

    def launch(self, launch: Launch, stream: int, overlap: bool) -> None:
        block = (launch.kernel.threads, 1, 1)
        config = _Config(
            launch.grid,
            block,
            launch.kernel.shared_bytes,
            stream,
            ctypes.pointer(_OVERLAP),
            overlap and self.overlaps,
        )
        function = ctypes.c_void_p(self._function(launch.kernel).ptr)
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(launch.arguments))
        if status := self._driver.cuLaunchKernelEx(ctypes.byref(config), function, arguments, None):
            raise BackendError(f"the kernel {launch.kernel.name} could not be launched: CUDA error {status}")

    def _function(self, kernel: Kernel) -> Any:
        if kernel not in self._functions:
            if kernel.is_for_hopper:
                function = _compile_for_hopper(kernel)
            else:
                function = cupy.RawKernel(kernel.source(), kernel.name, OPTIONS).kernel
            if kernel.shared_bytes:
                cupy.cuda.driver.funcSetAttribute(
                    function.ptr, _MOST_DYNAMIC_SHARED_BYTES, kernel.shared_bytes
                )
            self._functions[kernel] = function
        return self._functions[kernel]


class GpuQueue:
    def __init__(self, gpu: Gpu, stream: Any) -> None:
        self._gpu = gpu
        self._stream = stream
        self._allocations: set[int] = set()
        self._shared: list[int] = []

    def allocate(self, size: int, *, zeroed: bool = True) -> int:
        try:
            address: int = runtime.malloc(max(size, 1))
        except runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            raise BackendError(f"{self._gpu.name} has no room for another {size / 2**20:,.0f} MiB") from error
        self._allocations.add(address)
        if zeroed:
            runtime.memsetAsync(address, 0, size, self._stream.ptr)
        return address

    def allocate_shared(self, size: int) -> Bytes:
        self._shared.append(runtime.hostAlloc(size, runtime.hostAllocMapped))
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self._shared[-1]))

    def free(self, address: int) -> None:
        self._stream.synchronize()
        self._allocations.remove(address)
        runtime.free(address)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        kind = runtime.memcpyHostToDevice
        runtime.memcpyAsync(address, array.ctypes.data, array.nbytes, kind, self._stream.ptr)

    def download(self, array: NDArray[Any], address: int) -> None:
        runtime.memcpy(array.ctypes.data, address, array.nbytes, runtime.memcpyDeviceToHost)

    def copy(self, destination: int, source: int, size: int) -> None:
        runtime.memcpyAsync(destination, source, size, runtime.memcpyDeviceToDevice, self._stream.ptr)

    def launch(self, launch: Launch) -> None:
        self._gpu.launch(launch, self._stream.ptr, overlap=False)

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        self._stream.begin_capture()
        try:
            for index, launch in enumerate(launches):
                self._gpu.launch(launch, self._stream.ptr, overlap=index > 0)
        finally:
            graph = self._stream.end_capture()
        return partial(graph.launch, self._stream)

    def mark(self) -> Callable[[], None]:
        event = cupy.cuda.Event(disable_timing=True)
        event.record(self._stream)
        wait: Callable[[], None] = event.synchronize
        return wait

    def close(self) -> None:
        self._stream.synchronize()
        while self._allocations:
            runtime.free(self._allocations.pop())
        while self._shared:
            runtime.freeHost(self._shared.pop())


class GpuArrayQueue(GpuQueue):
    """On CuPy's own stream, so an array that is dropped is not reused before the kernels that read it."""

    xp = cupy

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def to_host(self, array: Any) -> Floats:
        values: Floats = cupy.asnumpy(array)
        return values

    def close(self) -> None:
        super().close()
        cupy.get_default_memory_pool().free_all_blocks()


def _compile_for_hopper(kernel: Kernel) -> Any:
    """CuPy's compiler cannot be told to target sm_90a."""
    program, module = nvrtc.createProgram(kernel.source(), f"{kernel.name}.cu", (), ()), cupy.cuda.Module()
    try:
        nvrtc.compileProgram(program, (*OPTIONS, *CUPY_OPTIONS, "-arch=sm_90a"))
        module.load(nvrtc.getCUBIN(program))
    finally:
        nvrtc.destroyProgram(program)
    return module.get_function(kernel.name)


def _compiler_version() -> tuple[int, int]:
    """CuPy takes the newest NVRTC that is installed, whichever CUDA it was built for."""
    try:
        version: tuple[int, int] = nvrtc.getVersion()
    except RuntimeError as error:
        remedy = 'in a clone of Shohin, run: pip install ".[cuda12]" or ".[cuda13]"'
        raise BackendError(f"CuPy cannot load NVRTC, its compiler; {remedy}") from error
    return version


def _enter_context() -> None:
    """Make the device's context current on this thread, as the driver's own calls require."""
    runtime.setDevice(0)
    runtime.free(0)
