"""What is decided before Ray is imported."""

import socket
import sys

import anyio
import pytest

from shohin.api.catalog.lineup import Lineup
from shohin.api.http.settings import ServerSettings
from shohin.api.ray import placement, server
from shohin.api.ray.arguments import parse_arguments
from shohin.api.ray.cluster import check_address
from shohin.api.ray.settings import ReplicaSettings
from shohin.errors import SettingsError
from shohin.runtime.settings import EngineSettings


@pytest.mark.parametrize(
    ("scale", "loop", "complaint"),
    [
        ({"ray_address": "auto"}, "asyncio", "--ray-address needs --replicas"),
        ({"replicas": 2}, "trio", "--loop asyncio"),
        ({"replicas": 2}, "asyncio", r'pip install "ray\[serve\]"'),
    ],
)
def test_what_cannot_work_is_refused_at_once(monkeypatch, scale, loop, complaint):
    async def start():
        server.GatewayServer(ReplicaSettings(**scale), Lineup.parse({}), ServerSettings(port=0, loop=loop))

    monkeypatch.setitem(sys.modules, "ray", None)  # as if it were not installed
    with pytest.raises(SettingsError, match=complaint):
        anyio.run(start)


@pytest.mark.parametrize("address", ["ray://127.0.0.1:10001", "local", ":6379", "127.0.0.1:99999"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(SettingsError, match="HOST:PORT"):
        check_address(address)


def test_an_address_where_nothing_listens_is_refused():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(SettingsError, match="cannot join the Ray cluster"):
            check_address(f"127.0.0.1:{unused.getsockname()[1]}")


@pytest.mark.parametrize(
    ("settings", "replicas", "nodes", "cpus", "gpus"),
    [
        ({}, 2, [{"CPU": 9.0}], 4, 0),
        ({}, 3, [{}, {"CPU": 8.0}, {"CPU": 8.0}], 4, 0),
        ({}, 5, [{"CPU": 2.0}], 1, 0),
        ({"threads": 3}, 2, [{"CPU": 16.0}], 3, 0),
        ({}, 2, [{"CPU": 64.0}, {"CPU": 8.0, "GPU": 2.0}], 4, 1),
        ({}, 4, [{"CPU": 8.0, "GPU": 2.0}], 2, 0),
        ({"backend": "cpu"}, 2, [{"CPU": 8.0, "GPU": 2.0}], 4, 0),
        ({"backend": "cuda"}, 1, [{"CPU": 8.0}], 1, 1),
    ],
)
def test_replicas_share_out_the_nodes(monkeypatch, settings, replicas, nodes, cpus, gpus):
    monkeypatch.setattr(placement, "find_spec", lambda _: object())  # CuPy is installed
    reserved = placement.reservation(EngineSettings(**settings), replicas, nodes)
    assert reserved == {"num_cpus": cpus, "num_gpus": gpus}


@pytest.mark.parametrize(
    ("replicas", "node_cpus", "own_cpus", "share"),
    [(1, 8, 1, None), (6, 8, 8, None), (2, 8, 1, 300), (6, 8, 4, 300), (3, 2, 0.5, 200), (3, 2, 0, 200)],
)
def test_replicas_that_may_share_a_node_share_half_of_its_memory(replicas, node_cpus, own_cpus, share):
    assert placement.kv_share(1200, replicas, node_cpus, own_cpus) == share


def test_a_configs_args_are_sorted_into_settings():
    parsed = parse_arguments({"Max-Tokens": 9, "keep_alive": 1, "temperature": 0.5, "require_api_key": True})
    assert (parsed.lineup.engine.max_tokens, parsed.server.keep_alive, parsed.require_api_key) == (9, 1, True)
    [offer] = parsed.lineup.offers
    assert (offer.defaults["temperature"], offer.defaults["max_tokens"]) == (0.5, None)


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ({"api_key": "sesame"}, "SHOHIN_API_KEY"),
        ({"extra_model": ["b.gguf"]}, "replicas serve one model"),
        ({"port": 80}, "http_options"),
        ({"treads": 2}, "did you mean 'threads'"),
        ({"regex": "a"}, "unknown setting 'regex'"),
        ({"temperature": -1}, "temperature"),
        ({"log_format": "xml"}, "log_format"),
    ],
)
def test_bad_args_are_named(args, complaint):
    with pytest.raises(SettingsError, match=complaint) as refusal:
        parse_arguments(args)
    assert "sesame" not in str(refusal.value)
