import os
import sys
import tempfile

import pytest

from tests.support.messages import said
from tests.support.photos import data_url, image_part, swatch
from tests.support.replicas import serving_replicas
from tests.support.server import CHAT
from tests.support.vision_files import write_seeing_model

pytestmark = [pytest.mark.ray, pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")]


def test_a_large_picture_reaches_a_replica_and_a_follow_up_finds_it_there(tmp_path):
    model, asked = (
        write_seeing_model(tmp_path),
        said("user", [image_part(data_url(swatch().ljust(12 << 20)))]),
    )
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,  # pytest's are too long for a socket's path
        serving_replicas(
            model, tmp_path / "log", "--replicas", "2", env=os.environ | {"RAY_TMPDIR": folder}
        ) as ray,
        ray.client() as client,
    ):
        first, second, damaged = (
            client.post(CHAT, json={"messages": messages, "max_tokens": 1})
            for messages in (
                [asked],
                [asked, said("assistant", "Red."), said("user", "Why?")],
                [said("user", [image_part(data_url(swatch()[:-40]))])],
            )
        )
    assert first.headers["x-shohin-replica"] == second.headers["x-shohin-replica"]
    assert second.json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64
    assert damaged.json()["error"]["code"] == "invalid_image"
