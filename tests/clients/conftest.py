"""Stock clients against a live server. They need the `clients` extra, and reach nothing but loopback."""

import os

import pytest

from tests.support.model_files import write_tiny_model
from tests.support.server import live_server
from tests.support.tools import HERMES_TEMPLATE, SMALL


@pytest.fixture(autouse=True)
def _no_tracing_or_proxies(monkeypatch):
    for name in list(os.environ):
        if name.upper().startswith(("LANGCHAIN_", "LANGSMITH_", "LOGFIRE_", "OLLAMA_", "OPENAI_", "OTEL_")):
            monkeypatch.delenv(name)
    for name, value in {"LANGSMITH_TRACING": "false", "OTEL_SDK_DISABLED": "true", "no_proxy": "*"}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("clients") / "m.gguf", template=HERMES_TEMPLATE, **SMALL)


@pytest.fixture
def server(model_path):
    with live_server(model_path, prefix_cache=False) as live:
        yield live
