"""The README and docs/, read as links and examples."""

import re
import shlex
import tomllib
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
NOT_RUN = tomllib.loads(Path(__file__).with_name("not_run.toml").read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Example:
    """A fenced block, or one command from a shell block."""

    page: Path
    line: int
    language: str
    code: str
    file: str = ""  # another program's, which the fence names after its language; tests/clients uses it

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def words(self):
        return shlex.split(self.code, comments=True)

    @property
    def excuse(self):
        """Why the tests cannot run it, if they cannot."""
        return next((why for pattern, why in NOT_RUN.items() if re.search(pattern, self.code)), None)


def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def spans_of(page):
    return [span for token in tokens_of(page) for span in token.children or ()]


def examples_of(page):
    for token in tokens_of(page):
        if token.type == "fence":
            language, _, file = token.info.partition(" ")
            pieces = _commands(token.content) if language == "sh" else [(0, token.content)]
            for offset, code in pieces:
                yield Example(page, token.map[0] + 2 + offset, language, code, file)


def _commands(script):
    """Each command, which may go on inside quotes or after a backslash or a pipe, with its first line."""
    pending = []
    for number, line in enumerate(script.splitlines()):
        pending.append(line)
        command = "\n".join(pending).replace("\\\n", "")
        try:
            words = shlex.split(command, comments=True)
        except ValueError:
            continue
        if words[-1:] != ["|"]:
            if words:
                yield number + 1 - len(pending), command
            pending = []
    assert not pending, f"an unfinished command: {pending[0]}"
