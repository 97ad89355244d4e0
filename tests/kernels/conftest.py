from contextlib import ExitStack, closing
from functools import partial

import pytest

from shohin.kernels.reference import ReferenceBackend
from tests.kernels.cuda.layouts import LAYOUTS
from tests.support.backends import open_for_test
from tests.support.conformance import MARKS, tolerance
from tests.support.networks import LIMITS, tiny_decoder
from tests.support.twins import Twins
from tests.support.unrounded import UnroundedPool


@pytest.fixture(scope="module", params=[pytest.param(name, marks=marks) for name, marks in MARKS.items()])
def backend(request):
    return open_for_test(request.param)


@pytest.fixture
def twins(backend):
    """Loads a network on the test's `backend` and on the reference."""
    with ExitStack() as stack:

        def load(network, limits=LIMITS):
            executors = [
                stack.enter_context(closing(each.load(network, limits)))
                for each in (backend, ReferenceBackend())
            ]
            if backend.name == "cpu":
                executors[1].pool = UnroundedPool(network.kv_shape, limits.kv_bytes)
            return Twins(*executors, network, limits)

        yield load


@pytest.fixture
def load(backend, twins):
    def load(network, limits=LIMITS):
        pair, block = twins(network, limits), network.blocks[0]
        pair.tolerance = tolerance(backend, *(weight.layout for weight in block.qkv.weights))
        return pair

    return load


@pytest.fixture(scope="module")
def narrow(backend):
    """Makes decoders whose time goes to attention. Elsewhere than on CUDA, F32 allows a finer tolerance."""
    name, head_size = ("Q8_0", 32) if backend.name == "cuda" else ("F32", 64)
    sizes = {"hidden": 64, "ffn": 32, "heads": 4, "kv_heads": 2, "head_size": head_size, "vocab_size": 45}
    return partial(tiny_decoder, LAYOUTS[name], **sizes)
