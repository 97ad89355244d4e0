from contextlib import ExitStack, closing

import numpy as np
import pytest

from shohin.errors import BackendError
from shohin.kernels.cuda import CudaBackend
from shohin.kernels.reference import ReferenceBackend
from tests.kernels.cuda.emulator import Emulator
from tests.support.networks import LIMITS


def pytest_report_header():
    return f"cuda device: {open_cuda().description}"


def open_cuda():
    try:
        return CudaBackend()
    except BackendError:
        return CudaBackend(Emulator())


@pytest.fixture(scope="session")
def backend():
    """On the GPU if there is one, and otherwise in the emulator."""
    return open_cuda()


class Twins:
    """A network on the CUDA back end and on the reference, which are given the same work."""

    def __init__(self, cuda, reference, network, limits):
        self.cuda, self.reference = cuda, reference
        self.tolerance = 4e-3  # half-precision operands cost about 1e-3
        self._free_pages = list(
            range(0, limits.kv_bytes - network.kv_shape.page_bytes + 1, network.kv_shape.page_bytes)
        )
        self._vocab_size = network.vocab_size
        self._random = np.random.default_rng(0)
        self._random.shuffle(self._free_pages)

    def pages(self, count):
        return [self._free_pages.pop() for _ in range(count)]

    def tokens(self, count):
        return self._random.integers(self._vocab_size, size=count).tolist()

    def run(self, spans):
        tokens = self.cuda.run(spans)
        assert len(tokens) == len(self.reference.run(spans))
        for draw in range(len(tokens)):
            actual, expected = self.cuda.logits(draw), self.reference.logits(draw)
            assert np.linalg.norm(actual - expected) <= self.tolerance * np.linalg.norm(expected), (
                f"draw {draw}"
            )
        return tokens

    def move_pages(self, moves):
        self.cuda.move_pages(moves)
        self.reference.move_pages(moves)


@pytest.fixture
def twins(backend):
    with ExitStack() as stack:

        def load(network, limits=LIMITS):
            executors = [
                stack.enter_context(closing(each.load(network, limits)))
                for each in (backend, ReferenceBackend())
            ]
            return Twins(*executors, network, limits)

        yield load
