"""Write a pack with the shapes of Bonsai Image 4B and random weights: 3.8 GB, or 3.3 GB if binary.

python -m benchmarks.make_image_pack FOLDER
"""

import argparse
from dataclasses import replace
from pathlib import Path

from tests.support.image_packs import ImagePack

FULL_SIZE = ImagePack(
    double_blocks=5,
    single_blocks=20,
    heads=24,
    head_size=128,
    text_layers=36,
    text_hidden=2560,
    text_inner=9728,
    text_heads=32,
    text_kv_heads=8,
    text_head_size=128,
    vocab_size=151936,
    vae_widths=(128, 256, 512, 512),
    vae_groups=32,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--binary", action="store_true", help="a 1-bit transformer, not a ternary one")
    arguments = parser.parse_args()
    replace(FULL_SIZE, bits=1 if arguments.binary else 2).write(arguments.folder)


if __name__ == "__main__":
    main()
