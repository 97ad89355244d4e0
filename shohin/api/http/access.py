"""Who may call the server: the API key, and the origins of other sites' pages."""

import hashlib
import hmac

from quart import request

from shohin.api.http.errors import HttpError


def require_key(key: str) -> None:
    scheme, _, offered = request.headers.get("Authorization", "").partition(" ")
    # Comparing digests hides the key's length as well as its content.
    if not hmac.compare_digest(_digest(offered.strip()), _digest(key)) or scheme.lower() != "bearer":
        message = "send the server's API key as 'Authorization: Bearer KEY'"
        raise HttpError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def cors_headers(origins: tuple[str, ...]) -> dict[str, str]:
    if not origins:
        return {}
    origin = request.headers.get("Origin", "")
    headers = {"vary": "Origin"}
    if origin and {"*", origin.lower()} & {each.lower().rstrip("/") for each in origins}:
        headers["access-control-allow-origin"] = "*" if "*" in origins else origin
        headers["access-control-expose-headers"] = "X-Request-ID, Retry-After"
        if request.method == "OPTIONS":
            asked = request.headers.get("Access-Control-Request-Headers", "")
            headers["access-control-allow-headers"] = asked
            headers["access-control-allow-methods"] = "GET, POST"
            headers["access-control-max-age"] = "600"
    return headers


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
