"""Two replicas on a private Ray. The tests share it, and the last one stops it."""

import base64
import json
import os
import signal
import socket
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.image_packs import write_tiny_pack
from tests.support.replicas import KEY, addresses_used, family_of, serving_replicas, until
from tests.support.server import CHAT, COMPLETIONS, PATIENCE, RESPONSES, events_in

pytestmark = [pytest.mark.ray, pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")]

REPLICA = "x-shohin-replica"
LOST = "a replica has died or is not answering; requests go round it"


@pytest.fixture(scope="module")
def ray_folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # pytest's are too long for a socket's path
        yield Path(folder)


@pytest.fixture(scope="module")
def command(tiny_model, tmp_path_factory, ray_folder):
    log = tmp_path_factory.mktemp("replicas") / "log"
    flags = ["--replicas", "2", "--max-sequences", "2", "--max-queued-requests", "1"]
    flags += ["--max-body-bytes", "50000", "--image-model", write_tiny_pack(log.parent / "pack")]
    flags += ["--reader-timeout", "3", "--stream-buffer", "16"]
    path = [str(Path(__file__).with_name("saboteur")), *filter(None, [os.environ.get("PYTHONPATH")])]
    added = {"RAY_TMPDIR": str(ray_folder), "SABOTAGE": str(log.parent), "PYTHONPATH": os.pathsep.join(path)}
    with serving_replicas(tiny_model, log, *flags, env=os.environ | added) as started:
        yield started


@pytest.fixture(scope="module")
def shared_client(command):
    with command.client() as opened:
        yield opened


@pytest.fixture
def client(shared_client):
    until(lambda: not any(shared_client.metric("running_sequences").values()))
    return shared_client


def test_the_routes_and_refusals_are_the_usual_ones(client, command):
    assert client.get("/health").json() == {"status": "ok"}
    assert client.get("/v1/models/any/name").json()["id"] == "tiny"
    assert client.post("/tokenize", json={"prompt": "Hi"}).json()["tokens"] == list(b"Hi")
    assert client.get("/ui").is_success and COMPLETIONS in client.get("/openapi.json").json()["paths"]
    assert client.complete(max_tokens=-2).json()["error"]["param"] == "max_tokens"
    until(lambda: [line for line in command.lines("replied") if line.get("param") == "max_tokens"])
    assert client.metric("http_replies_total", route=COMPLETIONS, status="400") == {"gateway": 1}
    assert client.complete(headers={"Origin": "https://other.example"}).status_code == 403
    assert client.complete("x" * 50000).status_code == 413
    for path in ("/v1/models", "/metrics"):
        assert client.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401


def test_a_stream_has_the_text_of_a_whole_reply_on_either_replica(client):
    whole = client.complete(seed=1, max_tokens=20, ignore_eos=True)
    streamed = client.complete(seed=1, max_tokens=20, ignore_eos=True, stream=True)
    *chunks, done = events_in(streamed.text)
    assert whole.headers[REPLICA] != streamed.headers[REPLICA] and done == "[DONE]"
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == whole.json()["choices"][0]["text"]


def test_ollamas_lines_are_streamed(client):
    body = {"prompt": "Hello", "options": {"num_predict": 16000, "ignore_eos": True}}
    with client.stream("POST", "/api/generate", json=body) as reply:
        assert '"done":false' in next(reply.iter_lines()) and "content-length" not in reply.headers
    assert [model["name"] for model in client.get("/api/tags").json()["models"]] == ["tiny:latest"]


def test_a_replica_renders_pictures(client):
    reply = client.post("/v1/images/generations", json={"prompt": "A pine", "size": "256x256", "steps": 1})
    assert reply.is_success, reply.text
    assert base64.b64decode(reply.json()["data"][0]["b64_json"]).startswith(b"\x89PNG")


def test_ids_reach_the_replicas_log(client, command):
    request_id, trace_id = "ab" * 16, "cd" * 16
    reply = client.complete(
        headers={"X-Request-ID": request_id, "traceparent": f"00-{trace_id}-{'e' * 16}-01"}
    )
    [line] = until(lambda: [x for x in command.lines("request ended") if x["request_id"] == request_id])
    assert reply.headers["x-request-id"] == request_id
    assert (line["trace_id"], line["replica"]) == (trace_id, reply.headers[REPLICA])
    assert not any(name.startswith("_ray") for name in line)


def test_conversations_return_to_their_replica_and_its_cache(client):
    def ask(system, question):
        messages = [{"role": "system", "content": system * 400}, {"role": "user", "content": question}]
        return client.post(CHAT, json={"messages": messages, "max_tokens": 1})

    homes = {system: ask(system, "One?").headers[REPLICA] for system in "pq"}
    assert len(set(homes.values())) == 2
    for system in "qqpp":
        reply = ask(system, "Two?")
        assert reply.headers[REPLICA] == homes[system]
        assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 384


def test_a_stored_response_is_found_on_whichever_replica_made_it(client):
    fields = {"max_output_tokens": 1, "regex": "a"}
    firsts = [client.post(RESPONSES, json={"input": "Hi", **fields}) for _ in range(2)]
    assert len({first.headers[REPLICA] for first in firsts}) == 2
    for first in reversed(firsts):
        name, [item] = first.json()["id"], first.json()["output"]
        replies = [
            client.post(RESPONSES, json={"previous_response_id": name, "input": "More", **fields}),
            client.post(RESPONSES, json={"input": [{"type": "item_reference", "id": item["id"]}], **fields}),
            client.get(f"{RESPONSES}/{name}"),
            client.delete(f"{RESPONSES}/{name}"),
        ]
        assert {(each.status_code, each.headers[REPLICA]) for each in replies} == {
            (200, first.headers[REPLICA])
        }


def test_one_scrape_and_one_report_cover_every_replica(client, command):
    client.complete()
    names = {line["replica"] for line in command.lines("replica ready")}
    assert len(names) == 2 and set(client.metric("generated_tokens_total")) == names
    assert set(client.metric("request_duration_seconds_bucket", le="+Inf")) == names
    assert set(client.metric("build_info")) == {*names, "gateway"}
    stats = client.get("/admin/workload-stats").json()
    assert set(stats["replicas"]) == names
    assert stats["kv_cache"]["capacity_bytes"] == sum(client.metric("kv_cache_capacity_bytes").values())


def test_replicas_on_one_machine_share_half_of_its_memory(client):
    assert 0 < sum(client.metric("kv_cache_capacity_bytes").values()) <= psutil.virtual_memory().total / 2


def test_a_reader_that_never_reads_is_dropped_and_told_so(client):
    fields = {"prompt": "Hi", "stream": True, "ignore_eos": True, "max_tokens": 16000, "logprobs": 20, "n": 2}
    body = json.dumps(fields)
    head = f"POST {COMPLETIONS} HTTP/1.0\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", client.base_url.port))
        connection.sendall(f"{head}\r\nHost: localhost\r\n\r\n{body}".encode())
        until(lambda: sum(client.metric("requests_total", outcome="stalled").values()) == 1)
        assert not any(client.metric("kv_cache_used_bytes").values())
        with connection.makefile("rb") as reply:
            assert "dropped" in events_in(reply.read().decode())[-1]["error"]["message"]


