"""`shohin run`."""

import sys
from typing import Annotated

import msgspec
import typer

from shohin.api.cli.config import decode_text
from shohin.api.cli.flags import SoloOptions, SoloSettings
from shohin.api.cli.terminal import show
from shohin.errors import SettingsError

System = Annotated[str | None, typer.Option("--system", metavar="TEXT", help="A system message.")]


def run(
    prompt: Annotated[
        str, typer.Option("--prompt", "-p", metavar="TEXT", help="What to say to the model; - reads stdin.")
    ],
    settings: SoloSettings,
    options: SoloOptions,
    system: System = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, with no chat template.")] = False,
) -> None:
    """Print a model's answer to one prompt."""
    from shohin.api.cli.answer import show_answer
    from shohin.api.cli.session import open_engine, run_session

    if raw and system is not None:
        raise SettingsError("--system needs the chat template, which --raw leaves out")
    text = decode_text(sys.stdin.buffer.read(), "stdin") if prompt == "-" else prompt
    messages = [*opening_messages(system), {"role": "user", "content": text}]
    values = msgspec.structs.asdict(options)

    async def answer() -> None:
        async with open_engine(settings) as engine:
            if raw:
                async with engine.stream_complete(text, **values) as stream:
                    async for delta in stream:
                        show(delta.text)
            else:
                async with engine.stream_chat(messages, **values) as stream:
                    await show_answer(stream, [])
            show("\n")

    run_session(answer)


def opening_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]
