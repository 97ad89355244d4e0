"""A `CudaDevice` that runs the CUDA kernels' own source on the CPU, built by g++.

Memory that was not asked for zeroed is full of NaN, and every allocation ends at an unreadable page, so a
stray read changes the result or crashes. Misaligned vector accesses trap, as they do on a GPU.
"""

import ctypes
import hashlib
import mmap
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import platformdirs

from shohin.errors import BackendError

_HERE = Path(__file__).parent
_FLAGS = ["-std=c++20", "-march=native", "-shared", "-fPIC", "-fno-strict-aliasing", "-w", f"-I{_HERE}"]
_KERNEL_FLAGS = [
    "-O1",
    "-ffp-contract=off",
    "-fvisibility=hidden",
    "-fsanitize=alignment",
    "-fsanitize-undefined-trap-on-error",
]
_ENTRY = """
extern "C" __attribute__((visibility("default")))
const char* emulate(const void* arguments, int size, char* shared, unsigned x, unsigned y, unsigned z) {
    if (size != sizeof(STRUCT)) return "the host's struct differs from the kernel's";
    dynamic_shared = shared;
    return run_grid([](const void* p) { NAME(*(const STRUCT*)p); }, arguments, {x, y, z}, THREADS);
}
"""
_ONE_LAUNCH = threading.Lock()  # the emulator's state is global


class Emulator:
    versions = "g++"

    def __init__(self, multiprocessors=4, memory=8 << 30, capability=(9, 0), name="CUDA emulator"):
        self.name, self.capability = name, capability
        self.multiprocessors = multiprocessors
        self.memory = memory

    def free_memory(self):
        return self.memory

    def compile(self, kernels, progress):
        """Kernels are built when first launched, since most tests need few."""

    def open_queue(self):
        return _Queue(self)

    def open_array_queue(self):
        return _ArrayQueue(self)


class _Queue:
    def __init__(self, device):
        self._device = device
        self._allocations = {}

    def allocate(self, size, *, zeroed=True):
        if size > self._device.memory:
            raise BackendError("the emulator is full")
        body = -(-max(size, 1) // 16) * 16
        length = -(-body // mmap.PAGESIZE) * mmap.PAGESIZE
        region = np.frombuffer(mmap.mmap(-1, length + mmap.PAGESIZE), np.uint8)
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(region.ctypes.data + length), mmap.PAGESIZE, 0)
        array = region[length - body : length][:size]
        if not zeroed:
            array[:] = 0xFF
        address = region.ctypes.data + length - body
        self._allocations[address] = array
        self._device.memory -= size
        return address

    def allocate_shared(self, size):
        return self._allocations[self.allocate(size, zeroed=False)]

    def free(self, address):
        self._device.memory += self._allocations.pop(address).nbytes

    def upload(self, address, array):
        assert array.flags.c_contiguous
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, array, address):
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def copy(self, destination, source, size):
        ctypes.memmove(destination, source, size)

    def launch(self, launch):
        arguments = launch.arguments
        emulate = _entry(*self._variant(launch))
        shared = ctypes.c_void_p(_dynamic_shared_memory(launch.kernel.shared_bytes))
        with _ONE_LAUNCH:
            problem = emulate(ctypes.byref(arguments), ctypes.sizeof(arguments), shared, *launch.grid)
        assert problem is None, f"{launch.kernel.name}: {problem.decode()}"

    def capture(self, launches):
        _runtime()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            wanted = set(map(self._variant, launches))
            list(pool.map(lambda each: _entry(*each), wanted))

        def replay():
            for launch in launches:
                self.launch(launch)

        return replay

    def mark(self):
        return lambda: None

    def close(self):
        for address in list(self._allocations):
            self.free(address)

    def _variant(self, launch):
        return launch.kernel, type(launch.arguments).__name__, self._device.capability >= (7, 5)


class _ArrayQueue(_Queue):
    """NumPy stands in for CuPy."""

    xp = np

    def address(self, array):
        assert array.flags.c_contiguous
        return array.ctypes.data

    def to_host(self, array):
        return array.copy()


_SHARED_MEMORY = Emulator().open_queue()


@cache
def _dynamic_shared_memory(size):
    return _SHARED_MEMORY.allocate(size, zeroed=False)


@cache
def _entry(kernel, struct, has_mma):
    _runtime()
    source = kernel.source({"intrinsics.cuh": (_HERE / "intrinsics.h").read_text()})
    source += _ENTRY.replace("STRUCT", struct).replace("NAME", kernel.name)
    emulate = ctypes.CDLL(_build(source, [*_KERNEL_FLAGS, f"-DHAS_MMA={has_mma:d}"])).emulate
    emulate.restype = ctypes.c_char_p
    return emulate


@cache
def _runtime():
    return ctypes.CDLL(_build((_HERE / "threads.cpp").read_text(), ["-O2"]), ctypes.RTLD_GLOBAL)


def _build(source, flags):
    key = hashlib.sha256((source + (_HERE / "cuda_threads.h").read_text() + str(_FLAGS + flags)).encode())
    library = _folder() / f"{key.hexdigest()[:24]}.so"
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        command = ["g++", *_FLAGS, *flags, "-x", "c++", "-", "-o", partial]
        built = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
        assert built.returncode == 0, built.stderr
        partial.replace(library)
    return str(library)


@cache
def _folder():
    """Builds are kept between runs, apart for each kind of processor."""
    native = subprocess.run(["g++", "-march=native", "-Q", "--help=target"], capture_output=True, check=True)
    folder = (
        platformdirs.user_cache_path("shohin") / "emulator" / hashlib.sha256(native.stdout).hexdigest()[:12]
    )
    folder.mkdir(parents=True, exist_ok=True)
    return folder
