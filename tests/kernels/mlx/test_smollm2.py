"""A trained model. It runs few tokens, since MLX's CPU build takes a tenth of a second over each."""

import json
from contextlib import closing
from pathlib import Path

import anyio.from_thread
import httpx
import numpy as np
import pytest

from shohin.api.catalog.lineup import Lineup
from shohin.api.http.server import Server
from shohin.api.http.settings import ServerSettings
from shohin.kernels.batch import Draw, Limits, Sampler, Span
from shohin.models import load_model
from tests.support.backends import open_for_test
from tests.support.mlx_pack import LOGIT_STRIDE, PROMPT, write_smollm2_pack
from tests.support.server import CHAT, eventually

pytestmark = pytest.mark.mlx

GOLDEN = np.load(Path(__file__).parents[2] / "golden" / "mlx_lm_logits.npz")


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    return write_smollm2_pack(tmp_path_factory.mktemp("smollm2"))


def error_of(logits):
    exact = GOLDEN["float32"]
    return (np.linalg.norm(logits - exact, axis=1) / np.linalg.norm(exact, axis=1)).mean()


@pytest.mark.parametrize("name", ["mlx", "metal"])
def test_logits_agree_with_mlx_lm(pack, name):
    backend, network = open_for_test(name), load_model(pack).network
    tokens, logits = [], []
    with closing(backend.load(network, Limits(8, 1, 8, 32, network.kv_shape.page_bytes))) as executor:
        for start, end in (0, 4), (4, 5), (5, 6):
            tokens += executor.run([Span(PROMPT[start:end], start, [0], [Draw(Sampler())] * (end - start))])
            logits += [executor.logits(draw)[::LOGIT_STRIDE] for draw in range(end - start)]
    if backend.device.is_metal:  # it computes in bfloat16, as mlx-lm does by default
        assert error_of(logits) < 2 * error_of(GOLDEN["bfloat16"])
    else:
        assert error_of(logits) < 1e-3  # from keys and values in half precision
        assert tokens == GOLDEN["best"].tolist()


def test_it_chats_through_the_server_with_a_constraint_and_a_draft(pack):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    schema["additionalProperties"] = False
    request = {
        "messages": [
            {"role": "system", "content": "JSON."},
            {"role": "user", "content": "Capital of France?"},
        ],
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
        "temperature": 0,
        "max_tokens": 12,
    }
    settings = {"model": str(pack), "draft": str(pack), "draft_tokens": 2, "kv_memory": "16MiB"}
    with anyio.from_thread.start_blocking_portal() as portal:
        server = portal.call(Server, ServerSettings(port=0), Lineup.parse(settings | {"backend": "mlx"}))
        outcome = portal.start_task_soon(server.run)
        try:
            with httpx.Client(base_url=server.url, timeout=240, trust_env=False) as http:
                eventually(lambda: (outcome.done() and outcome.result()) or http.get("/health").is_success)
                answer = http.post(CHAT, json=request).raise_for_status().json()
        finally:
            portal.call(server.stop)
    assert json.loads(answer["choices"][0]["message"]["content"]) == {"city": "Paris"}
    assert answer["shohin_metrics"]["acceptance_rate"] > 50  # the draft is the model itself
