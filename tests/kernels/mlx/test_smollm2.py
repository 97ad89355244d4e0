"""A trained model. It runs few tokens, since MLX's CPU build takes a tenth of a second over each."""

import json
from contextlib import closing
from pathlib import Path

import anyio.from_thread
import httpx
import numpy as np
import pytest

from shohin import Engine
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


@pytest.mark.parametrize("name", ["mlx", "metal"])
def test_logits_agree_with_mlx_lm(pack, name):
    backend, network = open_for_test(name), load_model(pack).network
    tokens, logits = [], []
    with closing(backend.load(network, Limits(8, 1, 8, 32, network.kv_shape.page_bytes))) as executor:
        for start, end in (0, 4), (4, 5), (5, 6):
            tokens += executor.run([Span(PROMPT[start:end], start, [0], [Draw(Sampler())] * (end - start))])
            logits += [executor.logits(draw)[::LOGIT_STRIDE] for draw in range(end - start)]
    errors = np.linalg.norm(logits - GOLDEN["logits"], axis=1) / np.linalg.norm(GOLDEN["logits"], axis=1)
    print(errors)
    assert errors.max() < (0.1 if backend.device.is_metal else 2e-3)  # bfloat16, or just half-precision KV
    assert tokens[4] == GOLDEN["best"][4] == PROMPT[5]


def test_it_chats_through_the_server_with_a_constraint_and_a_draft(pack):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    request = {
        "messages": [
            {"role": "system", "content": "JSON."},
            {"role": "user", "content": "Capital of France?"},
        ],
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
        "temperature": 0,
        "max_tokens": 12,
    }
    engine = Engine(pack, backend="mlx", draft=pack, draft_tokens=2, kv_memory="16MiB")
    with anyio.from_thread.start_blocking_portal() as portal:
        server = portal.call(Server, ServerSettings(port=0), {}, engine.settings.reader_timeout)
        outcome = portal.start_task_soon(server.run, engine)
        try:
            eventually(lambda: engine.healthy or (outcome.done() and outcome.result()))
            with httpx.Client(base_url=server.url, timeout=240, trust_env=False) as http:
                eventually(lambda: http.get("/health").is_success)
                answer = http.post(CHAT, json=request).raise_for_status().json()
        finally:
            portal.call(server.stop)
    print(answer)
    assert json.loads(answer["choices"][0]["message"]["content"])["city"] == "Paris"
    assert answer["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 0
