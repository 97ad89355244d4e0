"""What can be checked without running anything: links, paths, flags and syntax."""

import ast
import json
import re
import shutil
import subprocess
import tomllib
from itertools import takewhile
from urllib.parse import urlsplit

import pytest
import typer

from shohin.api.cli.commands import app
from shohin.api.cli.config import read_config
from tests.docs.pages import NOT_RUN, PAGES, ROOT, examples_of, spans_of, tokens_of

EXAMPLES = [example for page in PAGES for example in examples_of(page)]
COMMANDS = typer.main.get_command(app).commands
PROJECT_PATH = re.compile(r"(?<![\w/.-])(?:shohin|tests|benchmarks|examples|deploy|docs|\.ci)/[\w./-]*\w")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors_of(page):
    """As GitHub makes them."""
    tokens = tokens_of(page)
    titles = [tokens[n + 1].content for n, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def links_of(page):
    """The file and the anchor of each link within the project."""
    targets = (span.attrs.get("href") or span.attrs.get("src") for span in spans_of(page))
    for link in map(urlsplit, filter(None, targets)):
        if not link.scheme:
            yield (page.parent / link.path).resolve() if link.path else page, link.fragment


def code_of(page):
    return [span.content for span in spans_of(page) if span.type == "code_inline"] + [
        example.code for example in examples_of(page) if not example.file
    ]


def flags_in(words):
    return {flag[0] for word in words if (flag := re.match(r"--?[a-z][a-z0-9-]*", word.lstrip("[")))}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in links_of(page):
        assert file.exists()
        assert not anchor or anchor in anchors_of(file), file


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) - {file for file, _ in links_of(PAGES[0])} == set()


@each_page
def test_the_files_and_make_targets_that_are_named_exist(page):
    code = "\n".join(code_of(page))
    assert [path for path in PROJECT_PATH.findall(code) if not (ROOT / path).exists()] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"^make ([\w-]+)", code, re.MULTILINE)) <= set(targets)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.findall(r"\w+", " ".join(re.findall(r"\.\[(.+?)\]", code)))) <= set(extras)


@each_page
def test_the_project_is_installed_by_its_path(page):
    """It is not on PyPI, where its name may be anyone's."""
    assert re.findall(r"pip install.*[ \"']shohin\b.*", "\n".join(code_of(page))) == []


@each_page
def test_commands_have_the_flags_that_they_are_given(page):
    """Whether or not the command can be run here, and in running text too."""
    for line in "\n".join(code_of(page)).splitlines():
        for call in re.finditer(
            r"(?<!from )\bshohin ([a-z]+)(.*)|\bbenchmarks[./](\w+)(?:\.py\b| )(.*)", line
        ):
            words = re.sub(r"\"[^\"]*\"|'[^']*'", "TEXT", call[2] or call[4] or "").split()
            given = flags_in(takewhile(lambda word: word not in ("|", "&&", "#"), words))
            if call[1]:
                known = {
                    flag for each in COMMANDS[call[1]].params for flag in each.opts + each.secondary_opts
                }
            else:
                known = set(
                    re.findall(
                        r'"(--?[\w-]+)"', (ROOT / f"benchmarks/{call[3]}.py").read_text(encoding="utf-8")
                    )
                )
            assert given - known - {"--help"} == set(), line


@pytest.mark.parametrize(
    "example", [each for each in EXAMPLES if each.language != "sh" and not each.file], ids=str
)
def test_a_block_is_well_formed(example, tmp_path):
    match example.language:
        case "python":
            compile(example.code, str(example), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        case "toml":
            (tmp_path / "config.toml").write_text(example.code, encoding="utf-8")
            assert read_config(str(tmp_path / "config.toml"))
        case "json":
            json.loads(example.code)
        case "js":
            if not shutil.which("node"):
                pytest.skip("node is not on PATH")
            subprocess.run(
                ["node", "--check", "--input-type=module"], input=example.code.encode(), check=True
            )
        case other:
            assert other in ("text", "yaml", "powershell"), "a block in any other language would go unchecked"


def test_every_excuse_is_still_needed():
    assert set(NOT_RUN.values()) - {example.excuse for example in EXAMPLES} == set()
