"""The agents of docs/guides/agents.md, set up as it says, each in a network that has only loopback."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from shohin.kernels.kv import PAGE_TOKENS
from tests.clients.scripted import ANSWER, FAREWELL, NOTE
from tests.docs.pages import ROOT, examples_of
from tests.support.model_files import write_tiny_model
from tests.support.server import PATIENCE, eventually
from tests.support.tools import HERMES_TEMPLATE, SMALL

NODE_MODULES = Path(sys.prefix, "npm", "node_modules")
EXAMPLES = list(examples_of(ROOT / "docs/guides/agents.md"))
# A real template explains tools at about this length, which counts in the share of a prompt that is reused.
TEMPLATE = """{% if tools %}\
You can use the tools that are listed below, one to a line, each with the JSON Schema of its arguments.
To use one, write a JSON object with the keys "name" and "arguments", and put it between tool_call tags.
Its result will come back to you in the next message. Use a tool only when the question calls for it,
and otherwise answer in your own words.
{% endif %}"""
TEMPLATE += HERMES_TEMPLATE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="needs a network namespace"),
]
from_npm = pytest.mark.skipif(not NODE_MODULES.exists(), reason="run `make .venv/.npm`")
from_extra = pytest.mark.skipif(not find_spec("agents"), reason="run `make .venv/.extras`")


class Machine:
    """A new user's home, with a project in it and a server at the usual port."""

    def __init__(self, home, server, log):
        self._server, self._log, self._project = server, log, home / "project"
        path = os.pathsep.join(
            [str(NODE_MODULES / ".bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
        )
        self._variables = {"HOME": str(home), "PATH": path}
        subprocess.run(["git", "init", "--quiet", self._project], check=True)
        (self._project / "note.txt").write_text(NOTE + "\n")
        (home / "node_modules").symlink_to(NODE_MODULES)
        for example in EXAMPLES:
            if example.file:
                file = self._project / example.file.replace("~", str(home))
                file.parent.mkdir(exist_ok=True)
                file.write_text(example.code)

    def run(self, script):
        join = ["nsenter", f"--target={self._server.pid}", "--user", "--net", "--preserve-credentials"]
        done = subprocess.run(
            [*join, "bash", "-ec", script],
            cwd=self._project,
            env=self._variables,
            input="",
            capture_output=True,
            text=True,
            timeout=3 * PATIENCE,
            check=False,
        )
        print(done.stderr, self._log.read_text())
        assert done.returncode == 0
        return done.stdout

    def logged(self, event):
        lines = map(json.loads, self._log.read_text().split("\n")[:-1])
        return [line for line in lines if line["event"] == event]


@pytest.fixture
def machine(tmp_path):
    model = write_tiny_model(tmp_path / "m.gguf", template=TEMPLATE, context_length=1 << 17, **SMALL)
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    serve = [sys.executable, "-m", "tests.clients.scripted", "serve", "-m", model, "--log-format", "json"]
    log = tmp_path / "log"
    with log.open("w") as stderr, subprocess.Popen([*isolated, *serve], cwd=ROOT, stderr=stderr) as server:
        try:
            eventually(lambda: '"ready"' in log.read_text() or server.poll() is not None)
            assert server.poll() is None, log.read_text()
            yield Machine(tmp_path / "home", server, log)
        finally:
            server.kill()


@pytest.mark.parametrize(
    "client",
    [
        pytest.param("codex", marks=from_npm),
        pytest.param("opencode", marks=from_npm),
        pytest.param("notes.mjs responses", marks=from_npm),
        pytest.param("notes.mjs chat", marks=from_npm),
        pytest.param("notes.mjs messages", marks=from_npm),
        "notes_anthropic.py",
        pytest.param("notes_agents.py", marks=from_extra),
    ],
)
def test_a_tool_round_trip_and_a_second_turn_from_the_cache(machine, client):
    commands = [each.code for each in EXAMPLES if each.language == "sh" and client in each.code.lower()]
    assert machine.run("\n".join(commands)).split() == f"{ANSWER} {FAREWELL}".split()
    refusals = [line["status"] for line in machine.logged("replied") if line["status"] != 200]
    assert refusals == ([400, 400] if client == "notes_anthropic.py" else [])  # each runner asks for a thread
    *_, before, last = machine.logged("request ended")
    print(f"{client} reused {last['cached_tokens']} of {last['prompt_tokens']} tokens")
    assert last["cached_tokens"] >= max(0.9 * last["prompt_tokens"], before["prompt_tokens"] - PAGE_TOKENS)
