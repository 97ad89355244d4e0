"""Who may call the server: programs that have its key, and the pages of origins that it trusts."""

import hashlib
import hmac
import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from quart import request

from shohin.api.http.errors import HttpError
from shohin.api.http.exchange import current_exchange
from shohin.api.http.settings import ServerSettings

_WEB_ORIGINS = ("http:", "https:", "null")  # a desktop app has a scheme of its own, which no page can claim
_REPORTS = ("/metrics", "/admin/")


class Guard:
    """`public` are the paths that need no key."""

    def __init__(self, settings: ServerSettings, public: Collection[str], *, on_loopback: bool) -> None:
        self._key = settings.api_key
        self._public = public
        self._origins = {origin.lower().rstrip("/") for origin in settings.cors_origins}
        self._hosts = {_host_of(origin) for origin in self._origins} - {""}
        # Any site can point a name of its own at this machine, and only a key would then keep it out.
        self._is_private = on_loopback and not self._key

    async def check(self) -> None:
        origin = request.headers.get("Origin", "").lower()
        if self._origins:
            current_exchange.get().headers["vary"] = "Origin"
        if origin and {"*", origin} & self._origins:
            self._allow_reading()
        elif origin.startswith(_WEB_ORIGINS) and not self._is_own(origin):
            message = (
                f"pages from {origin[:100]!r} may not use this server; --cors-origins lists those that may"
            )
            raise HttpError(403, message, code="origin_not_allowed")
        if self._is_private and request.path.startswith(_REPORTS):
            self._check_host()
        # A browser sends no key with a preflight, and Quart answers that without calling a view.
        if self._key and request.path not in self._public and request.method != "OPTIONS":
            _require_key(self._key)

    def _is_own(self, origin: str) -> bool:
        if self._is_private:
            return is_loopback(_host_of(origin))
        # A proxy may have changed the Host, but the browser's own verdict passes through.
        is_same = request.headers.get("Sec-Fetch-Site") == "same-origin"
        return is_same or origin.partition("://")[2] == request.headers.get("Host", "?").lower()

    def _check_host(self) -> None:
        """A page sends no Origin when it reads from its own name."""
        given = request.headers.get("Host") or "localhost"
        host = _host_of(f"//{given}")
        if not (is_loopback(host) or host in self._hosts or "*" in self._origins):
            message = (
                f"the host {given[:100]!r} is not this machine's; list it in --cors-origins, or set a key"
            )
            raise HttpError(403, message, code="host_not_allowed")

    def _allow_reading(self) -> None:
        headers = current_exchange.get().headers
        headers["access-control-allow-origin"] = "*" if "*" in self._origins else request.headers["Origin"]
        headers["access-control-expose-headers"] = "X-Request-ID, X-Shohin-Ignored, Retry-After"
        if request.method == "OPTIONS":
            asked = request.headers.get("Access-Control-Request-Headers", "")
            headers["access-control-allow-headers"] = asked
            headers["access-control-allow-methods"] = "GET, POST, DELETE"
            headers["access-control-max-age"] = "600"


def is_loopback(host: str) -> bool:
    """Whether a name or address can only mean this machine. Nothing is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return f".{host}".endswith(".localhost")


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _require_key(key: str) -> None:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    offers = token if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", "")
    # Comparing digests hides the key's length as well as its content.
    if not any(hmac.compare_digest(_digest(offer.strip()), _digest(key)) for offer in offers):
        message = "send the server's API key as 'Authorization: Bearer KEY' or 'X-Api-Key: KEY'"
        raise HttpError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
