import ml_dtypes
import numpy as np
import pytest

from shohin.kernels.formats import FORMATS
from shohin.kernels.weights import dequantize

CODES = np.arange(256, dtype=np.uint8)

pytestmark = pytest.mark.parametrize(
    ("fp8", "dtype"),
    [(FORMATS["F8_E4M3"], ml_dtypes.float8_e4m3fn), (FORMATS["F8_E5M2"], ml_dtypes.float8_e5m2)],
    ids=["E4M3", "E5M2"],
)


def round_trip(fp8, weights):
    return dequantize(fp8.layout, fp8.decode(fp8.encode(weights)))


@pytest.mark.filterwarnings("ignore:invalid value encountered:RuntimeWarning")
def test_every_code_decodes(fp8, dtype):
    data = np.hstack([CODES.reshape(8, 32), np.full((8, 1), 0.25, np.float16).view(np.uint8)])
    decoded = dequantize(fp8.layout, fp8.decode(data))
    np.testing.assert_array_equal(decoded.ravel(), CODES.view(dtype).astype(np.float32) / 4)


@pytest.mark.parametrize("sign", [0, 0x80])
def test_every_code_and_tie_rounds_to_nearest_even(fp8, dtype, sign):
    codes = CODES[:128][np.isfinite(CODES[:128].view(dtype).astype(np.float32))] | sign
    levels = codes.view(dtype).astype(np.float32)
    ties = (levels[:-1] + levels[1:]) / 2
    values = np.concatenate([levels, ties, np.nextafter(ties, levels[:-1]), np.nextafter(ties, levels[1:])])
    blocks = np.full((len(values), 32), levels[-1])  # so that the scale is 1
    blocks[:, 0] = values
    expected = np.concatenate([codes, codes[:-1] + codes[:-1] % 2, codes[:-1], codes[1:]])
    np.testing.assert_array_equal(fp8.encode(blocks)[:, 0], expected)


def test_weights_beyond_the_largest_scale_saturate(fp8, dtype):
    weights = np.resize(np.array([1e30, -np.inf], np.float32), (1, 32))
    largest = 65504 * float(ml_dtypes.finfo(dtype).max)
    np.testing.assert_array_equal(round_trip(fp8, weights), np.sign(weights) * largest)


@pytest.mark.parametrize("size", [0, 1e-5, 1e-3, 0.02, 50])
def test_small_weights_keep_their_precision(fp8, dtype, size):
    weights = (np.random.default_rng(0).uniform(0.1, 1, (64, 64)) * size).astype(np.float32)
    np.testing.assert_allclose(round_trip(fp8, weights), weights, rtol=float(ml_dtypes.finfo(dtype).eps) / 2)
