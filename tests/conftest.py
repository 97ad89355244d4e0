import ctypes
import signal
import sys
from unittest import mock

import pytest
from hypothesis import settings

from tests.support.clock import DEVICE_CLOCK
from tests.support.threads import forget_threads
from tests.support.toy_model import ToyBackend, toy_model

# The same examples on every run, and no deadline for a busy machine to miss.
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

# A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C and their children need it.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP"):  # nohup does the same to this one
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
if sys.platform == "win32":  # as a new group of processes does to Ctrl-C
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)


def pytest_runtest_setup():
    forget_threads()


@pytest.fixture(scope="session", autouse=True)
def _no_metal_by_default():
    """On a Mac, a test that names no back end would get MLX, which has a suite of its own."""
    with mock.patch("shohin.kernels.registry.is_apple_silicon", lambda: False):
        yield


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    """Every test marked `anyio` runs on both event loops."""
    return request.param


@pytest.fixture
def toy(monkeypatch):
    """Engines opened in this test run the toy model on the back end that is returned."""
    backend = ToyBackend()
    monkeypatch.setattr("shohin.kernels.resources.open_backend", lambda *_: backend)
    monkeypatch.setattr("shohin.actors.tenant.load_model", lambda *_, **__: toy_model())
    monkeypatch.setattr(DEVICE_CLOCK, backend.clock)
    return backend
