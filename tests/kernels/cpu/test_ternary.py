"""What the CPU does with matrices that prove to be ternary: merged scales, and sums that are looked up."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from shohin.kernels.backend import no_progress
from shohin.kernels.batch import Draw, Sampler, Span
from shohin.kernels.cpu import CpuBackend
from shohin.kernels.cpu.calls import Parameters
from shohin.kernels.cpu.isa import choose_isa
from shohin.kernels.formats import FORMATS
from shohin.kernels.layers import Linear
from shohin.kernels.rotation import Rotation
from shohin.kernels.weights import Blocks, Weight
from tests.support.networks import LIMITS, random_weight, ternary_weight, tiny_decoder

COLUMNS = 512
WITH_LOOKUPS = replace(choose_isa(), lookup_tokens=2 * max(8, choose_isa().register_lanes))
slow = pytest.mark.slow


class Product:
    """Token i's logits are row i of `x` times the layer."""

    kv_shape = tiny_decoder().kv_shape

    def __init__(self, x, layer):
        rows = x.astype(np.float32).view(np.uint8)
        self.table = Weight(FORMATS["F32"].layout, *x.shape, lambda start, stop: Blocks((rows[start:stop],)))
        self.layer, self.vocab_size = layer, layer.rows

    def forward(self, ops):
        return ops.linear(ops.keep_drawn(ops.embed(self.table)), self.layer)


def products(x, layer, step, threads=2):
    network, rows = Product(x, layer), []
    with closing(CpuBackend(threads, WITH_LOOKUPS).load(network, LIMITS)) as executor:
        for first in range(0, len(x), step):
            tokens = range(first, min(first + step, len(x)))
            executor.run([Span.alone(network.kv_shape, tokens, 0, [Draw(Sampler())] * len(tokens))])
            rows += map(executor.logits, range(len(tokens)))
    return np.array(rows)


def tiling_of(weight):
    return Parameters(WITH_LOOKUPS, 1, [weight], no_progress).matrices[weight].tiling


def with_last_row(weight, change):
    def read(start, stop):
        blocks = weight.read(start, stop)
        codes, scales = blocks.planes[0].copy(), blocks.scales.copy()
        if stop == weight.rows:
            change(codes[-1], scales[-1])
        return Blocks((codes,), scales)

    return replace(weight, read=read)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("Q2_0", marks=pytest.mark.tier),
        pytest.param("PTQ1_0", marks=slow),
        pytest.param("Q2_0_G128", marks=slow),
        pytest.param("TQ2_0", marks=slow),
    ],
)
def test_looked_up_sums_are_the_multiplied_ones_in_any_batch_and_on_any_threads(name):
    rng = np.random.default_rng(0)
    if name == "PTQ1_0":
        weight = random_weight(rng, FORMATS[name].layout, 601, COLUMNS)
    else:
        weight = ternary_weight(rng, name, 601, COLUMNS)
    x, bias = rng.standard_normal((77, COLUMNS)), rng.standard_normal(601).astype(np.float32)
    layer = Linear((weight,), bias=bias)
    assert tiling_of(weight).lookup_tokens or tiling_of(weight).in_triples
    multiplied = products(x, layer, 1)
    assert relative_error(multiplied, x @ weight.to_floats().T + bias) < 0.007
    for step, threads in ((2, 2), (7, 2), (12, 1), (24, 2), (45, 3), (77, 1), (77, 2), (77, 5)):
        assert np.array_equal(products(x, layer, step, threads), multiplied)


@pytest.mark.tier
def test_a_lone_column_meets_its_weight_whatever_its_neighbours():
    weight, columns = ternary_weight(np.random.default_rng(6), "Q2_0", 601, COLUMNS), np.eye(COLUMNS)[128:256]
    assert np.allclose(products(columns, Linear((weight,)), 32), weight.to_floats().T[128:256], rtol=1e-4)


def test_a_gated_layer_with_more_rows_than_a_band_is_the_same_either_way():
    rng = np.random.default_rng(1)
    layer = Linear(tuple(ternary_weight(rng, "Q2_0", 4500, COLUMNS) for _ in range(2)), gated=True)
    x = rng.standard_normal((40, COLUMNS))
    assert np.array_equal(products(x, layer, 40, threads=1), products(x, layer, 4))


