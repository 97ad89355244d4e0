"""Write mlx_packs.npz: small affine packs, and what MLX makes of them. Needs `mlx`."""

from pathlib import Path

import mlx.core as mx
import numpy as np

TYPES = {"float16": mx.float16, "bfloat16": mx.bfloat16, "float32": mx.float32}


def record(name, words, scales, biases, group, bits):
    """Scales are widened, exactly, so that MLX does not round the weights to their type."""
    scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
    weights = mx.dequantize(words, scales, biases, group_size=group, bits=bits)
    parts = {"words": words, "factors": mx.stack([scales, biases]), "weights": weights}
    return {f"{name}-{bits}-{group}.{part}": np.array(array) for part, array in parts.items()}


def main():
    rng, arrays = np.random.default_rng(0), {}
    for turn, bits in enumerate((1, 2, 4, 8)):
        for group, name in zip((32, 64, 128), np.roll(list(TYPES), turn), strict=True):
            source = mx.array(rng.standard_normal((2, 256), np.float32)).astype(TYPES[name])
            arrays |= record(name, *mx.quantize(source, group_size=group, bits=bits), group, bits)
    for bits, step in (1, 2), (2, 1):
        words = mx.array(rng.integers(0, 2**32, (2, 8 * bits), np.uint32))
        d = mx.array(rng.uniform(0.01, 0.1, (2, 2)).astype(np.float16))
        arrays |= record("bonsai", words, step * d, -d, 128, bits)
    np.savez_compressed(Path(__file__).with_name("mlx_packs.npz"), **arrays)


if __name__ == "__main__":
    main()
