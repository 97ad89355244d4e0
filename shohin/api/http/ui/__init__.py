"""The page at /ui: static files, which need no key and call the same routes as any other client."""

from functools import partial
from importlib.resources import files
from pathlib import PurePath

from quart import Quart, current_app, redirect
from quart.typing import ResponseReturnValue

# Not `mimetypes`, which on Windows takes from the registry types that a browser refuses for a module.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # the browser refuses to parse any string as HTML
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
    for file in (files(__name__) / "static").iterdir():
        if mimetype := _TYPES.get(PurePath(file.name).suffix):
            path = "/ui" if file.name == "index.html" else f"/ui/{file.name}"
            views[path] = partial(_serve, file.read_bytes(), mimetype)
    for path, view in views.items():
        app.add_url_rule(path, path, view)
    return set(views)


async def _serve(content: bytes, mimetype: str) -> ResponseReturnValue:
    return current_app.response_class(content, headers=_HEADERS, mimetype=mimetype)


async def _redirect(location: str) -> ResponseReturnValue:
    return redirect(location)
