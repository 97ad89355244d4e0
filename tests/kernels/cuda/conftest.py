import pytest

from shohin.errors import BackendError
from shohin.kernels.cuda import CudaBackend
from tests.kernels.cuda.emulator import Emulator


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
