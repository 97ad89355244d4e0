"""The commands of `shohin repl`."""

import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import NamedTuple

import msgspec

from shohin.api.cli.config import decode_text
from shohin.api.cli.destination import Destination
from shohin.api.cli.studio import Studio, describe, open_viewer
from shohin.api.cli.terminal import say
from shohin.api.images import parse_render_options
from shohin.errors import RequestError, ShohinError
from shohin.image.settings import RenderOptions

_COMMAND = re.compile(r":(\S*)\s*(.*)", re.DOTALL)
_NUMBER = re.compile(r"\d{1,20}")
_SIZE = re.compile(r"(\d{1,9})(?:(?:\s*[x×]\s*|\s+)(\d{1,9}))?", re.IGNORECASE)
_ALIASES = {"q": "quit", "exit": "quit", "h": "help", "?": "help"}


class Repl:
    def __init__(
        self, studio: Studio, options: RenderOptions, destination: Destination, *, view: bool
    ) -> None:
        self._studio = studio
        self._options = options
        self._destination = destination
        self._view = view
        self._leaving = False

    def run(self, lines: Iterable[str | bytes]) -> None:
        """Piped lines come as bytes. Nobody watches those, so the end is an error if any of them failed."""
        failures = 0
        say(f"{self._studio.session.model_name}: {describe(self._options)}. Type a prompt, or :help.")
        for line in lines:
            try:
                self._obey((decode_text(line, "the line") if isinstance(line, bytes) else line).strip())
            except ShohinError as error:
                say(f"error: {error}")
                failures += isinstance(line, bytes)
            except KeyboardInterrupt:
                say("Cancelled.")
                failures += isinstance(line, bytes)
            if self._leaving:
                break
        if failures:
            raise ShohinError(f"{failures} of the lines failed")

    def _obey(self, line: str) -> None:
        if (typed := _COMMAND.fullmatch(line)) and not line.startswith("::"):
            name, argument = typed[1].lower(), typed[2]
            if (command := COMMANDS.get(_ALIASES.get(name, name))) is None:
                nearest = get_close_matches(name[:40], COMMANDS, n=1)
                hint = f"did you mean :{nearest[0]}?" if nearest else ":help lists them"
                raise RequestError(f"there is no command :{name[:40]}; {hint}")
            if argument and not command.argument:
                raise RequestError(f":{name} takes nothing after it")
            command.run(self, argument)
        elif line:
            self._studio.make(line.removeprefix(":"), self._options, self._destination, view=self._view)

    def steps(self, argument: str) -> None:
        self._change(**{"steps": _number(argument, "steps")} if argument else {})

    def seed(self, argument: str) -> None:
        if argument.lower() == "random":
            self._change(seed=None)
        else:
            self._change(**{"seed": _number(argument, "seed")} if argument else {})

    def size(self, argument: str) -> None:
        if size := _SIZE.fullmatch(argument):
            self._change(width=int(size[1]), height=int(size[2] or size[1]))
        elif argument:
            raise _misused("size")
        else:
            self._change()

    def fast(self, _: str) -> None:
        self._change(steps=2, width=384, height=384)

    def hq(self, _: str) -> None:
        self._change(steps=8, width=512, height=512)

    def out(self, argument: str) -> None:
        if argument:
            quoted = argument[0] == argument[-1] and argument[0] in "'\""
            self._destination = Destination(argument[1:-1] if quoted else argument)
        say(f"Pictures go to {self._destination.path.absolute()}")

    def open(self, argument: str) -> None:
        if argument.lower() in ("on", "off"):
            self._view = argument.lower() == "on"
            say(f"Pictures {'open' if self._view else 'do not open'} in a viewer.")
        elif argument:
            raise _misused("open")
        elif self._studio.latest:
            open_viewer(self._studio.latest)
        else:
            raise RequestError("there is no picture yet; `:open on` opens each one")

    def help(self, _: str) -> None:
        for name, command in COMMANDS.items():
            say(f"  {f':{name} {command.argument}':18}{command.summary}")
        say("Any other line is a prompt; double a colon that begins one. Ctrl-C cancels a render.")
        self._change()

    def quit(self, _: str) -> None:
        self._leaving = True

    def _change(self, **changes: int | None) -> None:
        self._options = parse_render_options(msgspec.structs.asdict(self._options) | changes)
        say(describe(self._options))


class Command(NamedTuple):
    run: Callable[[Repl, str], None]
    summary: str
    argument: str = ""  # its form
    suggestions: tuple[str, ...] = ()


COMMANDS = {
    "steps": Command(Repl.steps, "Set the denoising steps", "N", ("2", "4", "8")),
    "seed": Command(Repl.seed, "Fix the seed, or draw a new one for each picture", "N|random", ("random",)),
    "size": Command(
        Repl.size, "Set the size, in multiples of 16", "WxH|N", ("512x512", "768x512", "512x768")
    ),
    "fast": Command(Repl.fast, "2 steps at 384x384"),
    "hq": Command(Repl.hq, "8 steps at 512x512"),
    "out": Command(Repl.out, "Save to this folder or .png file; a taken name gets a number", "PATH"),
    "open": Command(
        Repl.open, "Open each picture in a viewer; alone, open the last", "on|off", ("on", "off")
    ),
    "help": Command(Repl.help, "List the commands and the present settings"),
    "quit": Command(Repl.quit, "Leave, as Ctrl-D does"),
}


def _number(argument: str, name: str) -> int:
    if not _NUMBER.fullmatch(argument):
        raise _misused(name)
    return int(argument)


def _misused(name: str) -> RequestError:
    return RequestError(f"write it as :{name} {COMMANDS[name].argument}")
