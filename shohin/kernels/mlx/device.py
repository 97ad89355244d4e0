"""MLX's device: its memory, the number types that suit it, and the kernels that it is trusted with."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from importlib.resources import files
from typing import Any
from weakref import WeakSet

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from shohin import host
from shohin.errors import BackendError

Kernel = Callable[..., list[mx.array]]
Comparisons = Iterable[tuple[mx.array, mx.array]]  # what a kernel gives, and what it should give

SIMD_LANES = 32
_TOLERANCE = 0.03  # bfloat16 costs about 0.005, and a wrong kernel about 1
_CACHE_BYTES, _CACHE_STEPS = 512 << 20, 256

_per_thread = threading.local()


class _ThreadCleanup:
    """Dies with its thread, and frees the streams and compiled functions that MLX keeps for that thread.

    MLX would leak the streams, and free the functions once Python has left the thread, which can crash.
    """

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __del__(self) -> None:
        if threading.get_ident() == self._thread:  # at exit, the main thread disposes of daemons' objects
            mx.clear_streams()


class _Wiring:
    """The wired limit is the whole process's, so the last model to close gives back what the first found."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._owners: WeakSet[object] = WeakSet()
        self._found: int | None = None

    def raise_for(self, owner: object, limit: int) -> None:
        with self._lock:
            if self._found is None:
                self._found = mx.set_wired_limit(limit)
            self._owners.add(owner)

    def restore_for(self, owner: object) -> None:
        with self._lock:
            self._owners.discard(owner)
            if self._found is not None and not self._owners:
                mx.set_wired_limit(self._found)
                self._found = None


_wiring = _Wiring()


class MlxDevice:
    """Metal, if its `metal_kernel` is given, and otherwise MLX's CPU build."""

    def __init__(self, notify: Callable[[str], None], metal_kernel: Callable[..., Any] | None) -> None:
        self.notify = notify
        self.is_metal = metal_kernel is not None
        self.custom_kernels = self.is_metal  # whether they may be used
        self._metal_kernel = metal_kernel
        self._verdicts: dict[str, bool] = {}
        self._steps = 0
        facts = mx.device_info()
        self.name = str(facts.get("device_name", "unknown device"))
        self._wired_limit = int(facts.get("max_recommended_working_set_size", 0))
        self.description = f"{self.name}, MLX {version('mlx')} on {'Metal' if self.is_metal else 'the CPU'}"
        self.largest_buffer = int(facts.get("max_buffer_length", 1 << 62))

    def free_memory(self) -> int:
        """Beyond the wired limit, macOS would page the weights in and out at every step."""
        mx.clear_cache()
        free = host.free_memory()
        return max(0, min(free, self._wired_limit - mx.get_active_memory())) if self._wired_limit else free

    @contextmanager
    def loading(self) -> Iterator[None]:
        """What is loaded within is for this thread to use."""
        if threading.current_thread() is not threading.main_thread() and not hasattr(_per_thread, "cleanup"):
            _per_thread.cleanup = _ThreadCleanup()
        try:
            yield
        except RuntimeError as error:
            if "malloc]" not in str(error):  # MLX has no class of its own for this
                raise
            raise BackendError(f"{self.name} is out of memory: loading {failure(error)}") from error

    def wire(self, owner: object) -> None:
        """Keep MLX's arrays resident, those that exist already too, until `owner` is released."""
        if self._wired_limit:
            _wiring.raise_for(owner, self._wired_limit)

    def release(self, owner: object) -> None:
        """Call it once `owner` has dropped its arrays, and none of its work is queued."""
        mx.clear_cache()
        _wiring.restore_for(owner)

    def trim_cache(self) -> None:
        """MLX keeps freed buffers for reuse, and steps of ever new sizes would pile them up."""
        self._steps += 1
        if self._steps % _CACHE_STEPS == 0 or mx.get_cache_memory() > _CACHE_BYTES:
            mx.clear_cache()

    def fuse(self, function: Callable[..., mx.array]) -> Callable[..., mx.array]:
        """Make one kernel of element-wise operations. On the CPU that would need a C++ compiler."""
        return mx.compile(function, shapeless=True) if self.is_metal else function

    def kernel(
        self,
        sources: Sequence[str],
        constants: Mapping[str, int],
        inputs: Sequence[str],
        outputs: Sequence[str],
    ) -> Kernel:
        """The last of the files named in `sources` is the kernel's body; MLX writes its signature."""
        assert self._metal_kernel is not None
        *headers, body = (
            (files(__package__) / "source" / f"{name}.metal").read_text("utf-8") for name in sources
        )
        lines = [f"static constant constexpr int {name} = {value:d};\n" for name, value in constants.items()]
        kernel: Kernel = self._metal_kernel(
            name="_".join(["shohin", sources[-1], *(f"{value:d}" for value in constants.values())]),
            input_names=list(inputs),
            output_names=list(outputs),
            source=body,
            header="".join(lines + headers),
        )
        return kernel

    @property
    def failed_probes(self) -> list[str]:
        return sorted(what for what, passed in self._verdicts.items() if not passed)

    def passes(self, what: str, compare: Callable[[], Comparisons], otherwise: str) -> bool:
        """Probe a kernel, once. If it fails, say so, and that it is being replaced with `otherwise`."""
        if what not in self._verdicts:
            fault = _fault(compare)
            self._verdicts[what] = fault is None
            if fault:
                owner = "Metal" if self.is_metal else "MLX"
                self.notify(f"Using {otherwise}, because {owner}'s {what} {fault}.")
        return self._verdicts[what]


def _fault(compare: Callable[[], Comparisons]) -> str | None:
    try:
        for pair in compare():
            actual, expected = (np.array(each.astype(mx.float32)) for each in pair)
            error = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1).mean()
            if not error.max() <= _TOLERANCE:
                return f"is off by {error.max():.2g}"
    except Exception as error:  # whatever the driver or its compiler raises is the probe's result
        return failure(error)
    return None


def failure(error: Exception) -> str:
    return f"failed ({type(error).__name__}: {' '.join(str(error).split())[:300]})"


def queue(*arrays: object) -> None:
    """Start computing any arrays among `arrays`, and do not wait."""
    mx.async_eval(*arrays)  # type: ignore[no-untyped-call]


def after(others: list[mx.array], x: mx.array) -> mx.array:
    """The same array, but that whatever reads it is computed after `others`."""
    ordered: mx.array = mx.depends(x, others) if others else x
    return ordered


def upload(values: NDArray[Any]) -> mx.array:
    return mx.array(np.ascontiguousarray(values))


def unpack(words: mx.array, bits: int) -> mx.array:
    """Split unsigned words into codes along the last axis, low bits first."""
    shifts = upload(np.arange(0, 8 * words.itemsize, bits)).astype(words.dtype)
    return mx.flatten(words[..., None] >> shifts & 2**bits - 1, -2)
