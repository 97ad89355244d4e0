"""The block formats, against the `gguf` package where it knows them and against worked bytes elsewhere."""

import struct

import gguf
import numpy as np
import pytest

from shohin.kernels.formats import FORMATS
from shohin.kernels.weights import FLOAT_TYPES, dequantize

WRITTEN_BY_GGUF = ["F32", "F16", "BF16", "Q4_0", "Q8_0", "TQ1_0", "TQ2_0"]
READ_BY_GGUF = [*WRITTEN_BY_GGUF, "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
READ_BY_GGUF += ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS"]
ONE = b"\x00\x3c"

# Random bytes make some scales infinite or NaN, and both sides must agree on those too.
pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered:RuntimeWarning")


def floats(name, data):
    return dequantize(FORMATS[name].layout, FORMATS[name].decode(data))


def random_bytes(name, rows, columns):
    return np.random.default_rng(0).integers(0, 256, (rows, FORMATS[name].row_bytes(columns)), np.uint8)


@pytest.mark.parametrize("shape", [(1, 256), (3, 256), (1, 512), (701, 1280)])
@pytest.mark.parametrize("name", READ_BY_GGUF)
def test_decoding_equals_gguf(name, shape):
    data = random_bytes(name, *shape)
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType[name])
    np.testing.assert_array_equal(floats(name, data), expected)


@pytest.mark.parametrize("name", WRITTEN_BY_GGUF)
def test_encoding_equals_gguf(name):
    rng = np.random.default_rng(1)
    weights = rng.standard_normal((40, 768), np.float32)
    weights[0] = 0
    weights[1:9] = rng.integers(-16, 17, (8, 768)) / 16  # ties
    expected = gguf.quantize(weights, gguf.GGMLQuantizationType[name])
    np.testing.assert_array_equal(FORMATS[name].encode(weights), expected.view(np.uint8))


@pytest.mark.parametrize("name", FORMATS)
def test_blocks_have_the_parts_that_the_layout_promises(name):
    layout, blocks = FORMATS[name].layout, FORMATS[name].decode(random_bytes(name, 3, 512))
    per_block = ((3, 512 // layout.block), FLOAT_TYPES[layout.scale_type]) if layout.block else None
    per_group = ((3, 512 // layout.group), np.int8) if layout.group else None
    parts = [None if part is None else (part.shape, part.dtype) for part in blocks[1:]]
    sizes = [4 * 26] if name == "PTQ1_0" else [64 * width for width in layout.planes]
    assert [(plane.shape, plane.dtype) for plane in blocks.planes] == [
        ((3, size), np.uint8) for size in sizes
    ]
    assert parts[::2] == [per_block, per_group]
    assert parts[1::2] == ([per_block, per_group] if layout.has_offsets else [None, None])
    assert not (layout.has_offsets and layout.zero)


@pytest.mark.parametrize(
    ("name", "block", "start"),
    [
        ("Q1_0", ONE + b"\x0d" + bytes(15), [1, -1, 1, 1, -1]),
        ("Q2_0", ONE + b"\xe4" + bytes(15), [-1, 0, 1, 2, -1]),
        ("Q2_0_G128", ONE + b"\xe4" + bytes(31), [-1, 0, 1, 2, -1]),
        ("TQ2_0_G128", b"\xe4" + bytes(31) + ONE, [-1, 0, 1, 0, -1]),
        ("Q8_K", struct.pack("<f256b32x", 0.5, *range(-128, 128)), [n / 2 for n in range(-128, 128)]),
        ("F8_E4M3", b"\x7e\x01\xb8" + bytes(29) + ONE, [448, 2**-9, -1, 0]),
        ("F8_E5M2", b"\x7b\x01\xbc" + bytes(29) + ONE, [57344, 2**-16, -1, 0]),
    ],
)
def test_worked_blocks(name, block, start):
    assert floats(name, np.frombuffer(block, np.uint8)[None])[0, : len(start)].tolist() == start


@pytest.mark.parametrize("name", ["Q1_0", "Q8_K"])
def test_block_sizes_equal_gguf(name):
    sizes = FORMATS[name].block_size, FORMATS[name].record.itemsize
    assert sizes == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]


@pytest.mark.parametrize("name", ["Q1_0", "Q2_0", "Q2_0_G128", "TQ2_0_G128", "TQ1_0", "TQ2_0"])
def test_low_bit_weights_repack_without_loss(name):
    rng, block = np.random.default_rng(2), FORMATS[name].block_size
    scales = rng.uniform(0.01, 1, (5, 512 // block)).astype(np.float16).repeat(block, axis=1)
    weights = (rng.choice([-1, 1] if name == "Q1_0" else [-1, 0, 1], (5, 512)) * scales).astype(np.float32)
    data = FORMATS["F32"].encode(weights)
    source = FORMATS["F32"].weight(5, 512, lambda start, stop: data[start:stop])
    np.testing.assert_array_equal(FORMATS[name].quantize(source).to_floats(), weights)


def test_a_format_without_an_encoder_says_so():
    with pytest.raises(ValueError, match="Q4_K can be read but not written"):
        FORMATS["Q4_K"].encode(np.zeros((1, 256), np.float32))
