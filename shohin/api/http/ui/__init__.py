"""The page at /ui: static files, which need no key and call the same routes as any other client."""

from collections.abc import Iterator
from functools import partial
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import PurePath

from quart import Quart, current_app, redirect
from quart.typing import ResponseReturnValue

from shohin.api.http.exchange import Message

# Not `mimetypes`, which on Windows takes from the registry types that a browser refuses for a module.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
    ".woff2": "font/woff2",
}

_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "font", "connect")),
    "img-src 'self' data:",  # the pictures that are attached or rendered
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors")),
    "require-trusted-types-for 'script'",
    "trusted-types dompurify",  # the browser parses a string as HTML only for the sanitiser
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def add_page(app: Quart) -> set[str]:
    """Add a route for each file, and give their paths."""
    views = {"/ui/": partial(_redirect, "../ui")}  # relative, like all the page's links, to suit a proxy
    for path, file in _walk("/ui", files(__name__) / "static"):
        if mimetype := _TYPES.get(PurePath(path).suffix):
            views[path.removesuffix("/index.html")] = partial(_serve, file.read_bytes(), mimetype)
    for path, view in views.items():
        app.add_url_rule(path, path, view)
    return set(views)


def lead_browser_to_page(scope: Message) -> Message:
    """A browser at / gets the page. Some programs accept HTML too, as Java's do, but only browsers XHTML."""
    if scope.get("path") == "/" and b"application/xhtml+xml" in dict(scope["headers"]).get(b"accept", b""):
        return {**scope, "path": "/ui"}
    return scope


def _walk(path: str, folder: Traversable) -> Iterator[tuple[str, Traversable]]:
    for each in folder.iterdir():
        inner = f"{path}/{each.name}"
        yield from _walk(inner, each) if each.is_dir() else [(inner, each)]


async def _serve(content: bytes, mimetype: str) -> ResponseReturnValue:
    return current_app.response_class(content, headers=_HEADERS, mimetype=mimetype)


async def _redirect(location: str) -> ResponseReturnValue:
    return redirect(location)
