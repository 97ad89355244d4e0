from pathlib import Path

import numpy as np
import pytest

from tests.support.image_packs import write_tiny_pack


@pytest.fixture(scope="session")
def golden():
    with np.load(Path(__file__).parents[1] / "golden/images.npz") as arrays:
        return dict(arrays)


@pytest.fixture(scope="session")
def pack(tmp_path_factory):
    """Shared, so not to be changed."""
    return write_tiny_pack(tmp_path_factory.mktemp("packs") / "tiny")
