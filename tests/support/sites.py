"""Exported sites, and a file host for them."""

import shutil
import threading
from collections import Counter
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from shohin.api.web.site import export_site
from shohin.kernels.backend import no_progress
from shohin.runtime.settings import EngineSettings
from tests.support.model_files import write_tiny_model

needs_node = pytest.mark.skipif(not shutil.which("npm"), reason="a build without npm cannot export")


def write_site_model(path, **options):
    """It needs only kernels that tests/kernels/wasm compiles too."""
    return write_tiny_model(path, format="Q1_0", head_size=64, **options)


def export(model, folder, **settings):
    export_site(EngineSettings(model=str(model), **settings), folder, no_progress, print)
    return folder


class _Files(SimpleHTTPRequestHandler):
    def do_GET(self):
        host, name = self.server, self.path.rpartition("/")[2]
        host.requests[name] += 1
        if name not in host.broken:
            return super().do_GET()
        self.send_response(200)
        self.send_header("Content-Length", "1000")
        self.end_headers()
        return self.wfile.write(b"cut short")

    def end_headers(self):
        for header in self.server.headers:
            self.send_header(*header.strip().split(": "))
        super().end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def hosting(site, *, reads_headers):
    """Below a folder, as on GitHub Pages. The files named in `broken` are cut off."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Files, directory=site.parent)) as host:
        host.socket.listen(64)
        host.url, host.requests, host.broken = (
            f"http://127.0.0.1:{host.server_port}/{site.name}/",
            Counter(),
            set(),
        )
        host.headers = (site / "_headers").read_text().splitlines()[1:] if reads_headers else []
        threading.Thread(target=host.serve_forever, args=[0.05]).start()
        try:
            yield host
        finally:
            host.shutdown()
