"""The commands of `shohin chat`."""

import json
import os
import re
import shlex
import shutil
import textwrap
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import inspect

from shohin.api.cli.attachments import read_picture
from shohin.api.cli.chat_turns import SETTABLE, Chat
from shohin.api.cli.config import flag_name, read_option
from shohin.api.cli.counterparts import RENAMED
from shohin.api.cli.terminal import say
from shohin.api.cli.transcript import load_transcript, save_transcript
from shohin.api.spellings import fields_of
from shohin.errors import RequestError
from shohin.runtime.fields import check_known, did_you_mean
from shohin.runtime.settings import EngineSettings

QUOTES = '"""'

_ALIASES = {"/?": "/help", "/exit": "/bye", "/quit": "/bye"}
_OLLAMAS_SWITCHES = {
    "think": "reasoning_effort default",
    "nothink": "reasoning_effort none",
    "verbose": "verbose on",
    "quiet": "verbose off",
}
_SHOWN_CHARACTERS = 200


class ChatCommands:
    def __init__(self, chat: Chat) -> None:
        self.is_leaving = False
        self._chat = chat
        self._file: Path | None = None  # that this conversation was saved to or loaded from

    def take(self, entry: str) -> None:
        """Obey a command, or pass a message on to the model."""
        name, argument = _first_word(entry)
        if name.startswith("/"):
            name = _ALIASES.get(name, name)
            if name not in COMMANDS:
                hint = did_you_mean(name[:40], COMMANDS)
                hint = hint or f"; /help lists them, and {QUOTES} around a message sends it as it is"
                raise RequestError(f"there is no command {name[:40]}{hint}")
            if argument and not COMMANDS[name].argument:
                raise RequestError(f"{name} takes nothing after it")
            COMMANDS[name].run(self, argument)
        elif (text := _out_of_block(entry)).strip():
            self._chat.ask(text)

    def system(self, argument: str) -> None:
        if argument:
            self._chat.change("system", _unquoted(argument) or None)
        self._show("system")

    def set(self, argument: str) -> None:
        argument = re.sub(r"(?i)^parameter\b", "", argument)  # as Ollama has it
        word, text = _first_word(_OLLAMAS_SWITCHES.get(argument.lower(), argument))
        if not word:
            self._show_all()
            return
        flag = flag_name(word.lstrip("-"))
        name = (RENAMED[flag].flag if flag in RENAMED else flag)[2:].replace("-", "_")
        if name not in SETTABLE and name in EngineSettings.__struct_fields__:
            raise RequestError(f"{name} is fixed once the model has loaded; start with {flag_name(name)}")
        check_known([name], SETTABLE)
        if text.lower() == "default" or (flag in RENAMED and text in RENAMED[flag].defaults):
            self._chat.change(name, None)
        elif text:
            self._chat.change(name, read_option(SETTABLE[name], _field(name), _unquoted(text), name))
        self._show(name)

    def image(self, argument: str) -> None:
        if argument and not _unquoted(argument):
            self._chat.attached = ()
        elif argument:
            self._chat.attach([read_picture(name) for name in _file_names(argument)])
        count = len(self._chat.attached)
        say(f"The next message has {count or 'no'} picture{'' if count == 1 else 's'}.")

    def retry(self, _: str) -> None:
        self._chat.retry()

    def clear(self, _: str) -> None:
        self._chat.clear()
        self._file = None
        say("The conversation starts again.")

    def save(self, argument: str) -> None:
        path = self._path(argument, "/save")
        save_transcript(self._chat.transcript, path, replace=path == self._file)
        self._file = path
        say(f"Saved to {path}")

    def load(self, argument: str) -> None:
        path = self._path(argument, "/load")
        if not os.path.lexists(path):
            raise RequestError(f"there is no {path}; for another model, leave and run `shohin chat MODEL`")
        transcript = load_transcript(path)
        self._chat.resume(transcript)
        self._file = path
        say(f"Loaded {len(transcript.messages)} messages with {transcript.model}.")
        for message in transcript.messages[-2:]:
            words = ["(picture)"] * len(message.images) + message.content.split()
            say(f"  {message.role}: {_shortened(' '.join(words))}")

    def help(self, _: str) -> None:
        for name, command in COMMANDS.items():
            say(f"  {f'{name} {command.argument}':20}{command.summary}")
        say(f"Put {QUOTES} around several lines, or press Alt-Enter between them. Ctrl-C stops an answer.")

    def bye(self, _: str) -> None:
        self.is_leaving = True

    def _path(self, argument: str, command: str) -> Path:
        if not argument and self._file:
            return self._file
        if not (name := _unquoted(argument)) or "\0" in name:
            raise RequestError(f"write it as {command} FILE")
        name = os.path.expanduser(name)  # noqa: PTH111 (pathlib's raises for an unknown user)
        return Path(os.path.realpath(name if name.lower().endswith(".json") else f"{name}.json"))

    def _value(self, name: str) -> object:
        chat = self._chat
        return getattr(chat.settings if isinstance(chat.settings, SETTABLE[name]) else chat.options, name)

    def _show(self, name: str) -> None:
        value = self._value(name)
        say(
            f"{name} is not set"
            if value is None
            else f"{name} = {_shortened(json.dumps(value, ensure_ascii=False))}"
        )

    def _show_all(self) -> None:
        changed = [name for name in SETTABLE if self._value(name) != _field(name).default]
        for name in changed:
            self._show(name)
        others = ", ".join(name for name in SETTABLE if name not in changed)
        for line in textwrap.wrap(f"At their defaults: {others}", shutil.get_terminal_size().columns):
            say(line)


