import os

import pytest

from tests.support.model_files import write_tiny_model


@pytest.fixture(autouse=True)
def _no_settings_from_the_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SHOHIN_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("cli") / "tiny.gguf", context_length=4096)


@pytest.fixture
def on_tiny_model(tiny_model):
    return ["--model", str(tiny_model), "--backend", "reference"]
