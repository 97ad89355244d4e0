from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from shohin.errors import ModelError
from shohin.kernels.formats import FORMATS, affine_weight
from shohin.kernels.weights import dequantize

with np.load(Path(__file__).parents[2] / "golden" / "mlx_packs.npz") as archive:
    GOLDEN = dict(archive)
TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": np.float32, "bonsai": np.float16}


def pack(name):
    kind, bits, group = name.split("-")
    words, (scales, biases) = GOLDEN[f"{name}.words"], GOLDEN[f"{name}.factors"].astype(TYPES[kind])
    return {
        "bits": int(bits),
        "group": int(group),
        "shape": words.shape,
        "read_words": lambda start, stop: words[start:stop],
        "scales": scales,
        "biases": biases,
    }


@pytest.mark.parametrize("name", sorted({key.split(".")[0] for key in GOLDEN}))
def test_weights_equal_mlx(name):
    weight, expected = affine_weight(**pack(name)), GOLDEN[f"{name}.weights"]
    assert (weight.rows, weight.columns) == expected.shape
    np.testing.assert_array_equal(weight.to_floats(), expected)
    np.testing.assert_array_equal(dequantize(weight.layout, weight.read(1, 2)), expected[1:])


@pytest.mark.parametrize(("name", "twin"), [("bonsai-1-128", "Q1_0"), ("bonsai-2-128", "Q2_0_G128")])
def test_biases_are_dropped_only_if_all_are_redundant(name, twin):
    arguments = pack(name)
    assert affine_weight(**arguments).layout == FORMATS[twin].layout
    arguments["biases"].view(np.uint16)[-1, -1] += 1
    assert affine_weight(**arguments).layout.has_offsets


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bits": 3}, "3 bits in groups of 128"),
        ({"group": 16}, "groups of 16"),
        ({"bits": 4}, "do not hold"),
        ({"shape": (3, 8)}, "do not hold"),
        ({"scales": np.zeros((2, 2), np.uint8)}, "uint8 scales"),
        ({"biases": np.zeros((2, 2), np.float32)}, "float32 biases"),
        ({"biases": np.zeros(4, np.float16)}, r"\(4,\) biases"),
    ],
)
def test_inconsistent_packs_are_refused(change, message):
    with pytest.raises(ModelError, match=message):
        affine_weight(**pack("bonsai-1-128") | change)
