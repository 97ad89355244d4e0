"""The entries of `shohin chat`, each a message or a command: typed, with completion, or piped."""

import re
import sys
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from shohin.api.cli.answer import CutAnswerError
from shohin.api.cli.chat_commands import COMMANDS, QUOTES, ChatCommands
from shohin.api.cli.chat_turns import SETTABLE, Chat
from shohin.api.cli.config import MAX_TEXT_BYTES, decode_text
from shohin.api.cli.interrupts import uninterrupted
from shohin.api.cli.terminal import say
from shohin.errors import RequestError, SettingsError, ShohinError

_BLOCK_START = re.compile(rf"\s*(/[\w -]+)?{QUOTES}")


def converse(chat: Chat) -> None:
    commands = ChatCommands(chat)
    if sys.stdin and sys.stdin.isatty():
        say(f"{chat.engine.model_name}: /help lists the commands, Ctrl-C stops an answer, /bye leaves.")
        with uninterrupted():  # the prompt reads Ctrl-C as a key, and an answer asks for it
            _take_all(commands, _typed_entries())
    elif failures := _take_all(commands, _piped_entries()):  # nobody watches these
        raise ShohinError(f"{failures} of the lines failed")


def _take_all(commands: ChatCommands, entries: Iterator[str]) -> int:
    """Return how many failed."""
    failures = 0
    for entry in entries:
        try:
            commands.take(entry)
        except (RequestError, SettingsError, CutAnswerError) as error:
            failures += 1
            say(f"error: {error}")
        if commands.is_leaving:
            break
    return failures


def _is_unfinished(entry: str) -> bool:
    """Whether it opens a block and does not close it. Pairs of quotes within, as docstrings have, do not."""
    if not _BLOCK_START.match(entry):
        return False
    return entry.count(QUOTES) % 2 == 1 or ("\n" in entry.strip() and not entry.rstrip().endswith(QUOTES))


class _CommandCompleter(Completer):
    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        name, space, argument = document.text_before_cursor.partition(" ")
        if name.startswith("/") and not space:
            for known, command in COMMANDS.items():
                if known.startswith(name):
                    yield Completion(known, -len(name), display_meta=command.summary)
        elif name == "/set":
            yield from (Completion(each, -len(argument)) for each in SETTABLE if each.startswith(argument))
        elif name in ("/image", "/save", "/load"):
            yield from PathCompleter(expanduser=True).get_completions(Document(argument), complete_event)


def _typed_entries() -> Iterator[str]:
    keys = KeyBindings()

    @keys.add("enter", filter=has_focus(DEFAULT_BUFFER))
    def send(event: KeyPressEvent) -> None:
        if _is_unfinished(event.current_buffer.text):
            break_line(event)
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    session: PromptSession[str] = PromptSession(
        "> ",
        multiline=True,
        prompt_continuation=". ",
        key_bindings=keys,
        completer=_CommandCompleter(),
        complete_while_typing=False,  # or room for its menu would scroll each answer away
        output=create_output(always_prefer_tty=True),  # stdout may be collecting the answers
    )
    while True:
        try:
            yield session.prompt(handle_sigint=False)
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                say("Ctrl-D or /bye leaves.")
        except EOFError:
            return


def _piped_entries() -> Iterator[str]:
    lines: list[str] = []
    room = MAX_TEXT_BYTES
    while sys.stdin and (raw := sys.stdin.buffer.readline(room + 1)):
        if (room := room - len(raw)) < 0:
            raise SettingsError(f"a message on stdin is larger than {MAX_TEXT_BYTES >> 20} MiB")
        lines.append(decode_text(raw, "stdin").rstrip("\r\n"))
        may_end = len(lines) == 1 or lines[-1].rstrip().endswith(QUOTES)
        if may_end and not _is_unfinished(entry := "\n".join(lines)):
            yield entry
            lines, room = [], MAX_TEXT_BYTES
    if lines:
        raise SettingsError(f"stdin ends before the {QUOTES} that would close its last message")
