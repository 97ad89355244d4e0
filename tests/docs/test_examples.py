"""Each page's examples, run in order. not_run.toml lists those that cannot be."""

import ast
import asyncio
import inspect
import re
import subprocess
import sys
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from openai import OpenAI

import shohin
from tests.docs.pages import PAGES, ROOT, examples_of
from tests.support.processes import serving
from tests.support.server import HELLO

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("new_user"),
    pytest.mark.skipif(sys.platform == "win32", reason="the examples are for a POSIX shell"),
]

DOCUMENTED_URL = "http://127.0.0.1:8080"
SCRIPTS = {"sse_client.py": f"Hello --url {DOCUMENTED_URL}"}  # the arguments of those that need some


class Reader:
    """Someone who types in a page's examples. A `shohin serve` runs until the next one."""

    def __init__(self, stack):
        self._stack = stack
        self._url = None
        self._names = {
            "shohin": shohin,
            "messages": HELLO,
        }  # with `client` and `engine`, all that a page may assume

    def follow(self, example):
        if example.language == "python":
            self._python(example)
        elif example.words[:2] == ["shohin", "serve"]:
            self._serve(*example.words)
        else:
            programs = re.compile(r"(^|\| )(shohin|curl|python examples/)")
            assert programs.search(example.code), f"{example}: if it cannot run here, say why in not_run.toml"
            self.shell(example.code)

    def shell(self, command):
        # An HTTP error fails the command, and `git diff` has something to show.
        script = 'curl() { command curl --fail-with-body "$@"; }; git() { echo +tree; }\n' + self._aimed(
            command
        )
        done = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", script],
            input="",
            capture_output=True,
            errors="replace",
            check=False,
        )
        assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    def _python(self, example):
        source = "\n" * (example.line - 1) + self._aimed(example.code)
        code = compile(source, example.page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if "client" in code.co_names:
            self._names["client"] = OpenAI(base_url=self._aimed(f"{DOCUMENTED_URL}/v1"), api_key="unused")

        async def with_engine():
            async with shohin.Engine() as self._names["engine"]:
                await eval(code, self._names)

        if code.co_flags & inspect.CO_COROUTINE:
            asyncio.run(with_engine())
        else:
            exec(code, self._names)

    def _serve(self, *command):
        self._stack.close()
        self._url = self._stack.enter_context(serving(*command))

    def _aimed(self, code):
        """The code with our own server in the place of the docs' one. It may name no other."""
        for url in re.findall(r"https?://[^\s\"']+", code):
            assert urlsplit(url).netloc == urlsplit(DOCUMENTED_URL).netloc, f"{url}: list it in not_run.toml"
        if DOCUMENTED_URL not in code:
            assert "curl " not in code, f"give curl a URL that begins with {DOCUMENTED_URL}"
            return code
        if self._url is None:
            self._serve("shohin", "serve")
        return code.replace(DOCUMENTED_URL, self._url)


@pytest.fixture
def reader():
    with ExitStack() as stack:
        yield Reader(stack)


def runnable(page):
    ours = (each for each in examples_of(page) if not each.file)
    return [each for each in ours if each.language in ("python", "sh") and not each.excuse]


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)], ids=lambda page: page.name)
def test_the_examples_of_a_page(reader, page):
    for example in runnable(page):
        reader.follow(example)


@pytest.mark.parametrize("script", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_a_script_runs_with_its_defaults(reader, script):
    assert reader.shell(f"python examples/{script} {SCRIPTS.get(script, '')}")
