"""Each eager operation, on each back end, against its formula in float64."""

import math
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from shohin.kernels.eager import Gelu, GroupNorm, Heads
from shohin.kernels.formats import FORMATS
from shohin.kernels.layers import Linear, Norm
from shohin.kernels.weights import Coding, Layout
from tests.support.backends import BACKENDS, open_for_test
from tests.support.networks import random_weight

EXACT = 1e-5
ROUNDED = 2e-2  # a product may round its operands to 8 bits, or to half precision

LAYOUTS = {
    "ternary": replace(FORMATS["Q2_0_G128"].layout, scale_type=Coding.BF16),
    "binary": replace(FORMATS["Q1_0"].layout, scale_type=Coding.BF16),
    "affine": Layout(Coding.INTEGER, 4, block=64, has_offsets=True, scale_type=Coding.BF16),
    "bf16": FORMATS["BF16"].layout,
}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def make_layers():
    rng, layers = np.random.default_rng(0), {}
    for name, layout in LAYOUTS.items():
        first, second, third = (random_weight(rng, layout, rows, 256) for rows in (96, 96, 32))
        layers[f"{name} joined"] = Linear((first, third), Norm(normal(256), 1e-6), normal(128))
        layers[f"{name} gated"] = Linear((first, second), gated=True)
    floats = [random_weight(rng, LAYOUTS["bf16"], rows, 256) for rows in (40, 40, 7)]
    layers["rounded joined"] = Linear(tuple(floats[1:]), Norm(normal(256), 0.5), normal(47), may_round=True)
    layers["rounded gated"] = Linear(tuple(floats[:2]), gated=True, may_round=True)
    layers["three rows"] = Linear((random_weight(rng, LAYOUTS["bf16"], 3, 288),), bias=normal(3))
    return layers


LAYERS = make_layers()


@pytest.fixture(scope="module", params=BACKENDS)
def ops(request):
    with closing(open_for_test(request.param).load_layers(list(LAYERS.values()))) as loaded:
        yield loaded


def check(ops, tensor, expected, tolerance=EXACT):
    """Row by row, so that a few wrong rows cannot hide among many."""
    ops.wait(tensor)
    actual = ops.download(tensor)
    assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
    sizes = np.linalg.norm(expected, axis=1)
    assert (np.linalg.norm(actual - expected, axis=1) <= tolerance * np.maximum(sizes, sizes.mean())).all()


def silu(x):
    return x / (1 + np.exp(-x))


def rms_norm(x, norm):
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + norm.epsilon) * norm.gain


def test_an_upload_is_a_copy_of_any_view(ops):
    values = normal(5, 7)
    kept, tensor = values.T.copy(), ops.upload(values.T)
    values[:] = 0
    check(ops, tensor, kept, 0)


@pytest.mark.parametrize("columns", [3, 32, 100])
def test_take_lays_rows_side_by_side_with_zeros_for_minus_one(ops, columns):
    x, rows = normal(9, columns), np.array([[8, -1, 0], [2, 2, 7], [-1, -1, 3]], np.int32)
    padded = np.vstack([x, np.zeros(columns)])
    check(ops, ops.take(ops.upload(x), rows), padded[rows].reshape(3, -1), 0)
    check(ops, ops.take(ops.upload(x), rows[:, :1]), padded[rows[:, 0]], 0)


def test_join_keeps_the_order(ops):
    parts = [normal(rows, 35) for rows in (4, 1, 9)]
    check(ops, ops.join([ops.upload(part) for part in parts]), np.vstack(parts), 0)


@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("name", LAYERS)
def test_linear(ops, name, rows):
    layer = LAYERS[name]
    x, residual = normal(rows, layer.columns), normal(rows, layer.rows, seed=1)
    inputs = rms_norm(x.astype(float), layer.norm) if layer.norm else x.astype(float)
    parts = [inputs @ weight.to_floats().T for weight in layer.weights]
    expected = silu(parts[0]) * parts[1] if layer.gated else np.hstack(parts) + layer.bias
    tensor = ops.upload(x)
    check(ops, ops.linear(tensor, layer), expected, ROUNDED)
    check(ops, ops.linear(tensor, layer, ops.upload(residual)), expected + residual, ROUNDED)


def test_add_gated(ops):
    x, y, gate = normal(19, 96), normal(19, 96, seed=1), normal(96)
    check(ops, ops.add_gated(ops.upload(x), ops.upload(y), gate), x + gate.astype(float) * y)


def test_modulate(ops):
    x, gain, bias = normal(19, 96) + 5, normal(96), normal(96, seed=1)
    wide = x.astype(float)
    standard = (wide - wide.mean(axis=1, keepdims=True)) / np.sqrt(wide.var(axis=1, keepdims=True) + 0.1)
    tensor = ops.upload(x)
    check(ops, ops.modulate(tensor, gain, bias, 0.1), standard * gain + bias)
    check(ops, tensor, x, 0)


