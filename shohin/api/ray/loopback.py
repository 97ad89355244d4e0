"""Keeping a Ray of our own to this machine. Where Ray has no setting for that, its code is patched."""

import ipaddress
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

# Ray reads these as it is imported, and its processes inherit them.
PRIVATE_ENVIRONMENT = {
    # Despite its name, on every system: take loopback as the node's address and listen there alone,
    # rather than find an address by aiming a socket at a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # or any user of the machine could run code through it
    # Each of these would have replicas listen on every interface.
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "0",
}

_OBJECT_STORE_BYTES = 512 << 20  # it holds only large bodies, on their way to a replica


def prepare_private_ray() -> None:
    """Call this before anything imports Ray."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray has been imported already, and would ignore the settings that confine it")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    os.environ.update(PRIVATE_ENVIRONMENT)


@contextmanager
def private_ray(cpus: int, **options: Any) -> Iterator[str]:
    """Start Ray and give its address. Ray's processes end with the thread that calls this."""
    if not PRIVATE_ENVIRONMENT.items() <= os.environ.items():
        raise RuntimeError("prepare_private_ray has not been called")
    import ray

    # Ray puts sockets in the folder, and macOS's own place for it leaves no room in a socket's path.
    parent = os.environ.get("RAY_TMPDIR") or ("/tmp" if sys.platform == "darwin" else None)
    with tempfile.TemporaryDirectory(prefix="shohin-", dir=parent, ignore_cleanup_errors=True) as folder:
        try:
            os.environ["RAY_TMPDIR"] = folder
            # With the dashboard and usage statistics both off, Ray still starts the dashboard's process,
            # which asks three clouds' metadata services where it is. Serve has no need of it.
            with mock.patch("ray._private.node.Node.start_api_server"):
                context = ray.init(
                    address="local",
                    num_cpus=cpus,
                    resources={"TPU": 0},  # looking at a TPU asks Google's metadata service
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    **options,
                )
            yield context.address_info["gcs_address"]
        finally:
            ray.shutdown()


def confine_replica() -> None:
    """On a loopback node, keep there the gRPC port that Serve opens once a replica has been constructed."""
    import ray
    from ray._common.network_utils import build_address
    from ray._common.tls_utils import add_port_to_grpc_server

    node = ray.util.get_node_ip_address()
    if ipaddress.ip_address(node).is_loopback:
        mock.patch(
            "ray.serve._private.replica.add_port_to_grpc_server",
            lambda server, _everywhere: add_port_to_grpc_server(server, build_address(node, 0)),
        ).start()