def test_a_429_comes_only_when_every_replica_is_full_and_leaving_cancels(client):
    def cancelled():
        return sum(client.metric("requests_total", outcome="cancelled").values())

    before = cancelled()
    with ExitStack() as stack:
        streams = [stack.enter_context(client.long_stream(prompt="z" * 300)) for _ in range(6)]
        assert [stream.status_code for stream in streams] == [200] * 6
        refused = client.complete("z" * 300)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    until(lambda: cancelled() == before + 6)

    with pytest.raises(httpx.ReadTimeout):
        client.post(COMPLETIONS, json={"prompt": "z", "max_tokens": 16000, "ignore_eos": True}, timeout=2)
    until(lambda: cancelled() == before + 7)


def test_a_frozen_replica_is_routed_round_and_used_again_when_it_thaws(client, command):
    pids = {line["replica"]: line["pid"] for line in command.lines("replica ready")}
    victim = client.complete("g" * 300).headers[REPLICA]
    frozen = psutil.Process(pids[victim])
    frozen.suspend()
    try:
        [other] = {client.complete("g" * 300).headers[REPLICA] for _ in range(2)}
        assert set(client.metric("running_sequences")) == {other} == set(pids) - {victim}
    finally:
        frozen.resume()
    until(lambda: client.complete().headers[REPLICA] == victim)
    assert [line["replica"] for line in command.lines(LOST)].count(victim) == 1