class ChatCommand(NamedTuple):
    run: Callable[[ChatCommands, str], None]
    summary: str
    argument: str = ""  # its form


COMMANDS = {
    "/system": ChatCommand(ChatCommands.system, 'Set the system message, or show it; "" removes it', "TEXT"),
    "/set": ChatCommand(ChatCommands.set, "Set an option, such as temperature, or list them", "NAME VALUE"),
    "/image": ChatCommand(ChatCommands.image, 'Add a picture to the next message; "" removes them', "FILE"),
    "/retry": ChatCommand(ChatCommands.retry, "Answer the last message again"),
    "/clear": ChatCommand(ChatCommands.clear, "Forget the conversation, and keep the settings"),
    "/save": ChatCommand(ChatCommands.save, "Save the conversation as JSON", "FILE"),
    "/load": ChatCommand(ChatCommands.load, "Go on with a saved conversation", "FILE"),
    "/help": ChatCommand(ChatCommands.help, "List the commands"),
    "/bye": ChatCommand(ChatCommands.bye, "Leave, as Ctrl-D does"),
}


def _first_word(text: str) -> tuple[str, str]:
    """In lower case, and what follows it."""
    word, rest, *_ = *text.split(maxsplit=1), "", ""
    return word.lower(), rest.strip()


def _out_of_block(text: str) -> str:
    block = re.fullmatch(rf"(?s)\s*{QUOTES}(.*){QUOTES}\s*", text)
    return block[1].strip("\n") if block else text


def _unquoted(argument: str) -> str:
    quoted = re.fullmatch(r"\"([^\"]*)\"|'([^']*)'", argument)
    return argument[1:-1] if quoted else _out_of_block(argument)


def _file_names(argument: str) -> list[str]:
    """One name as it is typed, or several as a terminal writes the files that are dropped on it."""
    with suppress(ValueError):  # an apostrophe
        names = [_unquoted(name) for name in shlex.split(argument, posix=os.name == "posix")]
        if os.path.lexists(os.path.expanduser(names[0])):  # noqa: PTH111
            return [argument] if os.path.lexists(argument) else names
    return [_unquoted(argument)]


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."


def _field(name: str) -> inspect.Field:
    return next(field for field in fields_of(SETTABLE[name]) if field.name == name)
