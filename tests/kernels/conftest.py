from contextlib import ExitStack, closing

import pytest

from shohin.kernels.reference import ReferenceBackend
from tests.support.networks import LIMITS
from tests.support.twins import Twins


@pytest.fixture
def twins(backend):
    """Loads a network on the test's `backend` and on the reference."""
    with ExitStack() as stack:

        def load(network, limits=LIMITS):
            executors = [
                stack.enter_context(closing(each.load(network, limits)))
                for each in (backend, ReferenceBackend())
            ]
            return Twins(*executors, network, limits)

        yield load
