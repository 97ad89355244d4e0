"""Machine code for kernels: compiled on first use, kept in the user's cache folder, and loaded by LLVM."""

import atexit
import hashlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import version
from pathlib import Path

import platformdirs
from llvmlite import binding

from shohin import host
from shohin.errors import BackendError
from shohin.kernels.backend import Progress
from shohin.kernels.cpu.abi import Address, Kernel
from shohin.kernels.cpu.isa import ISAS, VARIABLE, Isa
from shohin.kernels.cpu.pruning import prune_beside
from shohin.saving import partial_path

CACHE_VARIABLE = "SHOHIN_CACHE_DIR"
COMPILED = "compiled"  # the line with which a compiler ends each job; any other is a complaint
_PACKAGE = Path(__file__).parent
_MOST_COMPILERS = 8
_TASK = "Compiling kernels, once for this machine"
_lock = (
    threading.Lock()
)  # LLVM's loader is not thread-safe, and two engines should not compile the same kernel


def target_machine(isa: Isa) -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(isa.cpu, isa.llvm_features, opt=3, reloc=relocation, jit=True)


def load_kernels(kernels: Iterable[Kernel], isa: Isa, progress: Progress) -> dict[Kernel, Address]:
    """The entry point of each kernel. The code stays loaded for the life of the process."""
    isa = ISAS[isa.name]  # a kernel that tuning changes has that in its parameters
    with _lock:
        return {kernel: _entry_point(path, isa) for kernel, path in _objects(kernels, isa, progress).items()}


def read_kernels(kernels: Iterable[Kernel], isa: Isa, progress: Progress) -> dict[Kernel, bytes]:
    """What the compiler made of each kernel, for another machine to run."""
    with _lock:
        paths = _objects(kernels, isa, progress)
        return {kernel: path.read_bytes().partition(b"\n")[2] for kernel, path in paths.items()}


def _objects(kernels: Iterable[Kernel], isa: Isa, progress: Progress) -> dict[Kernel, Path]:
    paths = {kernel: _folder() / f"k{_digest(repr((kernel, isa)).encode())}.o" for kernel in kernels}
    if missing := {kernel: path for kernel, path in paths.items() if _read_object(path) is None}:
        _compile(missing, isa, progress)
    return paths


def cache_root() -> Path:
    return (
        Path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_path("shohin")).expanduser().absolute()
    )


def write_object(path: Path, code: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)  # it may have been pruned while a server ran for months
    with partial_path(path.parent) as partial:
        partial.write_bytes(_digest(code).encode() + b"\n" + code)
        partial.replace(path)


def _read_object(path: Path) -> bytes | None:
    """None if it is missing or damaged, as after a power cut; LLVM would abort the process on that."""
    try:
        digest, _, code = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return code if digest == _digest(code).encode() else None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


@cache
def _folder() -> Path:
    """A folder named after everything that the machine code depends on."""
    shared = [_PACKAGE.parent / f"{name}.py" for name in ("batch", "kv", "layers", "trits", "weights")]
    names = "abi", "compiler", "isa", "library", "pages", "tiling", "webassembly"
    own = [_PACKAGE / f"{name}.py" for name in names]
    sources = b"".join(path.read_bytes() for path in (*shared, *own, *sorted(_PACKAGE.glob("native/*.py"))))
    tools = f"{version('numba')} {version('llvmlite')} {binding.get_process_triple()}"
    root = cache_root()
    folder = root / "cpu" / _digest(sources + tools.encode())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe = folder / f"probe.{os.getpid()}"
        probe.touch()
        probe.unlink(missing_ok=True)
    except OSError as error:  # a read-only home: use what was compiled there, and compile the rest each time
        try:
            fallback = Path(tempfile.mkdtemp(prefix="shohin-"))
        except OSError:
            places = f"{root} ({error.strerror}) or in a temporary folder"
            raise BackendError(f"cannot keep kernels in {places}; set {CACHE_VARIABLE}") from None
        atexit.register(shutil.rmtree, fallback, ignore_errors=True)
        for path in folder.glob("*.o"):
            shutil.copy(path, fallback)
        return fallback
    prune_beside(folder)
    return folder


@cache
def _loader(isa: Isa) -> binding.ExecutionEngine:
    machine = target_machine(isa)
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


@cache
def _entry_point(path: Path, isa: Isa) -> Address:
    loader = _loader(isa)
    loader.add_object_file(binding.ObjectFileRef.from_data(_read_object(path)))
    loader.finalize_object()
    return int(loader.get_function_address(path.stem))


def _compile(kernels: dict[Kernel, Path], isa: Isa, progress: Progress) -> None:
    slowest_first = sorted(
        kernels.items(), key=lambda job: not job[0].factory.startswith(("attention", "delta", "matmul"))
    )
    jobs, finished = iter(slowest_first), []

    def work() -> None:
        for path in _run_compiler(jobs, isa):
            finished.append(path)
            progress(_TASK, len(finished), len(kernels))

    progress(_TASK, 0, len(kernels))
    count = min(len(kernels), host.usable_cores(), _MOST_COMPILERS)
    with ThreadPoolExecutor(count) as pool:
        for outcome in [pool.submit(work) for _ in range(count)]:
            outcome.result()


def _run_compiler(jobs: Iterator[tuple[Kernel, Path]], isa: Isa) -> Iterator[Path]:
    """Feed one compiler process from `jobs`, which other threads share, and yield each finished path."""
    settings = {
        VARIABLE: isa.name,
        "PYTHONPATH": os.pathsep.join([*filter(None, sys.path), str(_PACKAGE.parents[2])]),
        "NUMBA_CPU_NAME": isa.cpu,
        "NUMBA_CPU_FEATURES": "" if isa.is_wasm else isa.llvm_features,
        "NUMBA_OPT": "0",  # compiler.py optimises once, with everything inlined
        "OPENBLAS_NUM_THREADS": "1",
    }
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    command = [sys.executable, "-P", "-m", "shohin.kernels.cpu.compiler"]
    pipe, merged = subprocess.PIPE, subprocess.STDOUT
    with subprocess.Popen(
        command, 0, stdin=pipe, stdout=pipe, stderr=merged, env=inherited | settings
    ) as compiler:
        assert compiler.stdin is not None and compiler.stdout is not None
        for kernel, path in jobs:
            compiler.stdin.write(pickle.dumps((kernel, str(path))))
            output = ""
            for line in compiler.stdout:
                if line.strip() == COMPILED.encode():
                    break
                output += line.decode(errors="replace")
            else:
                cause = (
                    output.strip().rpartition("\n")[2] or f"the compiler ended with status {compiler.wait()}"
                )
                error = BackendError(f"cannot compile the kernel {kernel.factory}: {cause}")
                error.add_note(output)
                raise error
            yield path
