"""NVRTC builds every kernel for every generation of GPU, and those that decoding uses fit their registers."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from shohin.kernels.cuda import tiling
from shohin.kernels.cuda.arithmetic import Order, Products
from shohin.kernels.cuda.tiles import TileFormat
from shohin.kernels.cuda.tiling import PLAIN, Finishing
from shohin.kernels.kv import KvPrecision, KvShape
from shohin.kernels.layers import Attention, DeltaNet, Norm, Rope
from shohin.kernels.rotation import Rotation
from tests.kernels.cuda.layouts import LAYOUTS
from tests.kernels.cuda.nvrtc import architectures, compile_for

pytestmark = pytest.mark.cuda

BONSAI = KvShape(layers=28, heads=8, head_size=128), Attention(0, 16, 8, 128, Rope(np.ones(64)))
HYBRID = KvShape(layers=16, heads=4, head_size=256), Attention(0, 24, 4, 256, Rope(np.ones(32)), gated=True)
DELTA_NET = DeltaNet(
    0, 16, 48, 128, 128, np.ones((10240, 4)), -np.ones(48), np.ones(48), Norm(np.ones(128), 0)
)
ROTATION = Rotation(1024, np.ones(1024))
DEFAULTS = {"sm_61": "dp4a", "sm_70": "dp4a", "sm_75": "f16", "sm_80": "f16", "sm_90": "f16", "sm_120": "f16"}


def on(*names):
    return pytest.mark.parametrize("architecture", names or DEFAULTS, indirect=True)


@pytest.fixture
def architecture(request):
    if request.param not in architectures():
        pytest.skip("it needs another NVRTC; see SHOHIN_TEST_NVRTC")
    return request.param


def usages(architecture, kernels):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(kernels, pool.map(partial(compile_for, architecture), kernels), strict=True))


def spilling(architecture, kernels):
    """Compile the kernels, and name those that keep anything in local memory."""
    return {kernel: usage for kernel, usage in usages(architecture, kernels).items() if usage.stack_bytes}


def products(wanted, names, *token_counts, rotation=None):
    kernels = {}
    for form in dict.fromkeys(TileFormat.of(LAYOUTS[name]) for name in names):
        used, finishing = form.products(Products(wanted)), Finishing(rotation, Products(wanted))
        for tokens in token_counts:
            cuts = tiling.tilings(form, used, Order.FIXED, tokens)
            kernels |= dict.fromkeys(cut.kernel(form, used, finishing) for cut in cuts)
    return list(kernels)


@on()
def test_decoding_in_every_format_does_not_spill(architecture):
    assert spilling(architecture, products(DEFAULTS[architecture], LAYOUTS, 1)) == {}


@on()
def test_the_rest_of_a_decoding_step_does_not_spill(architecture):
    kernels = [
        tiling.attention_kernels(*BONSAI, Order.FIXED)[0],
        tiling.SUMMARISE,
        tiling.CHOOSE,
        tiling.GATHER,
    ]
    kernels += [tiling.embed_kernel(TileFormat.of(LAYOUTS["Q1_0"]), None, PLAIN)]
    assert spilling(architecture, kernels + products(DEFAULTS[architecture], ["Q1_0"], 16, 32)) == {}


@on()
def test_prefill_and_compression_compile(architecture):
    kernels = [
        *tiling.attention_kernels(*BONSAI, Order.FIXED)[1:],
        tiling.compress_kernel(BONSAI[0], KvPrecision.Q4),
    ]
    product = products(DEFAULTS[architecture], ["Q1_0"], 2048)[0]
    found = usages(architecture, [*kernels, product])
    assert max(usage.shared_bytes for usage in found.values()) <= 48 << 10
    assert found[product].stack_bytes < 256  # which one set of its sums would take


@on("sm_90")
def test_hopper_s_products_leave_room_for_their_resident_blocks(architecture):
    for form in TileFormat.of(LAYOUTS["PTQ1_0"]), TileFormat.of(LAYOUTS["F16"]):
        for cut in tiling.slab_tilings(form, Order.FIXED):
            usage = compile_for(architecture, cut.kernel(form, Products.F16, Finishing(ROTATION)))
            assert cut.resident_blocks * (usage.shared_bytes + 1024) <= 228 << 10


@on("sm_61", "sm_75", "sm_120")
def test_a_rotated_hybrid_decodes_without_spilling(architecture):
    wanted, trits = DEFAULTS[architecture], TileFormat.of(LAYOUTS["PTQ1_0"])
    finishing = Finishing(ROTATION, Products(wanted))
    kernels = [
        tiling.recur_kernel(DELTA_NET, finishing),
        tiling.attention_kernels(*HYBRID, Order.FIXED, finishing)[0],
    ]
    kernels += [tiling.embed_kernel(trits, ROTATION, finishing), tiling.recode_kernel(trits)]
    assert spilling(architecture, kernels + products(wanted, ["PTQ1_0"], 1, rotation=ROTATION)) == {}


@on("sm_61", "sm_75")
def test_a_rotated_hybrid_s_prefill_compiles(architecture):
    wanted = DEFAULTS[architecture]
    kernels = [
        *tiling.attention_kernels(*HYBRID, Order.FIXED, Finishing(ROTATION, Products(wanted)))[1:],
        tiling.compress_kernel(HYBRID[0], KvPrecision.Q4),
        products(wanted, ["PTQ1_0"], 2048, rotation=ROTATION)[0],
    ]
    assert max(usage.shared_bytes for usage in usages(architecture, kernels).values()) <= 48 << 10


@on("sm_75", "sm_90")
def test_byte_products_compile_and_decode_without_spilling(architecture):
    assert spilling(architecture, products("int8", ["Q1_0"], 1) + products("dp4a", ["Q1_0"], 1, 16)) == {}
    assert compile_for(architecture, products("int8", ["Q1_0"], 2048)[0]).shared_bytes <= 48 << 10
