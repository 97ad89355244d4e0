"""Putting one test to several back ends. "metal" is MLX as a Mac runs it."""

from contextlib import closing

import numpy as np
import pytest

from shohin.kernels.batch import Draw, Sampler, Span
from shohin.kernels.weights import Coding
from tests.support.networks import LIMITS, tiny_decoder

GREEDY = Draw(Sampler())
TOKENS = np.random.default_rng(0).integers(0, 301, 90).tolist()
MARKS = {"cpu": (), "cuda": pytest.mark.cuda, "mlx": pytest.mark.mlx, "metal": pytest.mark.mlx}


def on_each_backend(argument, cases, quick):
    """All but the `quick` cases are slow on the CPU, which compiles kernels for them."""
    parameters = [
        pytest.param(
            name, case, marks=marks or (() if case in quick else pytest.mark.slow), id=f"{name}-{case}"
        )
        for name, marks in MARKS.items()
        for case in cases
    ]
    return pytest.mark.parametrize(("backend", argument), parameters, indirect=["backend"])


def only_on(*names):
    parameters = [pytest.param(name, marks=MARKS.get(name, ())) for name in names]
    return pytest.mark.parametrize("backend", parameters, indirect=True)


def tolerance(backend, *layouts):
    """What the back end's number types cost, over a network with these layouts."""
    if backend.name == "cpu":  # activations are rounded to 8 bits for quantized weights
        return 0.04 if any(layout.block for layout in layouts) else 5e-4 if layouts[0].bits == 32 else 4e-3
    if backend.name == "cuda":  # a K-quant's weight is the difference of two rounded products
        return 0.01 if any(layout.group and layout.has_offsets for layout in layouts) else 4e-3
    if not backend.device.is_metal:  # float32, but keys and values may round apart
        return 5e-4
    return 0.05 if any(Coding.BF16 in (each.coding, each.scale_type) for each in layouts) else 6e-3


def one_layer(layout, **options):
    return tiny_decoder(layout, **{"layers": 1, "ffn": 256, "vocab_size": 45} | options)


def logits_alone(backend, network):
    with closing(backend.load(network, LIMITS)) as executor:
        executor.run([Span.alone(network.kv_shape, TOKENS, 0, [GREEDY] * len(TOKENS))])
        return np.array([executor.logits(row) for row in range(len(TOKENS))])


def error(actual, expected):
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()
