"""NVRTC builds every kernel for every generation of GPU, and those that decoding uses fit their registers."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from shohin.kernels.cuda import tiling
from shohin.kernels.cuda.tiles import TileFormat
from shohin.kernels.kv import KvPrecision, KvShape
from tests.kernels.cuda.layouts import LAYOUTS
from tests.kernels.cuda.nvrtc import compile_for

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90", "sm_120"]),
]

BONSAI = KvShape(layers=28, heads=8, head_size=128)


def spilling(architecture, kernels):
    """Compile the kernels, and name those that keep anything in local memory."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        usages = list(pool.map(partial(compile_for, architecture), kernels))
    return [(kernel, usage) for kernel, usage in zip(kernels, usages, strict=True) if usage.stack_bytes]


def products(names, *token_counts):
    formats = dict.fromkeys(TileFormat.of(LAYOUTS[name]) for name in names)
    cuts = [
        (cut, each) for each in formats for tokens in token_counts for cut in tiling.tilings(each, tokens)
    ]
    return [cut.kernel(each) for cut, each in dict.fromkeys(cuts)]


def test_decoding_in_every_format_does_not_spill(architecture):
    assert spilling(architecture, products(LAYOUTS, 1)) == []


def test_the_rest_of_a_decoding_step_does_not_spill(architecture):
    kernels = [tiling.attention_kernels(BONSAI, 16)[0], tiling.SUMMARISE, tiling.CHOOSE, tiling.GATHER]
    kernels += [tiling.embed_kernel(TileFormat.of(LAYOUTS["Q1_0"])), *products(["Q1_0"], 16, 32)]
    assert spilling(architecture, kernels) == []


def test_prefill_and_compression_compile(architecture):
    kernels = [*tiling.attention_kernels(BONSAI, 16)[1:], tiling.compress_kernel(BONSAI, KvPrecision.Q4)]
    for kernel in [*kernels, products(["Q1_0"], 2048)[0]]:
        assert compile_for(architecture, kernel).shared_bytes <= 48 << 10
