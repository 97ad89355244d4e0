"""`shohin run`."""

import os
import re
import sys
from typing import Annotated

import msgspec
import typer

from shohin.api.cli.chat import hold_chat
from shohin.api.cli.chat_settings import ChatSettings
from shohin.api.cli.config import flag_name
from shohin.api.cli.flags import SoloOptions, SoloSettings
from shohin.api.cli.terminal import say
from shohin.errors import SettingsError

_WORDS_HELP = "As --model and --prompt. One alone is the model if it looks like a model's name."
_PROMPT_HELP = (
    "What to say to the model, after any text that is piped in. With - or none, it waits for stdin."
)
_IMAGE_HELP = "A picture to show a model that can see: PNG, JPEG, WebP or GIF. May be repeated."
_NAME = re.compile(r"[\w.~/\\:@%-]+(\?\w+=\w+)?", re.ASCII)
_MARK_OF_A_MODEL = re.compile(r"[/\\:.]\w|[a-z]-?\d|^(ternary-)?bonsai", re.IGNORECASE)


def run(
    context: typer.Context,
    manner: ChatSettings,
    settings: SoloSettings,
    options: SoloOptions,
    words: Annotated[list[str] | None, typer.Argument(metavar="MODEL PROMPT", help=_WORDS_HELP)] = None,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", metavar="TEXT", help=_PROMPT_HELP)] = None,
    image: Annotated[list[str] | None, typer.Option("--image", metavar="FILE", help=_IMAGE_HELP)] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, with no chat template.")] = False,
) -> None:
    """Print a model's answer to one prompt.

    At a terminal and with no prompt, it starts a chat.
    """
    words = words or []
    if words and not context.params["model"] and _starts_with_model(words, has_prompt=prompt is not None):
        settings, words = msgspec.structs.replace(settings, model=words[0]), words[1:]
    if words and prompt is not None:
        raise typer.BadParameter("there is a prompt without it too", param_hint="--prompt")
    prompt = " ".join(words) if words else prompt
    for name in ("system", "reasoning_effort", "image"):
        if raw and context.params[name] not in (None, ()):  # one from the config file is just not used
            raise SettingsError(f"{flag_name(name)} needs the chat template, which --raw leaves out")
    pictures = _read_pictures(image) if image else ()
    if prompt is not None or not _at_terminal():
        _answer(manner, settings, options, prompt, pictures, raw=raw)
    elif raw:
        raise typer.BadParameter("give it, or pipe some text in", param_hint="--prompt")
    else:
        hold_chat(manner, settings, options, pictures)


def _starts_with_model(words: list[str], *, has_prompt: bool) -> bool:
    """A misspelt model must not become a prompt for the default one, so a name's shape is enough."""
    from shohin.models.stores import ollama

    first = words[0]
    if has_prompt or os.path.lexists(first) or first.lower().endswith(".gguf"):
        return True
    if _NAME.fullmatch(first) and (_MARK_OF_A_MODEL.search(first) or ollama.find(first)):
        return True
    if words[1:]:
        raise SettingsError(f"no model here is named {first!r}; if it begins the prompt, put that in quotes")
    if first.isascii() and first.isalpha():
        say(f"No model here is named {first!r}, so that is the prompt.")
    return False


def _read_pictures(names: list[str]) -> tuple[bytes, ...]:
    from shohin.api.cli.attachments import read_picture

    return tuple(map(read_picture, names))


def _at_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def _answer(
    manner: ChatSettings,
    settings: SoloSettings,
    options: SoloOptions,
    prompt: str | None,
    pictures: tuple[bytes, ...],
    *,
    raw: bool,
) -> None:
    from shohin.api.cli.answer import report_cut, report_speed, show_answer, writing_plainly
    from shohin.api.cli.attachments import check_sees
    from shohin.api.cli.piped import PipedText
    from shohin.api.cli.session import open_sync
    from shohin.api.cli.transcript import ChatMessage, for_engine
    from shohin.runtime.results import Delta

    is_all_piped = prompt in (None, "-")
    question = PipedText().whole() if is_all_piped else prompt or ""
    if prompt is None and not (raw or pictures or question.strip()):
        raise SettingsError("there is no prompt: give one in quotes, or pipe some text in")
    values = msgspec.structs.asdict(options)
    with open_sync(settings, solo=True) as engine:
        if pictures:
            check_sees(engine.language)
        # Only now: on Windows, a library may not finish loading while a thread waits on stdin.
        before = "" if is_all_piped or _at_terminal() else PipedText().unless_silent()
        if raw:
            opening = engine.stream_complete(before + question, **values)
        else:
            text = f"{before.rstrip()}\n\n{question}" if before.strip() else question
            messages = for_engine(manner.system, [ChatMessage("user", text, images=pictures)])
            opening = engine.stream_chat(messages, reasoning_effort=manner.reasoning_effort, **values)
        said: list[Delta] = []
        with opening as stream, writing_plainly() as write:
            show_answer(stream, write, said)
        if manner.verbose:
            report_speed(stream)
        report_cut(engine, stream, said[-1])
