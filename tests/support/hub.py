"""As much of the Hugging Face hub as a download needs, on a loopback port."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

_LISTING = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)(?:/revision/(?P<revision>.+))?")
_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")


class MockHub(ThreadingHTTPServer):
    """The folder `hub / "owner/repo"` is a repository's main branch, and each change to it a commit."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.tags = {}
        self.faults = {"listing": [], "HEAD": [], "GET": []}  # (status, headers) to answer with first
        self.requests = []
        self.sent = Counter()  # the bytes of each file
        self.honours_ranges = True
        self.waited = []  # the seconds that the client would have slept
        self._commits = {}

    def __truediv__(self, repo):
        return self.root / repo

    def commit(self, repo):
        folder = self / repo
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join(name.encode() + data for name, data in files.items())).hexdigest()
        self._commits[commit] = files
        return commit

    def go_down(self):
        self.shutdown()
        self.server_close()

    def answer(self, method, path):
        match = _LISTING.fullmatch(path) or _FILE.fullmatch(path)
        if match is None:
            return 404, {}, b""
        kind, repo = "listing" if match.re is _LISTING else method, match["repo"]
        self.requests.append((kind, path))
        if self.faults[kind]:
            return *self.faults[kind].pop(0), b""
        if not (self / repo).is_dir():
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        revision = unquote(match["revision"] or "main")
        commit = self.commit(repo) if revision == "main" else self.tags.get(revision, revision)
        if (files := self._commits.get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if kind == "listing":
            siblings = [{"rfilename": name} for name in files]
            return 200, {}, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode()
        if (body := files.get(unquote(match["name"]))) is None:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"ETag": f'"{hashlib.sha256(body).hexdigest()}"', "X-Repo-Commit": commit}, body


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, headers, body = self.server.answer(self.command, urlsplit(self.path).path)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and status == 200 and self.server.honours_ranges:
            start, size = int(wanted[1]), len(body)
            status, body = 206, body[start : int(wanted[2]) + 1]
            headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{size}"
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        self.server.sent[self.path.rpartition("/")[2]] += len(body)
        with suppress(ConnectionError):
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving_hub(root):
    with MockHub(root) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextmanager
def installed_hub(folder):
    """A hub that this process's client turns to. The cache, which starts empty, is `folder / "cache"`."""
    with serving_hub(folder / "hub") as hub, pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(folder / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            patch.setattr(f"huggingface_hub.constants.{name}", value)
        for name in "HOME", "USERPROFILE":  # where Ollama and LM Studio would have models
            patch.setenv(name, str(folder / "home"))
        patch.setenv("OLLAMA_MODELS", str(folder / "home/.ollama/models"))
        patch.setattr("shohin.models.hub.remote.sleep", hub.waited.append)
        yield hub
