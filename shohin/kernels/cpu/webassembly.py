"""From Numba's IR for a kernel to a WebAssembly module, with no linker.

Numba also compiles what it emits for this machine, which has no WebAssembly instructions. So kernels call
four plain functions in their place, and those are defined here. An address keeps its 64 bits until used.
"""

import re

from llvmlite import binding

from shohin.kernels.cpu.isa import ISAS

WASM = ISAS["wasm"]
_TRIPLE = "wasm32-unknown-unknown"
_IMPORTS, _DATA = 2, 11  # section numbers
_MEMORY = b"\x0f__linear_memory\x02"  # its name and its kind, which its limits follow
_NO_LIMITS, _SHARED_UP_TO_4_GIB = b"\x00\x00", b"\x03\x00\x80\x80\x04"

# Numba's functions return a pointer in place of nothing, and WebAssembly checks the type of each call.
_COMMON = """
declare ptr @kernel(i64, i64, i64)
define void @run(i64 %arguments, i64 %item, i64 %thread) "wasm-export-name"="run" {
  call ptr @kernel(i64 %arguments, i64 %item, i64 %thread)
  ret void
}
define <4 x i32> @wasm.fence(<4 x i32> %x) {
  %same = call <4 x i32> asm sideeffect "", "=r,0"(<4 x i32> %x) readnone
  ret <4 x i32> %same
}
define <4 x i32> @wasm.short_products(<8 x i16> %x, <8 x i16> %y) {
  %sums = call <4 x i32> @llvm.wasm.dot(<8 x i16> %x, <8 x i16> %y)
  ret <4 x i32> %sums
}
"""
# Indices are below 16 and codes below 128, so relaxed instructions give the same bits on every processor.
_RELAXED = """
define <16 x i8> @wasm.shuffle(<16 x i8> %table, <16 x i8> %indices) {
  %picks = call <16 x i8> @llvm.wasm.relaxed.swizzle(<16 x i8> %table, <16 x i8> %indices)
  ret <16 x i8> %picks
}
define <8 x i16> @wasm.pair_products(<16 x i8> %codes, <16 x i8> %values) {
  %sums = call <8 x i16> @llvm.wasm.relaxed.dot.i8x16.i7x16.signed(<16 x i8> %values, <16 x i8> %codes)
  ret <8 x i16> %sums
}
"""
_PLAIN = """
define <16 x i8> @wasm.shuffle(<16 x i8> %table, <16 x i8> %indices) {
  %picks = call <16 x i8> @llvm.wasm.swizzle(<16 x i8> %table, <16 x i8> %indices)
  ret <16 x i8> %picks
}
define <8 x i16> @wasm.pair_products(<16 x i8> %codes, <16 x i8> %values) {
  %c = bitcast <16 x i8> %codes to <8 x i16>
  %v = bitcast <16 x i8> %values to <8 x i16>
  %lower_c = and <8 x i16> %c, splat (i16 255)
  %upper_c = lshr <8 x i16> %c, splat (i16 8)
  %raised_v = shl <8 x i16> %v, splat (i16 8)
  %lower_v = ashr <8 x i16> %raised_v, splat (i16 8)
  %upper_v = ashr <8 x i16> %v, splat (i16 8)
  %lower = mul <8 x i16> %lower_c, %lower_v
  %upper = mul <8 x i16> %upper_c, %upper_v
  %sums = add <8 x i16> %lower, %upper
  ret <8 x i16> %sums
}
"""
VARIANTS = {"relaxed": (_RELAXED, ",+relaxed-simd"), "plain": (_PLAIN, "")}  # the faster first


def declare_primitives() -> None:
    """Numba's loader wants an address for each, though it never runs them."""
    for name in re.findall(r"@(wasm\.\w+)", _COMMON + _PLAIN):
        binding.add_symbol(name, 1)


def retarget(source: binding.ModuleRef, variant: str) -> tuple[binding.ModuleRef, binding.TargetMachine]:
    """A copy of the module that exports its function "kernel" as "run", and the machine to compile it for."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    primitives, features = VARIANTS[variant]
    machine = binding.Target.from_triple(_TRIPLE).create_target_machine(
        WASM.cpu, WASM.llvm_features + features, opt=3, reloc="static", codemodel="default"
    )
    text = re.sub(r"(?m)^target .*", "", str(source))
    header = f'target triple = "{_TRIPLE}"\ntarget datalayout = "{machine.target_data}"\n'
    module = binding.parse_assembly(header + text)
    module.link_in(binding.parse_assembly(header + _COMMON + primitives))
    return module, machine


def runnable(code: bytes) -> bytes:
    """An object file is a module already. This shares its memory, and drops what only a linker reads."""
    module, rest = code[:8], code[8:]
    while rest:
        # LLVM pads a section's size to five bytes of seven bits.
        section, size = rest[0], sum((byte & 0x7F) << 7 * place for place, byte in enumerate(rest[1:6]))
        body, rest = rest[6 : 6 + size], rest[6 + size :]
        if section == _DATA:
            raise RuntimeError("the kernel has constants in memory, which only a linker could place")
        if section == _IMPORTS:
            body = body.replace(_MEMORY + _NO_LIMITS, _MEMORY + _SHARED_UP_TO_4_GIB)
        if section:
            padded = (len(body) >> 7 * place & 0x7F | 0x80 * (place < 4) for place in range(5))
            module += bytes([section, *padded]) + body
    return module
