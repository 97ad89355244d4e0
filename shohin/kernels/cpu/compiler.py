"""Compiles kernels to object files. `library.py` runs it as a process of its own.

That keeps Numba's memory, import time and global settings out of the engine and of its host
application, and lets several kernels compile at once.
"""

import gc
import importlib
import pickle
import sys
from pathlib import Path

import msgspec
from llvmlite import binding
from numba import cfunc, config, types

from shohin.kernels.cpu import webassembly
from shohin.kernels.cpu.abi import Kernel
from shohin.kernels.cpu.library import COMPILED, target_machine, write_object
from shohin.kernels.cpu.native.language import ISA, OPTIONS
from shohin.kernels.cpu.native.memory import on_aligned_stack


def optimised_module(kernel: Kernel, symbol: str) -> binding.ModuleRef:
    return _optimised(_numba_module(kernel, symbol), symbol, target_machine(ISA))


def _object_code(kernel: Kernel, symbol: str) -> bytes:
    """For WebAssembly, a module in each variant, in MessagePack."""
    if not ISA.is_wasm:
        return bytes(target_machine(ISA).emit_object(optimised_module(kernel, symbol)))
    webassembly.declare_primitives()
    source, modules = _numba_module(kernel, "kernel"), {}
    for variant in webassembly.VARIANTS:
        module, machine = webassembly.retarget(source, variant)
        modules[variant] = webassembly.runnable(machine.emit_object(_optimised(module, "run", machine)))
    return msgspec.msgpack.encode(modules)


def _numba_module(kernel: Kernel, symbol: str) -> binding.ModuleRef:
    if config.OPT != 0:
        # Numba's own code generator would rewrite the IR first, and optimising that again gives wrong code.
        raise RuntimeError("kernels must be compiled with NUMBA_OPT=0")
    module_name, factory = kernel.factory.split(".")
    source = importlib.import_module(f"shohin.kernels.cpu.native.{module_name}")
    signature = types.void(types.int64, types.int64, types.int64)
    compiled = cfunc(signature, **OPTIONS)(on_aligned_stack(getattr(source, factory)(*kernel.parameters)))

    module = binding.parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = symbol
    return module


def _optimised(module: binding.ModuleRef, symbol: str, machine: binding.TargetMachine) -> binding.ModuleRef:
    for value in (*module.functions, *module.global_variables):
        if value.name != symbol and not value.is_declaration:
            value.linkage = "internal"  # so that Numba's unreachable error handling is dropped
            if value.is_function:
                value.add_function_attribute("alwaysinline")
    # The kernels are vectorised by hand, and count on loops of up to eight turns being unrolled.
    binding.set_option("shohin", "-unroll-full-max-count=8")
    binding.set_option("shohin", "-unroll-threshold=4000")
    binding.set_option("shohin", "-unroll-runtime=false")
    binding.set_option("shohin", "-unroll-allow-partial=false")
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    needed = {function.name for function in module.functions if function.is_declaration} - {
        "memcpy",
        "memset",
    }
    if unknown := [name for name in needed if not name.startswith("llvm.")]:
        raise RuntimeError(f"the kernel may raise an exception or call a library: it needs {min(unknown)}")
    return module


def main() -> None:
    """Compile each (kernel, path) that arrives on stdin, and answer with a line."""
    gc.disable()  # Numba makes millions of objects, and this process is short-lived
    while True:
        try:
            kernel, name = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        path = Path(name)
        code = _object_code(kernel, path.stem)
        try:
            write_object(path, code)
        except OSError as error:
            sys.exit(f"cannot write to {path.parent}: {error.strerror}")
        print(f"\n{COMPILED}", flush=True)


if __name__ == "__main__":
    main()
