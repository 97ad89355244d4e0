"""As much of the Hugging Face hub as a download needs, on a loopback port."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

_COMMIT = "c0ffee" + "0" * 34


@contextmanager
def mock_hub(repo, file):
    """The URL of a hub whose one repository holds one file. Afterwards, nothing answers there."""
    listing = {"id": repo, "sha": _COMMIT, "siblings": [{"rfilename": file.name}]}
    bodies = {f"/api/models/{repo}": json.dumps(listing).encode()}
    bodies |= {f"/{repo}/resolve/{revision}/{file.name}": file.read_bytes() for revision in ("main", _COMMIT)}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = bodies.get(urlsplit(self.path).path, b"")
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
            self.send_header("X-Repo-Commit", _COMMIT)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
