"""An installed Shohin, as a new user meets it. `.ci/wheel` prepares $INSTALLED and runs this file."""

import errno
import os
import re
import socket
import subprocess
from pathlib import Path

import httpx
import pytest

from shohin.models import DEFAULT_MODEL
from tests.support.hub import serving_hub
from tests.support.image_packs import write_tiny_pack
from tests.support.model_files import write_tiny_model
from tests.support.processes import serving
from tests.support.server import CHAT, HELLO, PATIENCE

CHECKOUT = Path(__file__).parents[2]
INSTALLED = Path(os.environ["INSTALLED"])
(PACKAGE,) = INSTALLED.glob("lib/python*/site-packages/shohin")
SHOHIN = INSTALLED / "bin" / "shohin"


def as_user(home, **variables):
    """Popen's options for someone who has none of our settings or caches, and no compiler."""
    return {"cwd": home, "env": {"HOME": str(home), "PATH": str(SHOHIN.parent), **variables}}


def answer_from(url):
    request = {"messages": HELLO, "regex": "[a-z]{12}", "seed": 1}
    reply = httpx.post(url + CHAT, json=request, timeout=PATIENCE).raise_for_status()
    return reply.json()["choices"][0]["message"]["content"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def first_answer(home, tmp_path_factory):
    """From a plain `shohin serve`, which downloads the default model and compiles its kernels."""
    root = tmp_path_factory.mktemp("hub")
    (root / DEFAULT_MODEL).mkdir(parents=True)
    write_tiny_model(root / DEFAULT_MODEL / "tiny-Q2_0.gguf", format="Q2_0", tied=True)
    with (
        serving_hub(root) as hub,
        serving(SHOHIN, "serve", **as_user(home, HF_ENDPOINT=hub.url)) as url,
    ):
        return answer_from(url)


def test_the_install_folder_is_read_only_and_there_is_no_network():
    with pytest.raises(OSError, check=lambda error: error.errno == errno.EROFS):
        (PACKAGE / "scribble").touch()
    assert [name for _, name in socket.if_nameindex()] == ["lo"]


def test_every_file_of_the_package_is_installed():
    tracked = subprocess.check_output(["git", "ls-files"], cwd=CHECKOUT / "shohin", text=True).splitlines()
    assert {".typed", ".html", ".cu", ".metal"} <= {Path(name).suffix for name in tracked}
    assert [name for name in tracked if not (PACKAGE / name).is_file()] == []
    assert list(PACKAGE.parent.glob("shohin-*.dist-info/licenses/LICENSE"))


def test_the_first_start_needs_only_a_hub(first_answer, home):
    assert len(first_answer) == 12 and first_answer.isalpha()
    assert list(home.glob(".cache/shohin/cpu/*/*.o"))


@pytest.mark.parametrize(
    ("loop", "variables"),
    [("asyncio", {}), ("trio", {"HF_HUB_OFFLINE": "1"})],
    ids=["the hub is out of reach", "HF_HUB_OFFLINE"],
)
def test_later_starts_serve_the_model_and_the_page_offline(first_answer, home, loop, variables):
    with serving(SHOHIN, "serve", "--loop", loop, **as_user(home, **variables)) as url:
        assert answer_from(url) == first_answer
        static = PACKAGE / "api/http/ui/static"
        for file in set(static.rglob("*.*")) - set(static.rglob("*.d.ts")):
            path = f"/ui/{file.relative_to(static)}".removesuffix("/index.html")
            assert httpx.get(url + path).content == file.read_bytes()


def test_a_piped_question_is_answered(first_answer, home):
    command = [SHOHIN, "run", "--regex", "[a-z]{12}", "--seed", "1"]
    answer = subprocess.check_output(command, input="Hello", text=True, **as_user(home, HF_HUB_OFFLINE="1"))
    assert answer == first_answer + "\n"


def test_the_repl_draws_what_is_typed(home, tmp_path):
    write_tiny_pack(tmp_path, double_blocks=1, single_blocks=1, vae_widths=(32,) * 4)
    keyboard, terminal = os.openpty()
    os.write(keyboard, b":size 16\na fox\n:quit\n")
    command = [SHOHIN, "repl", "--model", tmp_path, "--backend", "reference", "--seed", "1"]
    subprocess.run(command, stdin=terminal, timeout=PATIENCE, check=True, **as_user(home))
    assert (home / "a-fox-1.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--model", "someone/uncached"], "could not be downloaded"),
        (["--threads", "0"], "--threads"),
        (["--backend", "cuda"], "cuda12"),
    ],
)
def test_what_is_wrong_is_named_in_one_line(first_answer, home, arguments, cause):
    command = [SHOHIN, "run", "--prompt", "Hello", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False, **as_user(home))
    (line,) = (
        each for each in done.stderr.splitlines() if not re.search("trying again in|^Waiting for", each)
    )
    assert done.returncode == 1 and cause in line


def test_a_site_is_exported_with_its_libraries_and_without_npm(home):
    model = write_tiny_model(home / "tiny.gguf", format="Q8_0", tied=True)
    subprocess.run([SHOHIN, "export", model, "--web", "site"], check=True, **as_user(home))
    script = """const model = await (await import("./site/shohin.js")).load();
        const deltas = model.chat([{ role: "user", content: "Hello" }], { max_tokens: 1 });
        console.log((await deltas.next()).value.end.completionTokens);"""
    assert subprocess.check_output(["node", "--input-type=module", "--eval", script], cwd=home) == b"1\n"
