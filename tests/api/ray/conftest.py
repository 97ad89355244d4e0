import pytest

from tests.support.model_files import write_tiny_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("ray") / "tiny.gguf", context_length=16384)
