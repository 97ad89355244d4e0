"""Compiling kernels for any architecture with NVRTC, which needs no GPU."""

import ctypes
import os
import re
from functools import cache
from typing import NamedTuple

from cuda.pathfinder import load_nvidia_dynamic_lib

from shohin.kernels.cuda.kernels import CUPY_OPTIONS, OPTIONS


class Usage(NamedTuple):
    registers: int
    stack_bytes: int  # spills, and arrays that did not stay in registers
    shared_bytes: int


@cache
def library():
    """SHOHIN_TEST_NVRTC may give the path of another, such as CUDA 12's for the cards that 13 dropped."""
    return ctypes.CDLL(os.environ.get("SHOHIN_TEST_NVRTC") or load_nvidia_dynamic_lib("nvrtc").abs_path)


def architectures():
    count = ctypes.c_int()
    library().nvrtcGetNumSupportedArchs(ctypes.byref(count))
    numbers = (ctypes.c_int * count.value)()
    library().nvrtcGetSupportedArchs(numbers)
    return [f"sm_{number}" for number in numbers]


def compile_for(architecture, kernel):
    nvrtc, program, size = library(), ctypes.c_void_p(), ctypes.c_size_t()
    target = f"-arch={architecture}{'a' * kernel.is_for_hopper}"
    # Without --no-cache, NVRTC may answer from its own cache, and then reports nothing.
    options = [*OPTIONS, *CUPY_OPTIONS, target, "--ptxas-options=-v", "--no-cache"]
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), kernel.source().encode(), kernel.name.encode(), 0, None, None
    )
    status = nvrtc.nvrtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options))
    )
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, buffer)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    log = buffer.value.decode()
    assert status == 0, log
    assert "Performance Loss" not in log, log  # which says that wgmma instructions cannot overlap

    def largest(pattern):
        return max(map(int, re.findall(pattern, log)), default=0)

    usage = Usage(
        largest(r"Used (\d+) registers"),
        largest(r"(\d+) bytes stack frame"),
        largest(r"(\d+) bytes smem") + kernel.shared_bytes,
    )
    assert usage.registers, log
    return usage
