"""`mx.fast.metal_kernel` for a machine without Metal.

MLX itself checks each call and writes the kernel's signature, as it does when it exports a graph. g++ then
builds that very source against metal.h. Outputs start as NaN, and misaligned accesses trap.
"""

import ctypes
import re
from functools import cache
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from shohin.kernels.mlx.backend import MlxBackend
from shohin.kernels.mlx.device import MlxDevice
from tests.kernels.cuda import emulator

_ATTRIBUTES = {
    "thread_position_in_grid": "uint3{blockIdx.x * THREADS + threadIdx.x, blockIdx.y, blockIdx.z}",
    "threadgroup_position_in_grid": "blockIdx",
    "threadgroups_per_grid": "gridDim",
    "simdgroup_index_in_threadgroup": "threadIdx.x / 32",
    "thread_index_in_simdgroup": "threadIdx.x % 32",
}
_ENTRY = """
extern "C" __attribute__((visibility("default")))
const char* emulate(void** buffers, unsigned x, unsigned y, unsigned z) {
    auto run = [](const void* b) { has_waited = true; CALL; };
    return run_grid(run, buffers, {x, y, z}, THREADS);
}
"""
_PARAMETER = re.compile(r"^  (.+) (\w+) \[\[(\w+)(?:\((\d+)\))?\]\]", re.MULTILINE)


def open_metal():
    """The back end as it is on a Mac, with half precision and custom kernels: on Metal, if there is one."""
    return MlxBackend(MlxDevice(pytest.fail, METAL_KERNEL))


def _emulated_kernel(**definition):
    real = mx.fast.metal_kernel(**definition)

    def launch(*, inputs, **call):
        threads, *flat = call["threadgroup"]
        groups, rest = divmod(call["grid"][0], threads)
        assert (flat, rest, threads % 32) == ([1, 1], 0, 0), "the shim runs whole, flat threadgroups"
        emulate, names = _entry(*_generated(real, inputs, call), threads)

        buffers = {}
        for name, array in zip(definition["input_names"], inputs, strict=True):
            # As on Metal, a view whose rows are contiguous is passed where it lies. MLX's CPU build aligns
            # to 8 bytes, which will do for all but a float4.
            in_place = np.ascontiguousarray(np.array(array.view(mx.uint8), copy=False))
            buffers[name] = in_place.copy() if array.dtype == mx.float32 else in_place
            buffers[f"{name}_shape"] = np.array(array.shape, np.int32)
        kinds = list(
            zip(definition["output_names"], call["output_shapes"], call["output_dtypes"], strict=True)
        )
        for name, shape, dtype in kinds:
            buffers[name] = np.full((*shape[:-1], shape[-1] * dtype.size), 0xFF, np.uint8)
        addresses = (ctypes.c_void_p * len(names))(*(buffers[name].ctypes.data for name in names))
        with emulator._ONE_LAUNCH:
            problem = emulate(addresses, groups, *call["grid"][1:])
        assert problem is None, problem.decode()
        return [mx.array(buffers[name]).view(dtype) for name, _, dtype in kinds]

    return launch


METAL_KERNEL = mx.fast.metal_kernel if mx.metal.is_available() else _emulated_kernel


def _generated(kernel, inputs, call):
    """The name and the source that MLX would hand to Metal's compiler."""
    records = []
    mx.export_function(records.append, lambda *arrays: kernel(inputs=list(arrays), **call), *inputs)
    return next(each["arguments"][:2] for each in records if each.get("name") == "CustomKernel")


@cache
def _entry(name, source, threads):
    source, _, instance = source.partition("\ntemplate [[host_name")
    function = re.search(r"decltype\((.*)\)", instance)[1] if instance else name
    names, arguments = [], []
    for kind, parameter, attribute, index in _PARAMETER.findall(source):
        if attribute != "buffer":
            arguments.append(_ATTRIBUTES[attribute])
            continue
        # C++ has no address spaces to object, but Metal would not pass such a pointer to our functions.
        assert "constant" not in kind or not re.search(
            rf"\b{parameter}\b[^\[]", source.rpartition("]]) {")[2]
        )
        names.append(parameter)
        arguments.append(f"({kind})((void* const*)b)[{index}]")
    entry = _ENTRY.replace("CALL", f"{function}({', '.join(arguments)})").replace("THREADS", str(threads))
    emulator._runtime()
    header = Path(__file__).with_name("metal.h").read_text()
    emulate = ctypes.CDLL(emulator._build(header + source + entry, emulator._KERNEL_FLAGS)).emulate
    emulate.restype = ctypes.c_char_p
    return emulate, names
