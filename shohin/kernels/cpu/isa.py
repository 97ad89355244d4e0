"""The instruction sets that the kernels are built for, and the choice among them."""

import ctypes
import os
import platform
import sys
from dataclasses import dataclass

from llvmlite import binding

from shohin.errors import BackendError

VARIABLE = "SHOHIN_CPU_ISA"
_ARM_CAPABILITIES = {"dotprod": (16, 20), "i8mm": (26, 13)}  # bits of AT_HWCAP and AT_HWCAP2


@dataclass(frozen=True)
class TileShape:
    """How many results a kernel keeps in registers."""

    lanes: int  # matrix rows, side by side in vector lanes
    heights: tuple[int, ...]  # the token counts that get their own code, ascending


@dataclass(frozen=True)
class Isa:
    """The fields after `tile` change no result, so tuning.py may change them."""

    name: str
    cpu: str  # LLVM's name for the baseline processor
    features: tuple[str, ...]
    tile: TileShape  # for floats, and so for attention
    byte_tile: TileShape  # for codes of more than two bits
    low_bit_tile: TileShape
    table_tile: TileShape | None = None  # where looking sums up beats multiplying by 1-bit weights
    lookup_tokens: int = 0  # that share ternary sums in native/lookups.py, where that beats multiplying
    streams: int = 1  # stretches of a matrix that are read side by side; a power of two
    prefetch_distance: int = 8192  # in all streams together; 0 leaves it to the processor

    @property
    def llvm_features(self) -> str:
        hints = ("prfchw",) * self.is_x86  # Haswell lacks that prefetch, but passes over it
        return ",".join(f"+{feature}" for feature in (*self.features, *hints))

    @property
    def is_x86(self) -> bool:
        return "avx2" in self.features

    @property
    def is_arm(self) -> bool:
        return "dotprod" in self.features

    @property
    def is_wasm(self) -> bool:
        return "simd128" in self.features

    @property
    def is_minimal(self) -> bool:
        """Whether it lacks half floats, and a multiply-add that is sure to be fused."""
        return not (self.is_x86 or self.is_arm)

    @property
    def register_lanes(self) -> int:
        """Of 32 bits."""
        return 16 if "avx512bw" in self.features else 8 if self.is_x86 else 4

    @property
    def has_vnni(self) -> bool:
        return "avx512vnni" in self.features or "avxvnni" in self.features

    @property
    def has_vbmi(self) -> bool:
        return "avx512vbmi" in self.features

    @property
    def adds_in_pairs(self) -> bool:
        """Whether its byte products come as 16-bit sums of two, and not as 32-bit sums of four."""
        return self.is_wasm or (self.is_x86 and not self.has_vnni)


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_UP_TO_4, _UP_TO_8 = (1, 2, 3, 4), (1, 2, 4, 8)
_TALL, _WIDE = TileShape(32, _UP_TO_8), TileShape(64, _UP_TO_4)
_YMM = TileShape(16, (1, 2, 4, 6)), TileShape(16, _UP_TO_4), TileShape(16, _UP_TO_4), TileShape(32, _UP_TO_4)
_ARM, _ARM_TABLES, _IN_PAIRS = TileShape(16, _UP_TO_4), TileShape(32, _UP_TO_4), TileShape(8, _UP_TO_8)
_SMALL, _XMM, _XMM_TABLES = TileShape(8, (1, 2)), TileShape(8, _UP_TO_4), TileShape(16, _UP_TO_4)
_WASM = ("simd128", "atomics", "bulk-memory")

ISAS = {
    isa.name: isa
    for isa in (  # fastest first
        Isa("avx512-vbmi", "x86-64-v4", (*_AVX512, "avx512vnni", "avx512vbmi"), _TALL, _TALL, _TALL, _WIDE),
        Isa("avx512-vnni", "x86-64-v4", (*_AVX512, "avx512vnni"), _TALL, _TALL, _TALL, _WIDE),
        Isa("avx512", "x86-64-v4", _AVX512, _TALL, _TALL, _WIDE, _WIDE, lookup_tokens=32),
        Isa("avx-vnni", "x86-64-v3", (*_AVX2, "avxvnni"), *_YMM),
        Isa("avx2", "x86-64-v3", _AVX2, *_YMM, lookup_tokens=16, streams=4, prefetch_distance=4096),
        Isa("neon-i8mm", "generic", ("dotprod", "i8mm"), _ARM, _IN_PAIRS, _IN_PAIRS, _ARM_TABLES),
        Isa("neon", "generic", ("dotprod",), _ARM, _ARM, _ARM, _ARM_TABLES),
        Isa("portable", "generic", (), _SMALL, _SMALL, _SMALL, lookup_tokens=16),
        Isa(
            "wasm", "generic", _WASM, _XMM, _XMM, _XMM, _XMM_TABLES, lookup_tokens=16, streams=4
        ),  # to export
    )
}


def _features() -> set[str]:
    """LLVM reports what an x86 processor has, but not Arm's byte products."""
    if platform.machine().lower() not in ("arm64", "aarch64"):
        try:
            return {feature for feature, enabled in binding.get_host_cpu_features().items() if enabled}
        except RuntimeError:
            return set()
    if sys.platform != "linux":
        return {"dotprod"} if sys.platform == "darwin" else set()  # every Apple processor has it
    capabilities = ctypes.CDLL(None).getauxval
    return {name for name, (entry, bit) in _ARM_CAPABILITIES.items() if capabilities(entry) >> bit & 1}


def supported_isas() -> list[Isa]:
    present = _features()
    return [isa for isa in ISAS.values() if present.issuperset(isa.features)]


def choose_isa() -> Isa:
    """The instruction set that SHOHIN_CPU_ISA names, or else the fastest that this processor has."""
    supported = supported_isas()
    name = os.environ.get(VARIABLE, "").strip().lower()
    if not name:
        return supported[0]
    if ISAS.get(name) not in supported:
        names = ", ".join(isa.name for isa in supported)
        raise BackendError(f"{VARIABLE} is {name!r}, but this processor runs only: {names}")
    return ISAS[name]
