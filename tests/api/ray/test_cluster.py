"""A cluster that was there first, on which the Serve config in deploy/ has been applied."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from shohin.api.ray.loopback import PRIVATE_ENVIRONMENT
from tests.support.replicas import (
    KEY,
    STARTUP_PATIENCE,
    Client,
    addresses_used,
    owned,
    serving_replicas,
    until,
)
from tests.support.server import PATIENCE, events_in

pytestmark = [pytest.mark.ray, pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")]

ROOT = Path(__file__).parents[3]
ENVIRONMENT = os.environ | PRIVATE_ENVIRONMENT | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}


class Cluster:
    def __init__(self, process, port):
        self.process = process
        self.url = f"http://127.0.0.1:{port}"

    def state(self):
        print(file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def deployments(self):
        """The application's deployments, once they run."""
        application = self.state()["applications"]["shohin"]
        reports = [each["message"] for each in (application, *application["deployments"].values())]
        assert application["status"] != "DEPLOY_FAILED", "\n".join(reports)
        return application["status"] == "RUNNING" and application["deployments"]


@pytest.fixture(scope="module")
def cluster(tiny_model):
    """The config is changed only to fit: a tiny model, one small replica, and a port on loopback."""
    import yaml

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = yaml.safe_load((ROOT / "deploy" / "serve.yaml").read_text())
    config["http_options"] |= {"host": "127.0.0.1", "port": port}
    [application] = config["applications"]
    application["args"] |= {"model": str(tiny_model), "backend": "reference", "kv_memory": "32MiB"}
    application["deployments"][0]["num_replicas"] = 1
    application["deployments"][0]["ray_actor_options"]["num_cpus"] = 1

    command = (sys.executable, "-m", "tests.api.ray.cluster_with_config")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with owned(*command, cwd=ROOT, env=ENVIRONMENT | {"SHOHIN_API_KEY": KEY}, **pipes) as process:
        print(json.dumps(config), file=process.stdin, flush=True)
        yield Cluster(process, port)
        process.stdin.close()
        process.wait(PATIENCE)


def test_the_config_fits_rays_schema_as_it_is():
    script = "import sys, yaml, ray.serve.schema as s; s.ServeDeploySchema(**yaml.safe_load(sys.stdin))"
    with (ROOT / "deploy" / "serve.yaml").open() as config:
        assert subprocess.run([sys.executable, "-c", script], stdin=config, env=ENVIRONMENT).returncode == 0


def test_the_command_joins_and_leaves_the_cluster_as_it_was(cluster, tiny_model, tmp_path):
    flags = ("--replicas", "1", "--ray-address", cluster.state()["address"], "--kv-memory", "32MiB")
    with (
        serving_replicas(tiny_model, tmp_path / "log", *flags, env=ENVIRONMENT) as command,
        serving_replicas(tmp_path / "no.gguf", tmp_path / "failure", *flags, env=ENVIRONMENT) as failing,
    ):
        with command.client() as client:
            assert client.complete().is_success
        command.process.send_signal(signal.SIGINT)
        assert command.process.wait(PATIENCE) == 0
        assert failing.process.wait(PATIENCE) == 1
    complaint = failing.log.read_text().splitlines()[-1]
    assert complaint.startswith("shohin: error: a replica could not start: ") and "no.gguf" in complaint
    assert set(cluster.state()["applications"]) == {"shohin"}


def test_the_config_serves_through_rays_proxy(cluster):
    options = until(cluster.deployments, STARTUP_PATIENCE)["Replica"]["deployment_config"]
    assert options["request_router_config"]["request_router_class"].endswith("PrefixRouter")
    with Client(cluster.url) as client:
        until(lambda: client.get("/health").is_success)
        assert client.get("/v1/models", headers={"Authorization": "Bearer wrong"}).status_code == 401
        for origin, status in ((cluster.url, 200), ("https://other.example", 403)):
            assert client.complete(headers={"Origin": origin}).status_code == status
        reply = client.complete(stream=True, headers={"X-Request-ID": "ab" * 16})
        assert events_in(reply.text)[-1] == "[DONE]" and reply.headers["x-request-id"] == "ab" * 16
        with client.long_stream() as stream:
            replica = stream.headers["x-shohin-replica"]
        until(lambda: client.metric("requests_total", outcome="cancelled") == {replica: 1})
    assert addresses_used(cluster.process) <= {"127.0.0.1", "::1"}
