"""The listening socket."""

import contextlib
import socket

from shohin.errors import SettingsError

_BACKLOG = 2048
_UNSENT_BYTES = 64 << 10


def listen(host: str, port: int, stall_seconds: float) -> socket.socket:
    """Bind at once, so that a taken port is reported before a model is loaded."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise SettingsError(f"cannot listen on {host} port {port}: {reason}") from None
    # Connections inherit these. The last two, where the system has them, keep a stalled reader from
    # holding megabytes of the kernel's memory, and from holding its connection for ever.
    options = {
        "TCP_NODELAY": 1,
        "TCP_NOTSENT_LOWAT": _UNSENT_BYTES,
        "TCP_USER_TIMEOUT": int(stall_seconds * 1000),
    }
    for name, value in options.items():
        with contextlib.suppress(AttributeError, OSError):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    if not hasattr(socket, "TCP_NOTSENT_LOWAT"):  # on Windows, only the whole buffer can be bounded
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNSENT_BYTES)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