@pytest.mark.parametrize("name", ["Q2_0", pytest.param("Q2_0_G128", marks=slow)])
@pytest.mark.parametrize("step", [1, 2, 4, 32])
def test_the_largest_sums_of_either_sign_leave_their_neighbours_alone(name, step):
    rng = np.random.default_rng(2)
    weight = ternary_weight(rng, name, 512, COLUMNS)
    extremes = rng.choice(np.uint8([0x00, 0xAA]), (512, 1)).repeat(COLUMNS // 4, axis=1)
    extreme = replace(
        weight, read=lambda *rows: weight.read(*rows)._replace(planes=(extremes[slice(*rows)],))
    )
    x = rng.choice([-1.0, 1.0], (32, 1)).repeat(COLUMNS, axis=1)
    if tiling_of(extreme).in_triples:
        x[:, 3::4] *= 9 / 8  # so that pairs reach the largest entry too
    assert relative_error(products(x, Linear((extreme,)), step), x @ extreme.to_floats().T) < 1e-4


def test_merging_scales_does_not_widen_the_groups_of_unrotated_activations():
    rng = np.random.default_rng(3)
    weight, x = ternary_weight(rng, "Q2_0", 256, COLUMNS), rng.standard_normal((16, COLUMNS))
    x[:, ::128] *= 30
    groups = x.reshape(16, -1, 64)
    steps = np.abs(groups).max(axis=-1, keepdims=True) / 127
    rounded = (np.round(groups / steps) * steps).reshape(x.shape)
    assert tiling_of(weight).block == 128
    exact, in_narrow_groups = x @ weight.to_floats().T, rounded @ weight.to_floats().T
    error = relative_error(products(x, Linear((weight,)), 16), exact)
    assert error < 1.03 * relative_error(in_narrow_groups, exact)  # groups of 128 would give 1.4


@slow
def test_a_matrix_of_mostly_zeros_rounds_no_worse_than_its_columns_would():
    rng, form = np.random.default_rng(7), FORMATS["Q2_0"]
    stored = form.encode(rng.choice(np.float32([-1, 0, 1]), (256, COLUMNS), p=[0.1, 0.8, 0.1]))
    weight = form.weight(256, COLUMNS, lambda *rows: stored[slice(*rows)])
    x = rng.standard_normal((16, COLUMNS))
    error = relative_error(products(x, Linear((weight,)), 16), x @ weight.to_floats().T)
    assert error < 0.0063  # bytes in groups of 64 leave 0.0060, and triples would leave 0.0086


def test_a_rotated_matrix_is_held_in_q2_0_as_in_pq2_0():
    rotation = Rotation(64, np.ones(COLUMNS, np.float32))
    narrow, wide = (
        replace(ternary_weight(np.random.default_rng(4), name, 40, COLUMNS), rotation=rotation)
        for name in ("Q2_0", "Q2_0_G128")
    )
    assert tiling_of(narrow) == tiling_of(wide)


@pytest.mark.parametrize(
    ("change", "ternary"),
    [
        pytest.param(lambda codes, scales: scales.put(-1, 2 * scales[-1]), True, marks=slow, id="a scale"),
        pytest.param(lambda codes, scales: codes.put(-1, 0xC0), False, id="a code for +2"),
    ],
)
def test_one_exception_at_the_very_end_is_not_lost(monkeypatch, change, ternary):
    monkeypatch.setattr("shohin.kernels.weights._WEIGHTS_PER_READ", COLUMNS)
    rng = np.random.default_rng(5)
    weight = with_last_row(ternary_weight(rng, "Q2_0", 300, COLUMNS), change)
    assert (tiling_of(weight).block, tiling_of(weight).ternary) == (64, ternary)
    last_columns = np.eye(COLUMNS)[-32:]
    assert np.allclose(products(last_columns, Linear((weight,)), 32), weight.to_floats().T[-32:], rtol=1e-6)
