"""The lines of `shohin repl`: typed, with history and completion, or piped."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.auto_suggest import AutoSuggestFromHistory
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.output import create_output

from shohin.api.cli.interrupts import uninterrupted
from shohin.api.cli.repl import COMMANDS
from shohin.api.cli.terminal import say


@contextmanager
def open_lines(*, history: bool) -> Iterator[Iterable[str | bytes]]:
    if sys.stdin and sys.stdin.isatty():
        with uninterrupted():  # the prompt reads Ctrl-C as a key, and a render asks for it
            yield _typed_lines(_saved_history() if history else InMemoryHistory())
    else:
        yield sys.stdin.buffer if sys.stdin else ()


class CommandCompleter(Completer):
    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        typed, space, argument = document.text_before_cursor.lstrip().partition(" ")
        if not typed.startswith(":"):
            return
        name, argument = typed[1:].lower(), argument.lstrip()
        if not space:
            for known, command in COMMANDS.items():
                if known.startswith(name):
                    yield Completion(known, -len(name), f":{known}", command.summary)
        elif name == "out":
            yield from PathCompleter(expanduser=True).get_completions(Document(argument), complete_event)
        elif name in COMMANDS:
            fitting = (each for each in COMMANDS[name].suggestions if each.startswith(argument.lower()))
            yield from (Completion(each, -len(argument)) for each in fitting)


class _ForgivingHistory(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # a full disk should not cost the session
            super().store_string(string)


def _saved_history() -> History:
    path = platformdirs.user_state_path("shohin") / "repl-history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        path.open("rb").close()
    except OSError as error:
        say(f"History is not kept: {path}: {error.strerror}")
        return InMemoryHistory()
    return _ForgivingHistory(path)


def _typed_lines(history: History) -> Iterator[str]:
    session: PromptSession[str] = PromptSession(
        "image> ",
        history=history,
        completer=CommandCompleter(),
        auto_suggest=AutoSuggestFromHistory(),
        complete_while_typing=False,  # or room for its menu would scroll each picture away
        output=create_output(always_prefer_tty=True),  # stdout may be collecting the paths
    )
    while True:
        try:
            text = session.prompt(handle_sigint=False)  # several lines, if they were pasted
            yield from text.splitlines() if text.startswith(":") else [text]
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
