import pytest

from shohin.errors import BackendError
from shohin.kernels.cuda import CudaBackend
from shohin.kernels.cuda.arithmetic import Arithmetic, Order, Products, possible_products
from tests.kernels.cuda.emulator import Emulator


def pytest_report_header():
    return f"cuda device: {open_cuda().description}"


def open_cuda():
    """In half precision on any card, as the tolerances are. test_arithmetic.py has the other products."""
    try:
        return CudaBackend(arithmetic=Arithmetic())
    except BackendError:
        return CudaBackend(Emulator(), Arithmetic())


@pytest.fixture(scope="session")
def backend():
    """On the GPU if there is one, and otherwise in the emulator."""
    return open_cuda()


@pytest.fixture
def using(backend):
    def using(products, order="fixed"):
        if products not in possible_products(backend.device):
            pytest.skip(f"this card has no {products} products")
        return CudaBackend(backend.device, Arithmetic(Products(products), Order(order)))

    return using
