"""/v1/embeddings and /v1/rerank, beside a chat model."""

import logging

import numpy as np
import pytest
from openai.types import CreateEmbeddingResponse

from tests.api.http.test_requests import refusal
from tests.support.encoders import QUERY, TEXTS, expected, write_encoder
from tests.support.server import eventually, live_server

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"


@pytest.fixture(scope="module")
def server(served_model, loop, tmp_path_factory):
    extra = [
        str(write_encoder(name, tmp_path_factory.mktemp("encoder"))) for name in ("bert", "bert-reranker")
    ]
    with live_server(served_model, loop, extra_model=extra) as live:
        yield live


def test_the_sdk_gets_the_same_vectors_in_base64_as_in_floats(server):
    packed = server.client.embeddings.create(model="bert", input=TEXTS[:4])
    plain = CreateEmbeddingResponse.model_validate(
        server.http.post(EMBEDDINGS, json={"input": TEXTS[:4]}).json()
    )
    assert packed.model_dump() == plain.model_dump()
    assert ([each.index for each in plain.data], plain.model) == ([0, 1, 2, 3], "bert")
    np.testing.assert_allclose([each.embedding for each in plain.data], expected()["bert"][:4], atol=2e-5)


@pytest.mark.parametrize("given", ["", [""], [2, 3], [[2, 3]]], ids=str)
def test_each_form_of_one_input_gives_one_vector(server, given):
    reply, wanted = (
        server.client.embeddings.create(model="bert", input=given, dimensions=8),
        expected()["bert"][1][:8],
    )
    np.testing.assert_allclose(
        [each.embedding for each in reply.data], [wanted / np.linalg.norm(wanted)], atol=1e-4
    )
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (2, 2)


def test_a_long_input_is_refused_unless_it_may_be_cut(server):
    error = refusal(server.http.post(EMBEDDINGS, json={"input": TEXTS}))
    assert (error["param"], error["code"], error["message"][:8]) == (
        "input",
        "context_length_exceeded",
        "input[4]",
    )
    reply = server.http.post(EMBEDDINGS, json={"input": TEXTS[4], "truncate": True}).json()
    assert reply["usage"]["prompt_tokens"] == 100


@pytest.mark.parametrize(
    ("path", "model", "fields"),
    [
        (EMBEDDINGS, "bert", {"input": TEXTS[:2]}),
        ("/api/embed", "bert", {"input": TEXTS[:2]}),
        (RERANK, "bert-reranker", {"query": QUERY, "documents": TEXTS[:2]}),
    ],
)
def test_metrics_and_log_lines_name_the_encoder(server, caplog, path, model, fields):
    def counts():
        requests = server.metric("encoder_requests_total", model=model, outcome="completed")
        work = [server.metric(f"encoder_{name}_total", model=model) for name in ("inputs", "tokens")]
        return np.array([requests, *work])

    caplog.set_level(logging.INFO, "shohin")
    server.http.post(path, json=fields | {"model": model}).raise_for_status()  # which loads it
    before = counts()
    reply = server.http.post(path, json=fields | {"model": model})
    tokens = reply.json().get("prompt_eval_count") or reply.json()["usage"]["prompt_tokens"]
    assert (counts() - before).tolist() == [1, 2, tokens]
    lines = eventually(lambda: [each for each in caplog.records if getattr(each, "path", "") == path])
    assert {(each.message, each.model) for each in lines} == {("replied", model)}


def test_documents_come_back_best_first(server):
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    fields = {"query": QUERY, "documents": documents, "top_n": 4, "truncate": True}
    best = sorted(enumerate(expected()["bert-reranker"]), key=lambda pair: -pair[1])[:4]
    wanted = [{"index": index, "relevance_score": pytest.approx(score, abs=2e-5)} for index, score in best]
    reply = server.http.post(RERANK, json=fields).json()
    assert (reply["results"], reply["model"]) == (wanted, "bert-reranker")
    results = server.http.post(RERANK, json=fields | {"return_documents": True}).json()["results"]
    assert [each["document"]["text"] for each in results] == [TEXTS[index] for index, _ in best]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (EMBEDDINGS, {}, "input"),
        (EMBEDDINGS, {"input": []}, "input"),
        (EMBEDDINGS, {"input": ["a"] * 2049}, "input"),
        (EMBEDDINGS, {"input": ["a", 5]}, "input"),
        (EMBEDDINGS, {"input": [5, "a"]}, "input"),
        (EMBEDDINGS, {"input": [[100257]]}, "input"),
        (EMBEDDINGS, {"input": "a", "dimensions": 65}, "dimensions"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        (EMBEDDINGS, {"input": "a", "model": "bert-reranker"}, "model"),
        (EMBEDDINGS, {"input": "a", "model": "tiny"}, "model"),
        (RERANK, {"query": "a", "documents": TEXTS}, "documents"),
        (RERANK, {"query": "a", "documents": ["b"], "top_n": 0}, "top_n"),
    ],
)
def test_a_bad_request_names_its_field(server, path, fields, param):
    assert refusal(server.http.post(path, json=fields))["param"] == param
