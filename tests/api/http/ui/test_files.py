import re
from importlib.resources import files
from urllib.parse import urljoin

import pytest

LINKS = re.compile(r"""(?:src=|href=|^import .* from |^} from |import\(|new URL\()"([^"]+?\.\w+)\"""", re.M)


def test_the_page_and_all_it_loads_need_no_key(start):
    server = start(api_key="sesame")
    pending, types = {"/ui"}, {}
    while pending:
        response = server.http.get(path := pending.pop())
        assert response.status_code == 200, path
        policy = response.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        types[path] = response.headers["Content-Type"].split(";")[0]
        links = [] if "/vendor/" in path else LINKS.findall(response.text)
        assert not [link for link in links if link.startswith("/") or ":" in link]
        pending |= {urljoin(path, link) for link in links} - set(types)
    assert set(types.values()) == {"text/html", "text/css", "text/javascript", "image/svg+xml"}
    libraries = [path for path in types if re.fullmatch(r"/ui/vendor/\w+\.js", path)]
    assert len(libraries) == 4
    assert all(server.http.get(path.replace(".js", ".LICENSE.txt")).is_success for path in libraries)
    assert server.http.get("/ui/", follow_redirects=True).url.path == "/ui"
    assert server.http.get("/ui/__init__.py").status_code == 401


def test_only_the_pages_own_files_are_served(server):
    for path in "/ui/__init__.py", "/ui/%2e%2e/__init__.py", "/ui/missing.js":
        assert server.http.get(path).status_code == 404


@pytest.mark.parametrize("accept", ["*/*", "application/json", "text/html, image/gif, */*; q=.2"])
def test_the_root_gives_a_browser_the_page_and_a_program_the_status(server, accept):
    assert server.http.get("/", headers={"Accept": accept}).json() == {"status": "ok"}
    as_browser = {"Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"}
    assert server.http.get("/", headers=as_browser).text == server.http.get("/ui").text
    assert server.http.get("/health", headers=as_browser).json() == {"status": "ok"}


def test_the_chat_view_needs_no_server():
    for file in (files("shohin.api.http.ui") / "static/chat").iterdir():
        source = file.read_text(encoding="utf-8")
        assert "fetch(" not in source
        assert all(link.startswith(("./", "../vendor/", "../icon")) for link in LINKS.findall(source))
