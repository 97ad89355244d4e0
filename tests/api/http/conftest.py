from contextlib import ExitStack

import pytest

from tests.support.model_files import write_tiny_model
from tests.support.server import LOOPS, live_server
from tests.support.tools import HERMES_TEMPLATE, SMALL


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


@pytest.fixture(scope="session")
def shared_agent(tmp_path_factory):
    path = write_tiny_model(tmp_path_factory.mktemp("agent") / "tiny.gguf", template=HERMES_TEMPLATE, **SMALL)
    with live_server(path, prefix_cache=False) as live:
        yield live


@pytest.fixture
def agent(shared_agent):
    """A server whose model's template knows of tools and of thinking."""
    yield shared_agent
    shared_agent.device.script.clear()
    shared_agent.device.steps.clear()


@pytest.fixture
def start(served_model, loop):
    """Starts a server with other settings, for one test."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(live_server(served_model, loop, **settings))
