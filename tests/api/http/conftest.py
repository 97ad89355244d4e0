from contextlib import ExitStack

import pytest

from tests.support.model_files import write_tiny_model
from tests.support.server import LOOPS, live_server


@pytest.fixture(scope="session")
def served_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("served") / "tiny.gguf", context_length=1024)


@pytest.fixture(scope="module", params=LOOPS)
def loop(request):
    return request.param


@pytest.fixture(scope="module")
def shared_server(served_model, loop):
    with live_server(served_model, loop, context_length=256) as live:
        yield live


@pytest.fixture
def server(shared_server):
    """A server with the default settings and a context of 256 tokens."""
    yield shared_server
    shared_server.device.script.clear()
    shared_server.device.steps.clear()
    shared_server.device.allow()


@pytest.fixture
def start(served_model, loop):
    """Starts a server with other settings, for one test."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(live_server(served_model, loop, **settings))
