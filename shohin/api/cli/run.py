"""`shohin run`."""

import sys
from typing import Annotated, get_args

import msgspec
import typer

from shohin.api.cli.flags import SoloOptions, SoloSettings
from shohin.api.cli.terminal import show
from shohin.chat.reasoning import Effort
from shohin.errors import SettingsError
from shohin.runtime.results import Delta

_PROMPT_HELP = (
    "What to say to the model, after any text that is piped in. With - or none, it waits for stdin."
)

System = Annotated[str | None, typer.Option("--system", metavar="TEXT", help="A system message.")]


def _known_effort(text: str) -> str:
    if text.lower() not in get_args(Effort):
        raise typer.BadParameter("choose from " + ", ".join(get_args(Effort)))
    return text.lower()


_EFFORT_HELP = "How hard a thinking model thinks: " + ", ".join(get_args(Effort)) + ". Default: its own."
ReasoningEffort = Annotated[
    str | None, typer.Option("--reasoning-effort", metavar="LEVEL", parser=_known_effort, help=_EFFORT_HELP)
]


def run(
    settings: SoloSettings,
    options: SoloOptions,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", metavar="TEXT", help=_PROMPT_HELP)] = None,
    system: System = None,
    reasoning_effort: ReasoningEffort = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, with no chat template.")] = False,
) -> None:
    """Print a model's answer to one prompt."""
    at_terminal = sys.stdin is not None and sys.stdin.isatty()
    if prompt is None and at_terminal:
        raise typer.BadParameter("give it, or pipe some text in", param_hint="--prompt")
    for flag, value in ("--system", system), ("--reasoning-effort", reasoning_effort):
        if raw and value is not None:
            raise SettingsError(f"{flag} needs the chat template, which --raw leaves out")

    from shohin.api.cli.answer import report_cut, show_answer
    from shohin.api.cli.piped import PipedText
    from shohin.api.cli.session import open_solo, run_session

    if prompt in (None, "-"):
        question, piped = PipedText().whole(), None
    else:
        question, piped = prompt or "", None if at_terminal else PipedText()
    values = msgspec.structs.asdict(options)

    async def answer() -> None:
        async with open_solo(settings) as engine:
            before = await piped.unless_silent() if piped else ""
            if raw:
                opening = engine.stream_complete(before + question, **values)
            else:
                text = f"{before.rstrip()}\n\n{question}" if before.strip() else question
                messages = [*opening_messages(system), {"role": "user", "content": text}]
                opening = engine.stream_chat(messages, reasoning_effort=reasoning_effort, **values)
            said: list[Delta] = []
            async with opening as stream:
                await show_answer(stream, said)
            show("\n")
            report_cut(engine, stream, said[-1])

    run_session(answer)


def opening_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]
