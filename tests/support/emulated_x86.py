"""A pytest plugin that runs the kernels of an x86 tier which this processor lacks.

    SHOHIN_CPU_ISA=avx512-vbmi pytest -p tests.support.emulated_x86 tests/kernels/cpu/test_executor.py

The kernels are built as usual, except that each instruction beyond AVX2 is spelled out as Intel's manual
defines it, and the result is compiled for AVX2. It checks tiles, tables and layouts, not speed.
"""

import os
import tempfile
from functools import partial

import numba
from llvmlite import ir

from shohin.kernels.cpu import compiler, isa, library
from shohin.kernels.cpu.native import language, products, shorts
from shohin.kernels.cpu.native.language import INT8, INT16, INT32, like, shuffle


def _vpdpbusd(builder, sums, unsigned, signed):
    wide = like(signed, INT32)
    terms = builder.mul(builder.zext(unsigned, wide), builder.sext(signed, wide))
    for byte in range(4):
        sums = builder.add(sums, shuffle(builder, terms, range(byte, wide.count, 4)))
    return sums


def _vpmaddwd(builder, x, y):
    terms = builder.mul(*(builder.sext(each, like(each, INT32)) for each in (x, y)))
    return builder.add(*(shuffle(builder, terms, range(half, x.type.count, 2)) for half in range(2)))


def _vpdpwssds(builder, sums, x, y):
    return language.intrinsic(builder, "llvm.sadd.sat.{}", sums.type, sums, _vpmaddwd(builder, x, y))


def _by_halves(name, result, builder, *operands):
    halves = [
        language.intrinsic(
            builder, name, result, *(shuffle(builder, each, range(start, start + 32)) for each in operands)
        )
        for start in (0, 32)
    ]
    return shuffle(builder, halves[0], range(2 * result.count), halves[1])


_vpshufb = partial(_by_halves, "llvm.x86.avx2.pshuf.b", ir.VectorType(INT8, 32))
_vpmaddubsw = partial(_by_halves, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(INT16, 16))


def _vpermb(builder, table, indices):
    result = table.type(None)
    for quarter in range(4):
        repeated = shuffle(builder, table, list(range(16 * quarter, 16 * quarter + 16)) * 4)
        picks = _vpshufb(builder, repeated, builder.and_(indices, indices.type([0x0F] * 64)))
        top_bits = builder.and_(indices, indices.type([0x30] * 64))
        chosen = builder.icmp_unsigned("==", top_bits, indices.type([quarter << 4] * 64))
        result = builder.select(chosen, picks, result)
    return result


_SPELLED_OUT = {
    "llvm.x86.avx512.vpdpbusd.256": _vpdpbusd,
    "llvm.x86.avx512.vpdpbusd.512": _vpdpbusd,
    "llvm.x86.avx512.vpdpwssds.256": _vpdpwssds,
    "llvm.x86.avx512.vpdpwssds.512": _vpdpwssds,
    "llvm.x86.avx512.pmaddw.d.512": _vpmaddwd,
    "llvm.x86.avx512.pshuf.b.512": _vpshufb,
    "llvm.x86.avx512.pmaddubs.w.512": _vpmaddubsw,
    "llvm.x86.avx512.permvar.qi.512": _vpermb,
}


def _intrinsic(builder, name, result, *arguments):
    if name in _SPELLED_OUT:
        return _SPELLED_OUT[name](builder, *arguments)
    return language.intrinsic(builder, name, result, *arguments)


def _compile_here(kernels, tier, progress):
    for kernel, path in kernels.items():
        module = compiler.optimised_module(kernel, path.stem)
        library.write_object(path, library.target_machine(tier).emit_object(module))


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory()  # this code must never reach the real cache
    config.add_cleanup(folder.cleanup)
    os.environ[library.CACHE_VARIABLE] = folder.name
    os.environ["NUMBA_OPT"] = "0"  # as for the real compiler process
    numba.config.reload_config()
    real_machine = library.target_machine
    library.target_machine = compiler.target_machine = lambda tier: real_machine(isa.ISAS["avx2"])
    library._compile = _compile_here
    isa.supported_isas = lambda: [language.ISA]
    products.intrinsic = shorts.intrinsic = _intrinsic
    products.in_turn = lambda builder, *values: list(values)  # its fence would need a 512-bit register
