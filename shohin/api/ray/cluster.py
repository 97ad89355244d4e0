"""Getting hold of a Ray: a private one, or the user's cluster."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from shohin.api.ray.arguments import KEY_VARIABLE
from shohin.api.ray.logs import adopt_serve_log, tidy_logs
from shohin.api.ray.loopback import prepare_private_ray, private_ray
from shohin.errors import SettingsError

_WORKER_ENVIRONMENT = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",  # on one loop, a busy replica sends tokens in batches
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # a frozen one would keep its streams for a drain
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Serve's controller warns of its own use of Ray
}

# For this process: show the replicas' log lines as they are, and never upload the working folder.
_DRIVER_ENVIRONMENT = {
    "RAY_DEDUP_LOGS": "0",
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_CONNECT_SECONDS = 5


@contextmanager
def open_ray(address: str | None, cpus: int) -> Iterator[None]:
    """Join the cluster at `address`, or else start a private Ray that has `cpus`."""
    os.environ.pop(KEY_VARIABLE, None)  # Ray's processes would inherit it
    for name, value in (_DRIVER_ENVIRONMENT | _WORKER_ENVIRONMENT).items():
        os.environ.setdefault(name, value)
    if address is None:
        prepare_private_ray()
    elif address != "auto":
        check_address(address)
    import ray.serve

    tidy_logs()
    adopt_serve_log()
    options: dict[str, Any] = {"logging_level": logging.ERROR}
    with ExitStack() as stack:
        # Ray stores and logs the command line of each job, and ours may have the API key in it.
        stack.enter_context(mock.patch("ray._private.utils.get_entrypoint_name", return_value="shohin serve"))
        try:
            if address is None:
                stack.enter_context(private_ray(cpus, **options))
            else:
                stack.callback(ray.shutdown)
                ray.init(address, runtime_env={"env_vars": _WORKER_ENVIRONMENT}, **options)
        except Exception as error:  # a node that is slow to start raises the base class
            doing = f"join the Ray cluster at {address}" if address else "start Ray"
            raise SettingsError(f"cannot {doing}: {' '.join(str(error).split())}") from None
        yield


def check_address(address: str) -> None:
    """Ray itself tries a wrong address for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise SettingsError(f"--ray-address: {address!r} is neither the HOST:PORT of a head node nor auto")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise SettingsError(f"cannot join the Ray cluster at {address}: {reason}") from None
