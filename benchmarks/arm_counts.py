"""Count the instructions in the matmuls' loops, on Arm or in the emulated Python that .ci/neon sets up.

    export NUMBA_OPT=0 NUMBA_CPU_FEATURES=+dotprod,+i8mm
    SHOHIN_CPU_ISA=neon python benchmarks/arm_counts.py Q1_0 Q2_0_G128 Q8_0

A figure is all the instructions of a tile's loop, loads and floats included, for 1,024 products. There is
one for each height of tile, lowest first.
"""

import argparse
import re
from dataclasses import replace

from shohin.kernels.cpu.abi import Kernel
from shohin.kernels.cpu.compiler import optimised_module
from shohin.kernels.cpu.library import target_machine
from shohin.kernels.cpu.native.language import ISA
from shohin.kernels.cpu.tiling import Tiling
from shohin.kernels.formats import FORMATS

PRODUCTS = {"sdot": 16, "smmla": 32, "tbl": 64}


def counts(tiling: Tiling) -> list[str]:
    module = optimised_module(Kernel("matmul.make_matmul", (tiling,)), "matmul")
    loops = []
    for block in re.split(r"^\.LBB\w+:", target_machine(ISA).emit_assembly(module), flags=re.MULTILINE):
        body = re.split(r"^\tb\.\w+", block, flags=re.MULTILINE)[0]
        names = re.findall(r"^\t([a-z]\w*)", body, re.MULTILINE)
        if products := sum(PRODUCTS.get(name, 0) for name in names):
            loops.append((products, len(names)))
    return [f"{1024 * size / products:.0f}" for products, size in sorted(loops)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("formats", nargs="+", choices=["Q1_0", "Q2_0_G128", "Q4_0", "Q8_0"])
    parser.add_argument("--no-tables", action="store_true", help="multiply 1-bit weights as any others")
    arguments = parser.parse_args()
    isa = replace(ISA, table_tile=None) if arguments.no_tables else ISA
    for name in arguments.formats:
        print(isa.name, name, *counts(Tiling(FORMATS[name].layout, isa, ternary=name == "Q2_0_G128")))


if __name__ == "__main__":
    main()
