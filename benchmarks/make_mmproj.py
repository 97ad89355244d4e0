"""Write an mmproj file with the shapes of a Bonsai model's vision tower, and random weights.

python -m benchmarks.make_mmproj bonsai-2b-mmproj-Q8_0.gguf --size 2b
"""

import argparse
from pathlib import Path

from tests.support.vision_files import write_mmproj

SHAPES = {
    "2b": {"width": 2048, "layers": 24, "hidden": 1024, "inner": 4096},
    "27b": {"width": 5120, "layers": 27, "hidden": 1152, "inner": 4304},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--size", choices=SHAPES, default="2b")
    parser.add_argument("--format", choices=["Q8_0", "BF16", "F16"], default="Q8_0")
    arguments = parser.parse_args()
    write_mmproj(arguments.output, format=arguments.format, heads=16, side=48, **SHAPES[arguments.size])
