import pytest

from shohin import ImageSession
from shohin.image.pipeline import Pipeline
from tests.support.image_packs import write_tiny_pack
from tests.support.renders import OPTIONS, PROMPT, Gate


@pytest.fixture(scope="session")
def pack(tmp_path_factory):
    least = dict.fromkeys(("double_blocks", "single_blocks", "text_heads", "text_kv_heads"), 1)
    return write_tiny_pack(tmp_path_factory.mktemp("images") / "tiny-pack", text_head_size=64, **least)


@pytest.fixture(scope="session")
def expected(pack):
    """The library's pixels for PROMPT and OPTIONS, which every other way in must give too."""
    with ImageSession(pack, backend="reference") as session:
        image = session.render(PROMPT, **OPTIONS).image
    return image.size, image.tobytes()


@pytest.fixture
def gate(monkeypatch):
    gate = Gate()
    monkeypatch.setattr(Pipeline, "render", lambda *arguments: gate.render(*arguments))
    yield gate
    gate.open()