def test_a_killed_replica_fails_its_own_streams_and_comes_back(client, command):
    pids = {line["replica"]: line["pid"] for line in command.lines("replica ready")}
    warned = len(command.lines(LOST))
    with ExitStack() as stack:
        doomed = stack.enter_context(client.long_stream(prompt="k" * 300))
        victim = doomed.headers[REPLICA]
        spared = stack.enter_context(client.long_stream(max_tokens=400))
        lost = stack.enter_context(client.long_stream(RESPONSES, input="Hello"))
        assert lost.headers[REPLICA] == victim != spared.headers[REPLICA]
        until(lambda: client.metric("running_sequences")[victim] == 2)
        psutil.Process(pids[victim]).kill()

        assert events_in(doomed.read().decode())[-1]["error"]["code"] == "replica_lost"
        events = events_in(lost.read().decode())
        assert (events[-1]["type"], events[-1]["code"]) == ("error", "replica_lost")
        assert [each["sequence_number"] for each in events] == list(range(len(events)))
        assert [client.complete("k" * 300).status_code for _ in range(3)] == [200] * 3
        assert client.get("/health").is_success
        *_, last, done = events_in(spared.read().decode())
        assert (last["choices"][0]["finish_reason"], done) == ("length", "[DONE]")

    [newcomer] = until(lambda: set(client.metric("running_sequences")) - set(pids), 2 * PATIENCE)
    assert newcomer in {client.complete().headers[REPLICA] for _ in range(2)}
    assert [line["replica"] for line in command.lines(LOST)[warned:]] == [victim]
    assert "because it has died" not in command.log.read_text()


def test_a_failed_engine_and_then_the_loss_of_every_replica_are_survived(client, command, tiny_model):
    """One test, so that the two restarts overlap."""
    pids = {line["replica"]: line["pid"] for line in command.lines("replica ready")}
    living = set(client.metric("running_sequences"))
    hidden = tiny_model.rename(tiny_model.with_suffix(".hidden"))  # so that no replica comes back yet
    try:
        with client.long_stream(prompt="f" * 300) as doomed:
            victim = doomed.headers[REPLICA]
            command.log.with_name(str(pids[victim])).touch()
            assert "the device is gone" in events_in(doomed.read().decode())[-1]["error"]["message"]
        until(lambda: client.complete("f" * 300).is_success)
        assert [client.complete().status_code for _ in range(3)] == [200] * 3
        until(lambda: not psutil.pid_exists(pids[victim]))
        assert [line["replica"] for line in command.lines("engine failed")] == [victim]

        [last] = living - {victim}
        psutil.Process(pids[last]).kill()
        assert [client.complete().status_code for _ in range(4)] == [503] * 4
        until(lambda: client.get("/health").status_code == 503)
        assert client.get("/health/live").is_success and client.get("/metrics").status_code == 503
        assert tiny_model.name in until(lambda: command.lines("replica could not start"))[0]["error"]
    finally:
        hidden.rename(tiny_model)
    until(lambda: client.complete().is_success, 2 * PATIENCE)
    until(lambda: len(client.metric("running_sequences")) == 2, 2 * PATIENCE)


def test_ray_keeps_to_loopback_and_never_sees_the_key(client, command, ray_folder):
    assert addresses_used(command.process) <= {"127.0.0.1", "::1"}
    files = [path for path in ray_folder.rglob("*") if path.is_file()]
    assert any(path.name == "raylet.out" for path in files)
    assert not any(path.name == "dashboard.log" for path in files)
    assert [path for path in [*files, command.log] if KEY.encode() in path.read_bytes()] == []


def test_sigterm_drains_and_leaves_nothing_behind(client, command, ray_folder):
    family = family_of(command.process)
    with client.long_stream(max_tokens=200) as stream:
        command.process.send_signal(signal.SIGTERM)
        assert events_in(stream.read().decode())[-1] == "[DONE]"
    assert command.process.wait(PATIENCE) == 0
    until(lambda: not any(map(is_alive, family)))
    assert not list(ray_folder.glob("shohin-*"))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