def test_gelu(ops):
    x = np.append(np.linspace(-12, 12, 995), [-1e15, -300, 0, 300, 1e15]).astype(np.float32).reshape(20, 50)
    wide = x.astype(float)
    steps = {
        Gelu.EXACT: np.vectorize(math.erf)(wide / math.sqrt(2)),
        Gelu.TANH: np.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3)),
    }
    for kind, step in steps.items():
        actual = ops.download(ops.gelu(ops.upload(x), kind))
        np.testing.assert_allclose(actual, wide * (1 + step) / 2, atol=5e-6, rtol=1e-6)


def standardised_groups(x, norm):
    grouped = x.astype(float).reshape(len(x), norm.groups, -1)
    mean, variance = grouped.mean(axis=(0, 2), keepdims=True), grouped.var(axis=(0, 2), keepdims=True)
    return ((grouped - mean) / np.sqrt(variance + norm.epsilon)).reshape(x.shape) * norm.gain + norm.bias


@pytest.mark.parametrize(("rows", "columns", "groups"), [(4, 64, 8), (1500, 96, 32), (1024, 32, 32)])
def test_group_norm(ops, rows, columns, groups):
    x = normal(rows, columns) * normal(columns, seed=2) + normal(columns, seed=3)
    norm = GroupNorm(groups, normal(columns), normal(columns, seed=1), 0.1)
    tensor, expected = ops.upload(x), standardised_groups(x, norm)
    check(ops, ops.group_norm(tensor, norm, silu=False), expected)
    check(ops, ops.group_norm(tensor, norm, silu=True), silu(expected))


@pytest.mark.slow
def test_group_norm_stays_accurate_over_a_million_rows_far_from_zero(ops):
    x, norm = normal(1 << 20, 32) + 100, GroupNorm(8, normal(32), normal(32, seed=1), 1e-6)
    check(ops, ops.group_norm(ops.upload(x), norm, silu=False), standardised_groups(x, norm), 2e-4)


@pytest.mark.parametrize("heads", [Heads(4, 2, 32), Heads(2, 2, 128)], ids=str)
def test_rotate(ops, heads):
    qkv, angles = normal(21, heads.columns), normal(21, heads.size // 2)
    norms = Norm(normal(heads.size), 0.1), Norm(normal(heads.size, seed=1), 0.2)
    expected = qkv.astype(float).reshape(21, -1, heads.size)
    for head in range(heads.count + heads.kv_count):
        low, high = np.hsplit(rms_norm(expected[:, head], norms[head >= heads.count]), 2)
        turned = (low + 1j * high) * np.exp(1j * angles)
        expected[:, head] = np.hstack([turned.real, turned.imag])
    table = ops.upload(np.hstack([np.cos(angles), np.sin(angles)]))
    check(ops, ops.rotate(ops.upload(qkv), heads, *norms, table), expected.reshape(21, -1))


@pytest.mark.parametrize(
    ("heads", "rows", "most_visible"),
    [
        (Heads(2, 2, 128), 45, None),
        (Heads(1, 1, 512), 24, None),
        (Heads(1, 1, 96), 1, None),
        (Heads(4, 2, 64), 70, 13),
        (Heads(1, 1, 32), 600, None),
        (Heads(2, 1, 32), 600, 550),
    ],
    ids=str,
)
def test_attend(ops, heads, rows, most_visible):
    qkv = normal(rows, heads.columns) * np.linspace(0.5, 1.5, rows, dtype=np.float32)[:, None]
    visible = most_visible and np.minimum(np.arange(1, rows + 1, dtype=np.int32), most_visible)
    split, mixed = qkv.astype(float).reshape(rows, -1, heads.size), []
    for head in range(heads.count):
        key = heads.count + head // (heads.count // heads.kv_count)
        shares = np.exp(split[:, head] @ split[:, key].T / np.sqrt(heads.size))
        if most_visible:
            shares *= np.arange(rows) < visible[:, None]
        mixed.append(shares / shares.sum(axis=1, keepdims=True) @ split[:, key + heads.kv_count])
    check(ops, ops.attend(ops.upload(qkv), heads, visible), np.hstack(mixed), ROUNDED)


@pytest.mark.parametrize("causal", [False, True])
def test_a_segment_attends_as_if_it_were_alone(ops, causal):
    heads, lengths = Heads(2, 1, 32), np.array([17, 1, 97, 5, 200, 96], np.int32)
    parts = [normal(length, heads.columns) for length in lengths]
    seen = [np.arange(1, length + 1, dtype=np.int32) if causal else None for length in lengths]
    alone = [ops.attend(ops.upload(part), heads, visible) for part, visible in zip(parts, seen, strict=True)]
    together = ops.attend(ops.upload(np.vstack(parts)), heads, np.hstack(seen) if causal else None, lengths)
    check(ops, together, ops.download(ops.join(alone)), 0)


def test_attention_survives_scores_that_would_overflow(ops):
    direction, values = np.ones((600, 32), np.float32), normal(600, 32)
    keys = direction * np.where(np.arange(600) == 580, 8, -8).astype(np.float32)[:, None]
    qkv = ops.upload(np.hstack([direction * 8, keys, values]))
    check(ops, ops.attend(qkv, Heads(1, 1, 32)), values[[580] * 600], ROUNDED)
