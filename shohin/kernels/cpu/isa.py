"""The instruction sets that the kernels are built for, and the choice among them."""

import ctypes
import os
import platform
import sys
from dataclasses import dataclass

from llvmlite import binding

from shohin.errors import BackendError

VARIABLE = "SHOHIN_CPU_ISA"
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20


@dataclass(frozen=True)
class TileShape:
    """How many results a kernel keeps in registers."""

    lanes: int  # matrix rows, side by side in vector lanes
    heights: tuple[int, ...]  # the token counts that get their own code, ascending


@dataclass(frozen=True)
class Isa:
    name: str
    cpu: str  # LLVM's name for the baseline processor
    features: tuple[str, ...]
    tile: TileShape  # for floats, and so for attention
    byte_tile: TileShape  # for codes of more than two bits
    low_bit_tile: TileShape
    table_tile: TileShape | None = None  # where looking sums up beats multiplying by 1-bit weights

    @property
    def llvm_features(self) -> str:
        return ",".join(f"+{feature}" for feature in self.features)


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
_UP_TO_4, _UP_TO_8 = (1, 2, 3, 4), (1, 2, 4, 8)
_ZMM = TileShape(32, _UP_TO_8), TileShape(32, _UP_TO_8), TileShape(64, _UP_TO_4)
_YMM = TileShape(16, (1, 2, 4, 6)), TileShape(16, _UP_TO_4), TileShape(16, _UP_TO_4), TileShape(32, _UP_TO_4)

ISAS = {
    isa.name: isa
    for isa in (  # fastest first
        Isa("avx512-vbmi", "x86-64-v4", (*_AVX512, "avx512vbmi"), *_ZMM, TileShape(64, _UP_TO_4)),
        Isa("avx512-vnni", "x86-64-v4", _AVX512, *_ZMM),
        Isa("avx-vnni", "x86-64-v3", (*_AVX2, "avxvnni"), *_YMM),
        Isa("avx2", "x86-64-v3", _AVX2, *_YMM),
        Isa("neon", "generic", ("dotprod",), *[TileShape(16, _UP_TO_4)] * 3),
        Isa("portable", "generic", (), *[TileShape(8, (1, 2))] * 3),
    )
}


def _features() -> set[str]:
    """LLVM reports what an x86 processor has, but not Arm's dot product."""
    if platform.machine().lower() not in ("arm64", "aarch64"):
        try:
            return {feature for feature, enabled in binding.get_host_cpu_features().items() if enabled}
        except RuntimeError:
            return set()
    if sys.platform == "linux":
        present = bool(ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP)
    else:
        present = sys.platform == "darwin"  # every Apple processor has it
    return {"dotprod"} if present else set()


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
