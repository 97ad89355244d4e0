import shutil
import subprocess

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, from the prometheus package"),
]


def test_the_metrics_page_passes_promtool(server):
    server.chat(max_tokens=5, extra_body={"ignore_eos": True})
    page = server.http.get("/metrics").text
    checked = subprocess.run(
        ["promtool", "check", "metrics"], input=page, capture_output=True, text=True, check=False
    )
    assert "shohin_request_tokens_per_second" in page
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")
